"""Which cases a folder of predictions answers for, whether or not it holds them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from diffoseg.data.case import CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.splits import SPLITS
from diffoseg.evaluation.authorship import Origin
from diffoseg.evaluation.locating import Place, locate
from diffoseg.evaluation.predictions import LAYOUT
from diffoseg.evaluation.selection import select_cases
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.ledger import Ledger
from diffoseg.utils.problems import raise_all, some


@dataclass(frozen=True)
class Matching:
    """Attributes:
    entries: The cases to score. Those that `places` lacks have failed.
    places: The predictions, by case id.
    split: The splits of `entries`, in words.
    """

    folder: Path
    entries: list[CaseFiles]
    places: dict[str, Place]
    split: str
    warnings: list[str]

    @classmethod
    def of(
        cls, folder: Path, saved: Mapping[str, Path], cohort: Dataset, split: str | None
    ) -> Self:
        raise_all(cohort.problems)
        places, extra = locate(folder, saved, cohort)
        if not places:
            raise DiffosegError(
                f"none of its cases ({some(extra, 3)}) is in {cohort.path}, "
                f"whose cases are {some([entry.id for entry in cohort.entries], 3)}.",
                LAYOUT,
                folder,
            )
        warnings = []
        if extra:
            warnings.append(f"Extra cases, not in the data and not scored: {some(extra, 20)}.")
        if split is None:
            split, entries = _predicted_splits(cohort, places)
            if unasked := _never_asked(folder, places, entries):
                warnings.append(
                    f"`predict` was not run on {len(unasked)} of the {len(entries)} cases in the "
                    f"same splits, so they are not scored: {some(sorted(unasked), 20)}."
                )
                split, entries = f"part of {split}", [e for e in entries if e.id not in unasked]
            return cls(folder, entries, places, split, warnings)
        entries = select_cases(cohort, split)
        if missing := [entry.id for entry in entries if entry.id not in places]:
            raise DiffosegError(
                f"predictions are missing for {len(missing)} of the {len(entries)} cases in the "
                f"split {split!r}: {some(missing, 20)}. {' '.join(warnings)}".strip(),
                "Predict them. Where the tool found nothing, save an empty mask or folder.",
                folder,
            )
        if outside := len(places) - len(entries):
            log.info(f"Leaving out {outside:,} predicted cases that are not in the {split} split.")
        places = {entry.id: places[entry.id] for entry in entries}
        return cls(folder, entries, places, split, warnings)

    def with_models_labels(self, labels: Sequence[int]) -> tuple[int, ...]:
        """`evaluate` averages over the model's classes, also those that this data lacks."""
        own = {label for place in self.places.values() for label in Origin.of(place.path).labels}
        return tuple(sorted({*labels, *own}))


def class_names_of(saved: Mapping[str, Path]) -> dict[str, Any]:
    """The setting that numbers the raters' named segments as the model's masks are numbered."""
    legend = Origin.of(next(iter(saved.values()))).legend
    return {"data.legend": legend} if legend else {}


def _predicted_splits(cohort: Dataset, places: Mapping[str, Place]) -> tuple[str, list[CaseFiles]]:
    splits = {entry.split for entry in cohort.entries if entry.id in places}
    # A tool that was run on training cases knows nothing of a split that diffoseg drew.
    is_drawn = cohort.split_origin.startswith("drawn") and "train" in splits
    if is_drawn or splits == {entry.split for entry in cohort.entries}:
        return "all", list(cohort.entries)
    title = " and ".join(name for name in SPLITS if name in splits)
    return title, [entry for entry in cohort.entries if entry.split in splits]


def _never_asked(
    folder: Path, places: Mapping[str, Place], entries: Sequence[CaseFiles]
) -> set[str]:
    """`predict` saves empty masks too, so a case that it never wrote is missing, and not failed."""
    if not all(Origin.of(place.path).model for place in places.values()):
        return set()
    written = {name.partition("/")[0] for name in Ledger(folder).files}
    return {entry.id for entry in entries if entry.id not in places and entry.id not in written}
