"""What the user asks of the dose, checked before any case is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from diffoseg.agreement.dose.finding import DoseFile, doses_of
from diffoseg.agreement.dose.metrics import USUAL, Metric, read_constraints
from diffoseg.agreement.dose.samples import ModelSamples
from diffoseg.agreement.dose.study import FILES, DoseStudy
from diffoseg.agreement.record import LeftOut
from diffoseg.data.case import CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.problems import some

if TYPE_CHECKING:
    from diffoseg.model import Model


@dataclass
class DoseOptions:
    """As `raters` takes them."""

    wanted: bool
    plan: str | None
    names: Sequence[str]
    constraints: StrPath | None
    model: "Model | StrPath | None"

    def __post_init__(self) -> None:
        self.names = [self.names] if isinstance(self.names, str) else list(self.names)
        self._metrics = [Metric.named(name) for name in (*USUAL, *self.names)]
        self._given = [
            f"--{flag}" for flag, own in self.flags().items() if own and flag != "no-dose"
        ]
        if self._given and not self.wanted:
            raise DiffosegError(f"{self._given[0]} has no use with --no-dose.", "Leave one out.")

    def flags(self) -> dict[str, Any]:
        model = getattr(self.model, "path", self.model)
        flags = {"no-dose": not self.wanted, "plan": self.plan, "dose-metric": self.names}
        return flags | {"constraints": self.constraints, "model": model}

    def found(
        self, cohort: Dataset, entries: Sequence[CaseFiles], left_out: LeftOut
    ) -> dict[str, DoseFile]:
        doses, strays = doses_of(cohort, entries, self.plan) if self.wanted else ({}, [])
        left_out.add("It is a dose, but of no case in the study", *map(str, strays))
        if strays:
            log.warning(f"These doses are of no case in the study: {some(strays, 3)}.")
        if self._given and not doses:
            cause = f"no case has an RTDOSE, which {self._given[0]} needs."
            raise DiffosegError(cause, "Put each patient's into their folder.", cohort.path)
        return doses

    def results(self, doses: Mapping[str, DoseFile]) -> Sequence[str]:
        """The names of the files that it gives."""
        return FILES[: 3 if self.constraints else 2] if doses else ()

    def study(
        self,
        doses: Mapping[str, DoseFile],
        cohort: Dataset,
        structures: Sequence[str],
        labels: Sequence[int],
        folder: Path,
        left_out: LeftOut,
    ) -> DoseStudy | None:
        if not doses:
            return None
        cases = [name for entry in cohort.entries for name in (entry.id, entry.patient)]
        table = self.constraints
        constraints = read_constraints(Path(table), structures, cases) if table else []
        dosed = [entry for entry in cohort.entries if entry.id in doses]
        samples = (
            ModelSamples(self.model, cohort, dosed, structures, labels) if self.model else None
        )
        return DoseStudy(doses, self._metrics, constraints, samples, folder, left_out)
