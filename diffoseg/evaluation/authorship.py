"""Which model drew a mask, and whether it was trained on that patient."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from diffoseg.bundle.patients import Patients, image_digest, patient_in
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.digests import digest_of
from diffoseg.data.listing import full_path
from diffoseg.data.profiles import DataProfile
from diffoseg.evaluation.leakage import doubt_of_ids, seen_patients, seen_warning
from diffoseg.evaluation.measures import (
    INDEPENDENT,
    LEAKAGES,
    NO,
    POSSIBLE,
    REPRESENTATIVE,
    UNKNOWN,
    YES,
)
from diffoseg.utils.console import counted
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import identity
from diffoseg.utils.problems import some

if TYPE_CHECKING:
    from diffoseg.bundle.record import Record
    from diffoseg.model import Model


# The `data.` settings that say whose each case is, and in which split.
GROUPING = ("patient", "fold", "folds", "split_seed")


def authorship(model: "Model", case: Case) -> dict[str, Any]:
    """For a case's summary.json, so that `score` knows the model after it has moved or changed."""
    trained, data = model.training_patients, model.config.data
    patient = patient_in(case.id, data.patient) or case.patient
    entry = CaseFiles(case.id, patient, "test", lambda: case)
    as_read = replace(entry, patient=case.patient)
    # A scan that is read by slice has no whole image to be known by.
    seen = trained.seen_by_id([entry]) if case.read_slice else trained.seen([entry])
    return {
        "model": str(full_path(model.path)),
        "training_patients": digest_of(trained.trained),
        "trained_on_patient": bool(seen or trained.seen_by_id([as_read])),
        "patient_checksum": _checksum(patient),
        "image": _channel_digests(case),
        "legend": data.legend,
        "grouping": data.model_dump(include=set(GROUPING)),
        "withheld": list(trained.withheld),
    }


def _channel_digests(case: Case) -> list[str]:
    """One for each, because a model may read only some of a case's channels."""
    if case.read_slice:
        return []
    digests = (image_digest(replace(case, image=channel[None])) for channel in case.image)
    return list(filter(None, digests))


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
        weights, image: Digests of the model's weights, and of each channel that it was given.
        grouping, withheld: The model's GROUPING settings, and the settings that it does not store.
    """

    model: Path | None = None
    sampling: str = INDEPENDENT
    training_patients: str | None = None
    trained_on_patient: bool | None = None
    patient_checksum: str | None = None
    labels: tuple[int, ...] = ()
    legend: Mapping[str, int] = field(default_factory=dict)
    weights: str | None = None
    image: frozenset[str] = frozenset()
    grouping: Mapping[str, Any] = field(default_factory=dict)
    withheld: frozenset[str] = frozenset()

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
            _typed(settings, "weights", str),
            frozenset(map(str, _typed(settings, "image", list) or ())),
            _typed(settings, "grouping", dict) or {},
            frozenset(map(str, _typed(settings, "withheld", list) or ())),
        )

    @property
    def author(self) -> tuple[object, ...]:
        """Equal for one model's masks. Earlier releases noted only where it was."""
        return (self.weights or self.model, self.training_patients)

    def record(self) -> "Record | None":
        """None if the model is gone, or another has taken its place."""
        if self.model is None:
            return None
        from diffoseg.bundle.record import read_record  # This imports MONAI.

        try:
            record = read_record(self.model)
        except DiffosegError:
            return None
        is_same = self.training_patients in (None, digest_of(record.patients.trained))
        return record if is_same else None

    def check_image(self, case: Case, saved: Path) -> None:
        own = set(_channel_digests(case)) if self.image else set()
        if not (own <= self.image or self.image <= own):
            raise DiffosegError(
                f"was predicted from another image than the one that {case.path} holds now.",
                "Run `diffoseg predict` on this data again, with --force. Or score against the "
                "data whose images were predicted.",
                saved,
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
        self, trained: Patients, profile: DataProfile, cohort: Dataset, entries: Sequence[CaseFiles]
    ) -> Self:
        """Add `entries`, as drawn by a model with these training patients."""
        self._look_up(trained, profile, cohort, entries)
        return self._with_seen(entries)

    def check_saved(self, origins: Mapping[str, Origin], cohort: Dataset) -> Self:
        """Add the cases whose saved masks have these origins. Each fold has its own model."""
        scored = [entry for entry in cohort.entries if entry.id in origins]
        by_model: dict[object, list[CaseFiles]] = defaultdict(list)
        for entry in scored:
            if origins[entry.id].model:
                by_model[origins[entry.id].author].append(entry)
        models = []
        for entries in by_model.values():
            places = {origins[entry.id].model: origins[entry.id] for entry in entries}
            record = next(filter(None, map(Origin.record, places.values())), None)
            if record:
                self._look_up(record.patients, record.facts.profile, cohort, entries)
            else:
                self._recall(entries, origins, cohort)
            # `predict` saw the image and its header, which this data may lack.
            seen = {entry.patient for entry in entries if origins[entry.id].trained_on_patient}
            self.cases |= {entry.id: YES for entry in entries if entry.patient in seen}
            models.append(_Share(origins[entries[0].id], record, entries))
        if len(models) > 1:
            self.warnings.append(self._of_folds(models, scored))
        return self._with_seen(scored)

    def _look_up(
        self, trained: Patients, profile: DataProfile, cohort: Dataset, entries: Sequence[CaseFiles]
    ) -> None:
        seen = seen_patients(trained, cohort, entries)
        doubt = None if seen else doubt_of_ids(trained, profile, cohort, entries)
        if doubt and doubt not in self.warnings:
            self.warnings.append(doubt)
        rest = POSSIBLE if doubt else NO
        self.cases |= {entry.id: YES if entry.patient in seen else rest for entry in entries}

    def _recall(
        self, entries: Sequence[CaseFiles], origins: Mapping[str, Origin], cohort: Dataset
    ) -> None:
        """With the model gone, what `predict` noted holds only for the patient that it named."""
        is_sure = all(origins[e.id].patient_checksum == _checksum(e.patient) for e in entries)
        is_sure &= not cohort.lidc  # Its copies name their patients in different ways.
        self.cases |= {entry.id: NO if is_sure else POSSIBLE for entry in entries}
        if not (is_sure or any(origins[entry.id].trained_on_patient for entry in entries)):
            self.warnings.append(
                f"The model that made these masks is no longer at {origins[entries[0].id].model}, "
                "so it is not known whether it was trained on these patients. Put it back, or use "
                "`diffoseg evaluate`."
            )

    def _with_seen(self, scored: Sequence[CaseFiles]) -> Self:
        if seen := {entry.patient for entry in scored if self.of(entry.id) == YES}:
            self.warnings.insert(0, seen_warning(seen, scored))
        return self

    def _of_folds(self, models: Sequence["_Share"], scored: Sequence[CaseFiles]) -> str:
        """What to say of several models' masks. Only a cross-validation's make one row."""
        listed = [f"{each.name} ({counted(len(each.entries), 'case')})" for each in models]
        whose = f"{len(models)} models: {some(listed, 10)}"
        folds = {each.origin.grouping.get("fold") for each in models} - {None}

        def is_fold(model: _Share) -> bool:
            """It has learnt from the others' patients, and not from most of its own."""
            own = {entry.patient for entry in model.entries}
            leaked = {entry.patient for entry in model.entries if self.of(entry.id) == YES}
            others = [entry for entry in scored if entry.patient not in own]
            learnt = model.record and model.record.patients.seen_by_id(others)
            return bool(learnt or len(folds) == len(models)) and 2 * len(leaked) < len(own)

        if all(map(is_fold, models)):
            return f"The masks are those of a cross-validation, by {whose}."
        if not all(each.record or each.origin.weights for each in models):
            return f"The masks are by {whose}. They pool only as a cross-validation's folds."
        raise DiffosegError(
            f"the masks are by {whose}. Nothing shows those to be a cross-validation's folds.",
            "Run `diffoseg predict` with one model on all cases, with --force. Or give each model "
            "its own --out, and score each.",
        )


class _Share(NamedTuple):
    """The cases that one model drew."""

    origin: Origin
    record: "Record | None"
    entries: Sequence[CaseFiles]

    @property
    def name(self) -> str:
        """Folds' folders may differ in either part. A report has no need of the whole path."""
        return Path(*(self.origin.model or Path()).parts[-2:]).as_posix()
