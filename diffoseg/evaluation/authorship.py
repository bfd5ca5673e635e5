"""Which model drew a mask, and whether it was trained on that patient."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from diffoseg.bundle.patients import Patients
from diffoseg.data.case import Case, Entry
from diffoseg.data.cohort import Cohort
from diffoseg.data.digests import digest_of
from diffoseg.data.identifiers import identity
from diffoseg.data.listing import full_path
from diffoseg.data.profiles import DataProfile
from diffoseg.evaluation.leakage import leakage_warning
from diffoseg.evaluation.measures import (
    INDEPENDENT,
    LEAKAGES,
    NO,
    POSSIBLE,
    REPRESENTATIVE,
    UNKNOWN,
    YES,
)
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some

if TYPE_CHECKING:
    from diffoseg.bundle.record import Record
    from diffoseg.inference.model import Model


def authorship(model: "Model", case: Case) -> dict[str, Any]:
    """For a case's summary.json, so that `score` knows the model after it has moved or changed."""
    trained, entry = model.training_patients, Entry(case.id, case.patient, "test", lambda: case)
    # A scan that is read by slice has no whole image to be known by.
    seen = trained.seen_by_id([entry]) if case.read_slice else trained.seen([entry])
    return {
        "model": str(full_path(model.path)),
        "training_patients": digest_of(trained.trained),
        "trained_on_patient": bool(seen),
        "patient_checksum": _checksum(case.patient),
        "legend": model.config.data.legend,
    }


def _checksum(patient: str) -> str:
    """Too short to name anyone, but it shows if the data gives the case to another patient."""
    return digest_of(identity(patient))[:4]


@dataclass(frozen=True)
class Origin:
    """What a case's summary.json says. Other tools leave it out, or write it in their own way.

    Attributes:
        model: Where the model was that `diffoseg predict` names as the author.
        training_patients: A digest that tells this model from a later one in its place.
        trained_on_patient, patient_checksum: What `predict` knew. Earlier releases kept neither.
        labels, legend: The model's classes, and their names if it has any.
    """

    model: Path | None = None
    sampling: str = INDEPENDENT
    training_patients: str | None = None
    trained_on_patient: bool | None = None
    patient_checksum: str | None = None
    labels: tuple[int, ...] = ()
    legend: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, folder: Path) -> Self:
        try:
            summary = json.loads((folder / "summary.json").read_bytes())
        except (OSError, ValueError):
            return cls()
        settings = _typed(summary, "settings", dict)
        sampling = _typed(settings, "sampling", str)
        sampling = sampling if sampling == REPRESENTATIVE else INDEPENDENT
        if not (_typed(settings, "model", str) and _typed(settings, "diffoseg", str)):
            return cls(sampling=sampling)
        legend = _typed(settings, "legend", dict) or {}
        return cls(
            Path(settings["model"]),
            sampling,
            _typed(settings, "training_patients", str),
            _typed(settings, "trained_on_patient", bool),
            _typed(settings, "patient_checksum", str),
            tuple(int(key) for key in _typed(summary, "classes", dict) or () if key.isdecimal()),
            {name: label for name, label in legend.items() if isinstance(label, int)},
        )


def _typed(content: Any, key: str, kind: type) -> Any:
    value = content.get(key) if isinstance(content, dict) else None
    return value if isinstance(value, kind) else None


@dataclass
class Leakage:
    """Whether each case's patient was in the training of the model that drew its masks.

    Attributes:
        cases: One of LEAKAGES by case id. A case that is not here is UNKNOWN.
    """

    cases: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def of(self, case: str) -> str:
        return self.cases.get(case, UNKNOWN)

    @property
    def overall(self) -> str:
        return min(self.cases.values(), key=LEAKAGES.index, default=UNKNOWN)

    def check(
        self, trained: Patients, profile: DataProfile, cohort: Cohort, entries: Sequence[Entry]
    ) -> Self:
        """Add `entries`, as drawn by a model with these training patients."""
        warning, seen = leakage_warning(trained, profile, cohort, entries), set()
        if warning:
            self.warnings.append(warning)
            seen = set(trained.seen(entries, cohort.entries))
        rest = POSSIBLE if warning and not seen else NO
        self.cases |= {entry.id: YES if entry.patient in seen else rest for entry in entries}
        return self

    def check_saved(self, origins: Mapping[str, Origin], cohort: Cohort) -> Self:
        """Add the cases whose saved masks have these origins. Each fold has its own model."""
        by_model: dict[tuple[Path, str | None], list[Entry]] = defaultdict(list)
        for entry in cohort.entries:
            if (origin := origins.get(entry.id)) and origin.model:
                by_model[origin.model, origin.training_patients].append(entry)
        for (model, digest), entries in by_model.items():
            if record := _record_of(model, digest):
                self.check(record.patients, record.facts.profile, cohort, entries)
            else:
                self._recall(model, entries, origins, cohort)
        return self

    def _recall(
        self, model: Path, entries: Sequence[Entry], origins: Mapping[str, Origin], cohort: Cohort
    ) -> None:
        """With the model gone, there is only what `predict` noted."""
        seen = sorted({entry.patient for entry in entries if origins[entry.id].trained_on_patient})
        is_sure = all(origins[e.id].patient_checksum == _checksum(e.patient) for e in entries)
        is_sure &= not cohort.lidc  # Its copies name their patients in different ways.
        rest = NO if is_sure else POSSIBLE
        self.cases |= {entry.id: YES if entry.patient in seen else rest for entry in entries}
        if seen:
            count = len({entry.patient for entry in entries})
            self.warnings.append(
                f"The model was trained on {len(seen)} of the {count} patients scored "
                f"({some(seen, 3)}), so these scores are too good. Score patients it has not seen."
            )
        elif not is_sure:
            self.warnings.append(
                f"The model that made these masks is no longer at {model}, so it is not known "
                "whether it was trained on these patients. Put it back, or use `diffoseg evaluate`."
            )


def _record_of(model: Path, digest: str | None) -> "Record | None":
    """None if the model is gone, or another has taken its place."""
    from diffoseg.bundle.record import read_record  # This imports MONAI.

    try:
        record = read_record(model)
    except DiffosegError:
        return None
    return record if digest in (None, digest_of(record.patients.trained)) else None
