"""Opening a data set of any layout as a list of cases, with their patients and splits."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from diffoseg.console import log
from diffoseg.data.case import Case, Entry
from diffoseg.data.layouts.found import Found, Item, Journal
from diffoseg.data.options import DataOptions
from diffoseg.data.problems import raise_all
from diffoseg.data.recognising import recognise
from diffoseg.data.splits import SPLITS, assign_splits, split_named
from diffoseg.errors import DiffosegError, suggest
from diffoseg.files import StrPath


@dataclass(frozen=True)
class Cohort:
    """A data set that has been found but not read.

    Attributes:
        ranked: The raters are ranks by mask size, smallest first, and not people.
        lidc: The images are LIDC crops.
        labels: The label values, where they are known without reading the masks.
        split_origin: Where the splits came from, in words.
        problems: What is wrong beyond any one case. `select` raises them; `survey` lists them.
        doubtful: Some of `problems` concern the cases' ids or splits.
        details: Further facts by case id, such as LIDC's characteristics.
    """

    path: Path
    layout: str
    raters: tuple[str, ...]
    entries: list[Entry]
    ranked: bool = False
    lidc: bool = False
    labels: tuple[int, ...] | None = None
    split_origin: str = ""
    options: DataOptions = field(default_factory=DataOptions)
    problems: tuple[DiffosegError, ...] = ()
    doubtful: bool = False
    details: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def select(self, split: str | None) -> list[Entry]:
        """The cases of "train", "val" or "test", which may be none, or all for "all" or None."""
        raise_all(self.problems)
        if split is None or split == "all":
            return list(self.entries)
        wanted = split_named(split)
        if wanted is None:
            raise DiffosegError(f"{split!r} is not a split.", suggest(split, (*SPLITS, "all")))
        return [entry for entry in self.entries if entry.split == wanted]


def open_data(
    path: StrPath, options: DataOptions | None = None, *, journal: Journal | None = None
) -> Cohort:
    """Find the cases under `path`, without reading their pixels."""
    path, options = Path(path), options or DataOptions()
    found = recognise(path, options, journal)
    if not found.items:
        raise_all(found.problems)
        raise DiffosegError("holds no cases.", "Check the path.", path)
    _name_patients(found, options.patient)
    unreadable = len(found.problems)
    _report_repeated_ids(found, path)
    splits, origin = assign_splits(found, path, options)
    loader = Loader.of(found, options, path)
    for note in found.notes:
        log.info(note)
    return Cohort(
        path,
        found.layout,
        loader.raters,
        [
            Entry(
                item.id, item.patient, splits[item.patient], partial(loader, item), item.attributes
            )
            for item in found.items
        ],
        ranked=loader.ranked,
        lidc=loader.lidc,
        labels=found.labels,
        split_origin=origin,
        options=options,
        problems=tuple(found.problems),
        doubtful=len(found.problems) > unreadable,
        details={item.id: item.details for item in found.items if item.details},
    )


@dataclass(frozen=True)
class Loader:
    """Reads an item as a named case with the chosen raters."""

    options: DataOptions
    raters: tuple[str, ...]
    lidc: bool
    ranked: bool
    sorts: bool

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

    def __call__(self, item: Item) -> Case:
        case = item.read(self.options, True)
        masks = case.masks
        if self.sorts:
            by_size = sorted(masks.values(), key=np.count_nonzero)
            masks = {f"rank{place}": mask for place, mask in enumerate(by_size, 1)}
        masks = {rater: masks[rater] for rater in self.raters if rater in masks}
        if not masks:
            raise DiffosegError(
                "has no mask by any rater.",
                "Add a mask, or move the case out of the data set.",
                case.path,
            )
        return replace(case, id=item.id, patient=item.patient, masks=masks, lidc_crop=self.lidc)


def _chosen_raters(raters: tuple[str, ...], options: DataOptions, path: Path) -> tuple[str, ...]:
    for name in options.raters:
        if name not in raters:
            raise DiffosegError(
                f"has no rater {name!r} (data.raters).", suggest(name, raters), path
            )
    return tuple(dict.fromkeys(options.raters)) or raters


def _name_patients(found: Found, pattern: str | None) -> None:
    if pattern is None:
        return
    fix = "Give data.patient a regular expression such as '^[^_]+'."
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise DiffosegError(f"data.patient cannot be {pattern!r} ({error}).", fix) from None
    for item in found.items:
        match = expression.search(item.id)
        if not match or not (patient := match[1 if expression.groups else 0]):
            raise DiffosegError(f"data.patient finds no patient in the case id {item.id!r}.", fix)
        item.patient = patient


def _report_repeated_ids(found: Found, path: Path) -> None:
    counts = Counter(item.id.casefold() for item in found.items)
    for name in dict.fromkeys(i.id for i in found.items if counts[i.id.casefold()] > 1):
        found.problems.append(
            DiffosegError(f"holds a duplicate of the case {name}.", "Remove or rename one.", path)
        )
