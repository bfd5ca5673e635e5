"""The outlines that a model's panel draws, beside the observers'."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.structure_names import structure_identity
from diffoseg.evaluation.authorship import Leakage
from diffoseg.io.regions import Region, label_name, members
from diffoseg.utils.defaults import NUM_SAMPLES
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.problems import some

if TYPE_CHECKING:
    from diffoseg.model import Model


class ModelSamples:
    """For a study's `structures`, which are named ones or else stand for `labels`."""

    def __init__(
        self,
        model: "Model | StrPath",
        cohort: Dataset,
        entries: Sequence[CaseFiles],
        structures: Sequence[str],
        labels: Sequence[int],
    ) -> None:
        from diffoseg.loading import load  # This imports MONAI.

        self.model = model = load(model)
        tables = members(model.labels, model.structures)
        spelt = {structure_identity(name): table for name, table in tables.items()}
        asked = cohort.structures or [label_name(label) for label in labels[1:]]
        pairs = zip(structures, map(structure_identity, asked), strict=True)
        self._tables = {name: spelt[key] for name, key in pairs if key in spelt}
        if len(structures) == len(tables) == 1 and not (model.structures and cohort.structures):
            self._tables = dict(zip(structures, tables.values(), strict=True))
        if not self._tables:
            raise DiffosegError(
                f"draws {some(list(tables))}, but the study has {some(structures)}.",
                "Join the names with data.rename, or choose one with data.structures.",
                model.path,
            )
        self.leakage = Leakage().check(model.training_patients, model.profile, cohort, entries)

    def of(self, case: Case) -> dict[str, list[Region]]:
        if not case.has_image:
            cause = "has no scan for the model to outline."
            raise DiffosegError(cause, "Add the scan, or leave --model out.", case.path)
        samples = self.model.sample_case(case, num_samples=NUM_SAMPLES).numpy()
        return {n: [Region.of(own[mask]) for mask in samples] for n, own in self._tables.items()}

    def summary(self) -> dict[str, Any]:
        from diffoseg.bundle.record import weights_digest

        about = {"name": self.model.path.absolute().name, "samples": NUM_SAMPLES}
        return about | {
            "weights": weights_digest(self.model.network),
            "leakage": self.leakage.overall,
        }
