"""Where the masks of `raters --candidate` come from: a rater of the data, or a folder."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

from diffoseg.data.case import Case, Entry
from diffoseg.data.cohort import Cohort
from diffoseg.data.identifiers import identity
from diffoseg.data.listing import composed, full_path
from diffoseg.evaluation.matching import by_case
from diffoseg.evaluation.predictions import LAYOUT, SavedCase, list_cases, predicted_cases
from diffoseg.evaluation.regions import packed
from diffoseg.evaluation.saved_structures import Legend
from diffoseg.evaluation.scored_case import packed_raters
from diffoseg.evaluation.study import Study
from diffoseg.metrics.fusion import most_frequent
from diffoseg.metrics.packing import PackedMasks
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath
from diffoseg.utils.problems import some


@dataclass(frozen=True)
class Candidate:
    """`saved` holds a folder's predictions by case. It is None for a rater."""

    name: str
    cohort: Cohort
    saved: dict[str, Path] | None = None
    _listed: dict[str, SavedCase] = field(default_factory=dict)

    @classmethod
    def named(cls, given: StrPath, cohort: Cohort, cases: Sequence[str]) -> Self:
        """`cases` are the ids of those to study."""
        same = [rater for rater in cohort.raters if identity(rater) == identity(str(given))]
        if same and not isinstance(given, PathLike):
            return cls(same[0], cohort)
        if not (folder := Path(given)).exists():
            cause = f"the candidate {str(given)!r} is neither a rater nor a folder."
            raise DiffosegError(cause, suggest(str(given), cohort.raters), cohort.path)
        saved, ids = predicted_cases(folder), [composed(case) for case in cases]
        if saved.keys().isdisjoint(ids):
            cause = f"none of its cases ({some(list(saved), 3)}) is among {some(ids, 3)}."
            raise DiffosegError(cause, LAYOUT, folder)
        name = full_path(folder).name
        return cls(f"{name} (folder)" if name in cohort.raters else name, cohort, saved)

    def match_names(self, entries: Iterable[Entry], labels: Sequence[int], legend: Legend) -> None:
        """Find a folder's structures, before any case is judged."""
        paths = by_case(self.saved or {}, list(entries))
        self._listed.update(list_cases(paths, self.cohort, labels, legend))

    def files(self) -> Iterator[Path]:
        for path in (self.saved or {}).values():
            yield path
            yield from path.rglob("*")

    def failures(self, structures: Mapping[str, Any]) -> list[str]:
        """The warning, if any, that says where it has failed in a study's `structures`."""
        failed = [
            f"{name} in {some(cases, 3)}"
            for name, part in structures.items()
            if (cases := part["candidate"]["failed_cases"])
        ]
        if not failed:
            return []
        warning = (
            f"{self.name} gives nothing for {'; '.join(failed)}. That counts against it. If it had "
            "only a part to do, choose that part with --split, data.cases or data.structures."
        )
        known = {composed(entry.id) for entry in self.cohort.entries}
        if strays := [name for name in self.saved or {} if name not in known]:
            warning += f" Its folder also holds {some(strays, 3)}, which no case is called."
        return [warning]

    def masks(self, case: Case, study: Study) -> dict[str, PackedMasks]:
        """Its binary mask of each structure that it has. Of samples, their consensus."""
        shape, options = case.image.shape[1:], self.cohort.options
        if self.saved is None:
            if case.structures:
                own = case.structures.get(self.name, {})
                return {name: packed([region], shape) for name, region in own.items()}
            if self.name not in case.masks:
                return {}
            mask = packed_raters(case, [self.name], study.labels)[self.name]
        elif case.id not in self._listed:
            return {}
        else:
            files = replace(self._listed[case.id], prompted={})
            if case.structures:
                found = files.regions(case, options)
                return {
                    name: most_frequent(packed(regions, shape))
                    for name in case.structure_names
                    if (regions := [found[s][name] for s in files.samples if name in found[s]])
                }
            mask = files.read(case, study.labels, options).unprompted
        return {name: replace(mask, bits=mask.bits[[k]]) for k, name in enumerate(study.names)}
