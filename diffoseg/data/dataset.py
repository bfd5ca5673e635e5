"""A data set that has been found but not read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

from diffoseg.data.case import Case, CaseFiles, files_of
from diffoseg.data.options import DataOptions, set_flag
from diffoseg.data.profiles import DataProfile, profile_for
from diffoseg.io.regions import check_combinable
from diffoseg.io.structures import is_slicers
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.names import folded
from diffoseg.utils.problems import raise_all, some

SPLITS = ("train", "val", "test")
_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named(name: str) -> str:
    """Empty if `name` is no spelling of one."""
    return _SPELLINGS.get(folded(name), "")


@dataclass
class Dataset:
    """A layout gives the first few fields, and `open_data` settles the rest.

    Attributes:
        folder: Where a splits.csv would lie.
        raters: In order. A layout of loose files leaves them to be found in `entries`.
        lidc: The images are LIDC crops.
        ranked: The raters are ranks by mask size, smallest first, and not people.
        labels: The label values, where they are known without reading the masks.
        nested: Cases lie in folders that may be patients'.
        names_raters: The user has named each file's rater, as in a table.
        notes: What was decided, to tell the user.
        warnings: What was decided and may be wrong, for a report to repeat.
        problems: What is wrong beyond any one case. `select` raises them; a `Survey` lists them.
        has_split_problems: Some of `problems` concern the cases' ids or splits.
        split_origin: Where the splits came from, in words.
        unused: Finds the files that look like masks and that no case reads.
        spellings: The named structures, in order, each with how the files write it.
        skipped: What the files hold beside them, such as points.
        observers_fix, machines_fix: How to make raters of words in the structures' names, and of
            what a machine made.
        learnt_from: The patients whom the generator of its synthetic cases was trained on.
    """

    layout: str
    folder: Path
    entries: list[CaseFiles]
    raters: tuple[str, ...] = ()
    lidc: bool = False
    ranked: bool = False
    labels: tuple[int, ...] | None = None
    nested: bool = False
    names_raters: bool = False
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[DiffosegError] = field(default_factory=list)
    path: Path = Path()
    options: DataOptions = field(default_factory=DataOptions)
    has_split_problems: bool = False
    split_origin: str = ""
    unused: Callable[[], list[Path]] | None = None
    spellings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    observers_fix: str = ""
    machines_fix: str = ""
    learnt_from: Sequence[str] = ()

    @property
    def structures(self) -> tuple[str, ...]:
        return tuple(self.spellings)

    def as_classes(self, *, complete: bool = False) -> Self:
        """The cases where a rater drew every structure, or all of them as `Case.completed`."""
        if not self.structures:
            return self
        check_combinable(self.structures)
        drawn = [(e, r, own) for e in self.entries for r, own in e.drawn.items()]
        lacking = [
            f"{rater} in {entry.id} ({some([n for n in self.structures if n not in own], 3)})"
            for entry, rater, own in drawn
            if len(own) < len(self.structures)
        ]
        whole = {entry.id for entry, _, own in drawn if len(own) == len(self.structures)}
        fix = "Choose the structures that they share with --set data.structures=A,B."
        if complete:
            fix = "To learn only some structures, pass --set data.structures=A,B."
        if any(is_slicers(file) for file in files_of(self.entries)):
            flag = set_flag("legend", {name: n for n, name in enumerate(self.structures, 1)})
            fix += f" If an unpainted segment means that there is none, pass {flag}."
        if complete and lacking:
            log.warning(
                f"Some readings lack a structure ({len(lacking)}): {some(lacking, 4)}. Each "
                f"teaches those that it has, and nothing about the rest. {fix}"
            )
            entries = [replace(e, load=partial(_completed, e.load)) for e in self.entries]
            return replace(self, entries=entries)
        if drawn and not whole:
            cause = f"no rater drew every structure in any case. Missing: {some(lacking, 4)}."
            raise DiffosegError(cause, fix, self.path)
        if lacking:
            log.warning(
                f"A missing structure is not an empty one, so readings that lack one are left out "
                f"({len(lacking)}): {some(lacking, 4)}. {fix}"
            )
        return replace(self, entries=[e for e in self.entries if e.id in whole or not e.drawn])

    @property
    def profile(self) -> DataProfile:
        return profile_for(self.lidc)

    def select(self, split: str | None) -> list[CaseFiles]:
        """The cases of "train", "val" or "test", which may be none, or all for "all" or None."""
        raise_all(self.problems)
        if split is None or split == "all":
            return list(self.entries)
        if not (wanted := split_named(split)):
            raise DiffosegError(f"{split!r} is not a split.", suggest(split, (*SPLITS, "all")))
        return [entry for entry in self.entries if entry.split == wanted]


def _completed(load: Callable[[], Case]) -> Case:
    return load().completed()
