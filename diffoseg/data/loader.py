"""Which of a case's masks are read, and under which raters' names."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from diffoseg.data.case import Case
from diffoseg.data.layouts.found import Found, Item
from diffoseg.data.options import DataOptions
from diffoseg.data.profiles import profile_for
from diffoseg.utils.console import counted
from diffoseg.utils.errors import DiffosegError, suggest


@dataclass(frozen=True)
class Loader:
    """Reads an item as a named case with the chosen raters."""

    options: DataOptions
    raters: tuple[str, ...]
    lidc: bool
    ranked: bool
    sorts: bool
    real_only: bool = False

    @classmethod
    def of(cls, found: Found, options: DataOptions, path: Path) -> Self:
        lidc = found.lidc if options.lidc is None else options.lidc
        ranked = found.ranked if options.rank is None else options.rank
        raters = tuple(found.raters)
        sorts = ranked and not (found.ranked and all(name.startswith("rank") for name in raters))
        if sorts:
            raters = tuple(f"rank{place}" for place in range(1, len(raters) + 1))
        # Ranks come from the whole panel, so they are chosen after reading.
        reading = options.model_copy(update={"raters": ()}) if sorts else options
        return cls(reading, _chosen_raters(raters, options, path), lidc, ranked, sorts)

    def drawn(self, item: Item) -> dict[str, Collection[str]]:
        """The named structures of each rater who will be read, under the files' names."""
        return {
            rater: own
            for rater, own in item.drawn.items()
            if (self.sorts or rater in self.raters) and (rater in item.real or not self.real_only)
        }

    def __call__(self, item: Item) -> Case:
        case = item.read(self.options, True)
        drawn = item.model_made - item.real
        # Left out before ranking, so that they do not even decide a real mask's rank.
        names = {name: name for name in case.raters if not (self.real_only and name in drawn)}
        if self.sorts:
            by_size = sorted(names, key=case.size_of)
            names = {f"rank{place}": name for place, name in enumerate(by_size, 1)}
        names = {rater: names[rater] for rater in self.raters if rater in names}
        if not names:
            raise DiffosegError(
                "has no mask by any rater.",
                "Add a mask, or move the case out of the data set.",
                case.path,
            )
        return replace(
            case.with_raters(names),
            id=item.id,
            patient=item.patient,
            model_made=frozenset(rater for rater, name in names.items() if name in drawn),
            centred_crop=profile_for(self.lidc).centred_crops,
        )


def count_model_made(found: Found) -> str:
    return counted(sum(len(item.model_made) for item in found.items), "model-made mask")


def leave_out_model_made(found: Found, options: DataOptions, path: Path) -> tuple[Loader, str]:
    """Drop the raters and cases with no real mask from `found`, and say what was left out."""
    chosen = Loader.of(found, options, path).raters
    warning, cases = f"Left out: {count_model_made(found)}", len(found.items)
    real = set().union(*(item.real for item in found.items))
    found.raters = [rater for rater in found.raters if rater in real]
    loader = Loader.of(found, options.model_copy(update={"raters": ()}), path)
    if options.raters:
        raters = tuple(rater for rater in chosen if rater in loader.raters)
        loader = replace(loader, raters=raters, options=loader.options if loader.sorts else options)
    wanted = real if loader.sorts else set(loader.raters)
    found.items = [item for item in found.items if item.real & wanted or not item.model_made]
    if not (found.items and loader.raters):
        raise DiffosegError(
            "has only model-made masks, and those are never taken as the truth.",
            f"Give data, or raters, with masks that people drew. {found.machines_fix}".strip(),
            path,
        )
    if lost := cases - len(found.items):
        warning += f", and {counted(lost, 'case')} with no real mask"
    return replace(loader, real_only=True), f"{warning}. Only real masks count here."


def _chosen_raters(raters: tuple[str, ...], options: DataOptions, path: Path) -> tuple[str, ...]:
    for name in options.raters:
        if name not in raters:
            raise DiffosegError(
                f"has no rater {name!r} (data.raters).", suggest(name, raters), path
            )
    return tuple(dict.fromkeys(options.raters)) or raters
