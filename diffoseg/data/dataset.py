"""A data set that has been found but not read."""

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from diffoseg.data.case import CaseFiles, files_of
from diffoseg.data.options import DataOptions
from diffoseg.data.profiles import DataProfile, profile_for
from diffoseg.data.splits import SPLITS, split_named
from diffoseg.io.regions import check_combinable, label_name
from diffoseg.io.structures import is_slicers
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.problems import raise_all, some


@dataclass(frozen=True)
class Dataset:
    """A data set that has been found but not read.

    Attributes:
        ranked: The raters are ranks by mask size, smallest first, and not people.
        lidc: The images are LIDC crops.
        labels: The label values, where they are known without reading the masks.
        split_origin: Where the splits came from, in words.
        problems: What is wrong beyond any one case. `select` raises them; `survey` lists them.
        has_split_problems: Some of `problems` concern the cases' ids or splits.
        details: Further facts by case id, such as LIDC's characteristics.
        warnings: Which names were joined and what `real_only` has left out, for a report to repeat.
        unused: Finds the files that look like masks and that no case reads.
        spellings: The named structures, in order, each with how the files write it.
        skipped: What the files hold beside them, such as points.
        observers_fix: The setting that would make raters of words in the structures' names.
    """

    path: Path
    layout: str
    raters: tuple[str, ...]
    entries: list[CaseFiles]
    ranked: bool = False
    lidc: bool = False
    labels: tuple[int, ...] | None = None
    split_origin: str = ""
    options: DataOptions = field(default_factory=DataOptions)
    problems: tuple[DiffosegError, ...] = ()
    has_split_problems: bool = False
    details: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    unused: Callable[[], list[Path]] = list
    spellings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    skipped: Sequence[str] = ()
    observers_fix: str = ""

    @property
    def structures(self) -> tuple[str, ...]:
        return tuple(self.spellings)

    def structure_names(self, labels: Sequence[int] = ()) -> tuple[str, ...]:
        """The keys of each case's `by_structure`."""
        return self.structures or tuple(map(label_name, labels[1:]))

    def as_classes(self) -> Self:
        """The cases that a model can learn from: those where a rater drew every structure."""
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
        if any(is_slicers(file) for file in files_of(self.entries)):
            legend = json.dumps({name: label for label, name in enumerate(self.structures, 1)})
            setting = shlex.quote(f"data.legend={legend}")
            fix += f" If an unpainted segment means that there is none, pass --set {setting}."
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
        wanted = split_named(split)
        if wanted is None:
            raise DiffosegError(f"{split!r} is not a split.", suggest(split, (*SPLITS, "all")))
        return [entry for entry in self.entries if entry.split == wanted]
