"""Where the masks of `raters --candidate` come from: a rater of the data, or a folder."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from diffoseg.data.case import Case
from diffoseg.data.dataset import Dataset
from diffoseg.data.listing import full_path
from diffoseg.evaluation.leakage import Leakage
from diffoseg.evaluation.locating import LAYOUT, predicted_cases
from diffoseg.evaluation.masks import CopiedOutlines, by_class, packed
from diffoseg.evaluation.outlines import Legend
from diffoseg.evaluation.saved import SavedCase, SavedPredictions
from diffoseg.io.regions import nothing
from diffoseg.metrics.packing import PackedMasks, pack
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath
from diffoseg.utils.names import identity
from diffoseg.utils.problems import some


class Candidate:
    """Args:
    cases: The ids of those to study.
    """

    def __init__(self, given: StrPath, cohort: Dataset, cases: Collection[str]) -> None:
        self._cohort, self._saved, folder = cohort, None, Path(given)
        same = [rater for rater in cohort.raters if identity(rater) == identity(str(given))]
        if same and not isinstance(given, PathLike):
            self.name = same[0]
        elif not folder.exists():
            cause = f"the candidate {str(given)!r} is neither a rater nor a folder."
            raise DiffosegError(cause, suggest(str(given), cohort.raters), cohort.path)
        else:
            self._saved, name = (
                SavedPredictions.find(folder, cohort).only(cases),
                full_path(folder).name,
            )
            self.name = f"{name} (folder)" if name in cohort.raters else name
            if not self._saved.places:
                found = some(list(predicted_cases(folder)), 3)
                cause = f"none of its cases ({found}) is among {some(list(cases), 3)}."
                raise DiffosegError(cause, LAYOUT, folder)
        self.leakage, self.copied = Leakage(), CopiedOutlines(self.name)
        self._listed: Mapping[str, SavedCase] = {}

    def files(self) -> Iterator[Path]:
        for place in self._saved.places.values() if self._saved else ():
            yield from (place.path, *place.dicom, *place.path.rglob("*"))

    def list_files(self, labels: Sequence[int], legend: Legend) -> None:
        """Find a folder's structures and who made them, before any case is judged."""
        self._listed = self._saved.listed(labels, legend) if self._saved else {}
        self.leakage.check_saved({c: own.origin for c, own in self._listed.items()}, self._cohort)

    def with_room(self, case: Case, own: Sequence[Path]) -> Case:
        """`case`, read from `own`, on a grid that holds the candidate's outlines too."""
        saved = self._listed.get(case.id)
        return saved.widened(case, own, self._cohort.options) if saved else case

    def masks(
        self, case: Case, structures: Sequence[str], labels: Sequence[int]
    ) -> dict[str, PackedMasks]:
        """Its binary mask of each structure, if only an empty one. Of samples, their consensus."""
        shape, found = case.image.shape[1:], {}
        if saved := self._listed.get(case.id):
            read = replace(saved, prompted={}).read(case, labels, self._cohort.options)
            found = {name: own.unprompted for name, own in read.items()}
        elif drawn := case.structures.get(self.name):
            found = {name: packed([region], shape) for name, region in drawn.items()}
        elif not case.structures and self.name in case.masks:
            # Label by label, because one that it alone uses is not judged.
            classes = zip(structures, labels[1:], strict=True)
            found = {name: pack(case.masks[self.name][None] == label, 2) for name, label in classes}
        return dict.fromkeys(structures, packed([nothing(len(shape))], shape)) | by_class(
            found, structures
        )

    def warnings(self, structures: Mapping[str, Any]) -> list[str]:
        """Where it has failed in a study's `structures`, was trained on them, or is a copy."""
        failed = [
            f"{name} in {some(cases, 3)}"
            for name, part in structures.items()
            if (cases := part["candidate"]["failed_cases"])
        ]
        warning = (
            f"{self.name} gives nothing for {'; '.join(failed)}. That counts against it. If it had "
            "only a part to do, choose that part with --split, data.cases or data.structures."
        )
        if self._saved and self._saved.strays:
            warning += f" Its folder also holds {some(self._saved.strays, 3)}, matched to no case."
        against = "It is judged against the other observers there."
        copies = (f"{line} {against}" for line in self.copied.found())
        return [*[warning] * bool(failed), *self.leakage.warnings, *copies]
