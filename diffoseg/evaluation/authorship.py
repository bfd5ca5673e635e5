"""Which model drew a mask, and whether it has seen the patient that it is scored on.

For a saved mask, `predict` notes that in summary.json, and `score` reads it.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import BaseModel, ValidationError

from diffoseg.bundle.patients import Patients, image_digest, patient_in
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.digests import digest_of
from diffoseg.data.listing import full_path
from diffoseg.data.opening import open_inputs
from diffoseg.data.profiles import DataProfile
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
    entry = CaseFiles(case.id, patient=patient, split="test", load=lambda: case)
    as_read = replace(entry, patient=case.patient)
    # A scan that is read by slice has no whole image to be known by.
    seen = trained.seen_by_id([entry]) if case.read_slice else trained.seen([entry])
    return {
        "model": str(full_path(model.path)),
        "training_patients": digest_of(trained.trained),
        "trained_on_patient": bool(seen or trained.seen_by_id([as_read])),
        "patient_checksum": patient_checksum(patient),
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


def patient_checksum(patient: str) -> str:
    """Too short to name anyone, but it shows if the data gives the case to another patient."""
    return digest_of(identity(patient))[:4]


class Origin(BaseModel, frozen=True):
    """What a case's summary.json says. Other tools leave it out, or write it in their own way.

    Attributes:
        model: Where the model was that `diffoseg predict` names as the author.
        training_patients: A digest that tells this model from a later one in its place.
        trained_on_patient, patient_checksum: What `predict` knew. Earlier releases kept neither.
        classes, legend: The model's labels, and their names if it has any.
        weights, image: Digests of the model's weights, and of each channel that it was given.
        grouping, withheld: The model's GROUPING settings, and the settings that it does not store.
    """

    model: Path | None = None
    sampling: str = INDEPENDENT
    training_patients: str | None = None
    trained_on_patient: bool | None = None
    patient_checksum: str | None = None
    classes: tuple[int, ...] = ()
    legend: Mapping[str, int] = {}
    weights: str | None = None
    image: frozenset[str] = frozenset()
    grouping: Mapping[str, Any] = {}
    withheld: frozenset[str] = frozenset()

    @classmethod
    def of(cls, folder: Path) -> Self:
        file = folder / "summary.json"
        try:
            summary = json.loads(file.read_bytes())
            settings = dict(summary["settings"])
        except (OSError, ValueError, LookupError, TypeError):  # Not as diffoseg writes it.
            return cls()
        sampling = REPRESENTATIVE if settings.get("sampling") == REPRESENTATIVE else INDEPENDENT
        if not (settings.get("diffoseg") and settings.get("model")):
            return cls(sampling=sampling)
        noted = {key: value for key, value in settings.items() if value is not None}
        classes = summary.get("classes", {})
        if isinstance(classes, dict | list):  # Anything else is refused below.
            classes = [key for key in classes if str(key).isdecimal()]
        try:
            return cls.model_validate(noted | {"sampling": sampling, "classes": classes})
        except ValidationError as error:
            # Taken for another tool's, these masks would lose the mark of a leak.
            raise DiffosegError(
                f"has a wrong field, {error.errors()[0]['loc'][0]}.",
                "Restore it from a copy, or run `diffoseg predict` again, with --force.",
                file,
            ) from None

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
        by_author: dict[object, list[CaseFiles]] = defaultdict(list)
        for entry in scored:
            if origins[entry.id].model:
                by_author[origins[entry.id].author].append(entry)
        models = []
        for entries in by_author.values():
            noted = [origins[entry.id] for entry in entries]
            places = {origin.model: origin for origin in noted}
            record = next(filter(None, map(Origin.record, places.values())), None)
            # `predict` saw the image and its header, which this data may lack.
            seen = {entry.patient for entry in entries if origins[entry.id].trained_on_patient}
            if record:
                self._look_up(record.patients, record.facts.profile, cohort, entries)
            else:
                # What `predict` noted holds only for the patient that it named, and LIDC's copies
                # name their patients in different ways.
                checksums = [patient_checksum(entry.patient) for entry in entries]
                is_sure = checksums == [each.patient_checksum for each in noted] and not cohort.lidc
                self.cases |= {entry.id: NO if is_sure else POSSIBLE for entry in entries}
                if not (is_sure or seen):
                    self.warnings.append(
                        f"The model that made these masks is no longer at {noted[0].model}, so it "
                        "is not known whether it was trained on these patients. Put it back, or "
                        "use `diffoseg evaluate`."
                    )
            self.cases |= {entry.id: YES for entry in entries if entry.patient in seen}
            models.append(_Share(noted[0], record.patients if record else None, entries))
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

    def _with_seen(self, scored: Sequence[CaseFiles]) -> Self:
        if seen := {entry.patient for entry in scored if self.of(entry.id) == YES}:
            count = len({entry.patient for entry in scored})
            self.warnings.insert(
                0,
                f"The model was trained on {len(seen)} of the {count} patients scored "
                f"({some(sorted(seen), 3)}), so these scores are too good. Score patients it has "
                "not seen. Patients are matched by id and by image, so give different people "
                "different ids.",
            )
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
            learnt = model.trained and model.trained.seen_by_id(others)
            return bool(learnt or len(folds) == len(models)) and 2 * len(leaked) < len(own)

        if all(map(is_fold, models)):
            return f"The masks are those of a cross-validation, by {whose}."
        if not all(each.trained or each.origin.weights for each in models):
            return f"The masks are by {whose}. They pool only as a cross-validation's folds."
        raise DiffosegError(
            f"the masks are by {whose}. Nothing shows those to be a cross-validation's folds.",
            "Run `diffoseg predict` with one model on all cases, with --force. Or give each model "
            "its own --out, and score each.",
        )


class _Share(NamedTuple):
    """The cases that one model drew, and whom it learnt from, if it is still there."""

    origin: Origin
    trained: Patients | None
    entries: Sequence[CaseFiles]

    @property
    def name(self) -> str:
        """Folds' folders may differ in either part. A report has no need of the whole path."""
        return Path(*(self.origin.model or Path()).parts[-2:]).as_posix()


def seen_patients(trained: Patients, cohort: Dataset, entries: Sequence[CaseFiles]) -> set[str]:
    """Those of `entries` that were learnt from, under whichever name the model knew them by."""
    seen = set(trained.seen(entries, cohort.entries))
    if cohort.options.patient is not None and None in trained.namings:
        # The pattern hides the names that the table, the headers or the folders give.
        with suppress(DiffosegError):
            plain = open_inputs(cohort.path, cohort.options)
            known = trained.seen_by_id(plain)
            cases = {entry.id for entry in plain if entry.patient in known}
            seen |= {entry.patient for entry in entries if entry.id in cases}
    return seen


def doubt_of_ids(
    trained: Patients, profile: DataProfile, cohort: Dataset, entries: Sequence[CaseFiles]
) -> str | None:
    """A warning, where the copies of a public data set name their patients in different ways."""
    scored = {entry.patient for entry in entries}
    if profile.public_ids is None or profile != cohort.profile:
        return None
    if trained.trained and trained.public_ids and all(map(profile.public_ids.fullmatch, scored)):
        return None
    if any(entry.patient in trained for entry in cohort.entries):
        return None
    return (
        f"The model was trained on {profile.name}, and this {profile.name} data's patient ids "
        "cannot be matched with its training patients'. It has probably seen some of them, so "
        "these scores may be too good."
    )
