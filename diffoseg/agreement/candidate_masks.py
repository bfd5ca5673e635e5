"""Where the masks of `raters --candidate` come from: a rater of the data, or a folder."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

from diffoseg.agreement.study import Study
from diffoseg.data.case import Case
from diffoseg.data.dataset import Dataset
from diffoseg.data.listing import full_path
from diffoseg.evaluation.leakage import Leakage
from diffoseg.evaluation.locating import LAYOUT, predicted_cases
from diffoseg.evaluation.masks import by_class, packed
from diffoseg.evaluation.outlines import Legend
from diffoseg.evaluation.saved import SavedCase, SavedPredictions
from diffoseg.metrics.packing import PackedMasks, pack
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath
from diffoseg.utils.names import identity
from diffoseg.utils.problems import some


@dataclass
class Candidate:
    """Attributes:
    saved: A folder's predictions. None for a rater.
    """

    name: str
    cohort: Dataset
    saved: SavedPredictions | None = None
    leakage: Leakage = field(default_factory=Leakage)
    _listed: Mapping[str, SavedCase] = field(default_factory=dict)

    @classmethod
    def named(cls, given: StrPath, cohort: Dataset, cases: Collection[str]) -> Self:
        """`cases` are the ids of those to study."""
        same = [rater for rater in cohort.raters if identity(rater) == identity(str(given))]
        if same and not isinstance(given, PathLike):
            return cls(same[0], cohort)
        if not (folder := Path(given)).exists():
            cause = f"the candidate {str(given)!r} is neither a rater nor a folder."
            raise DiffosegError(cause, suggest(str(given), cohort.raters), cohort.path)
        if not (saved := SavedPredictions.find(folder, cohort).only(cases)).places:
            found = predicted_cases(folder)
            cause = f"none of its cases ({some(list(found), 3)}) is among {some(list(cases), 3)}."
            raise DiffosegError(cause, LAYOUT, folder)
        name = full_path(folder).name
        return cls(f"{name} (folder)" if name in cohort.raters else name, cohort, saved)

    def list_files(self, labels: Sequence[int], legend: Legend) -> None:
        """Find a folder's structures and who made them, before any case is judged."""
        self._listed = self.saved.listed(labels, legend) if self.saved else {}
        self.leakage.check_saved({c: own.origin for c, own in self._listed.items()}, self.cohort)

    def files(self) -> Iterator[Path]:
        for place in self.saved.places.values() if self.saved else ():
            yield from (place.path, *place.dicom)
            yield from place.path.rglob("*")

    def warnings(self, structures: Mapping[str, Any]) -> list[str]:
        """Where it has failed in a study's `structures`, and whether it was trained on them."""
        failed = [
            f"{name} in {some(cases, 3)}"
            for name, part in structures.items()
            if (cases := part["candidate"]["failed_cases"])
        ]
        if not failed:
            return self.leakage.warnings
        warning = (
            f"{self.name} gives nothing for {'; '.join(failed)}. That counts against it. If it had "
            "only a part to do, choose that part with --split, data.cases or data.structures."
        )
        if self.saved and self.saved.strays:
            warning += f" Its folder also holds {some(self.saved.strays, 3)}, matched to no case."
        return [warning, *self.leakage.warnings]

    def with_room(self, case: Case, own: Sequence[Path]) -> Case:
        """`case`, read from `own`, on a grid that holds the candidate's outlines too."""
        saved = self._listed.get(case.id)
        return saved.widened(case, own, self.cohort.options) if saved else case

    def masks(self, case: Case, study: Study) -> dict[str, PackedMasks]:
        """Its binary mask of each structure that it has. Of samples, their consensus."""
        if self.saved is None:
            return self._as_rater(case, study)
        if case.id not in self._listed:
            return {}
        files, options = replace(self._listed[case.id], prompted={}), self.cohort.options
        found = files.read(case, study.labels, options)
        return by_class({name: own.unprompted for name, own in found.items()}, study.names)

    def _as_rater(self, case: Case, study: Study) -> dict[str, PackedMasks]:
        if case.structures:
            own = case.structures.get(self.name, {})
            return {name: packed([region], case.image.shape[1:]) for name, region in own.items()}
        if self.name not in case.masks:
            return {}
        classes = zip(study.names, study.labels[1:], strict=True)
        return {name: pack(case.masks[self.name][None] == label, 2) for name, label in classes}
