"""Which model drew a saved mask: what `predict` notes in summary.json, and `score` reads."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel

from diffoseg.bundle.patients import image_digest, patient_in
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.digests import digest_of
from diffoseg.data.listing import full_path
from diffoseg.evaluation.measures import INDEPENDENT, REPRESENTATIVE
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import identity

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
    legend: Mapping[str, int] = {}
    weights: str | None = None
    image: frozenset[str] = frozenset()
    grouping: Mapping[str, Any] = {}
    withheld: frozenset[str] = frozenset()

    @classmethod
    def of(cls, folder: Path) -> Self:
        origin = cls()
        with suppress(OSError, ValueError, LookupError, TypeError):  # Not as diffoseg writes it.
            summary = json.loads((folder / "summary.json").read_bytes())
            settings = dict(summary["settings"])
            is_representative = settings.pop("sampling", None) == REPRESENTATIVE
            origin = cls(sampling=REPRESENTATIVE if is_representative else INDEPENDENT)
            if settings["diffoseg"] and settings["model"]:
                labels = [key for key in summary.get("classes", ()) if str(key).isdecimal()]
                noted = {key: value for key, value in settings.items() if value is not None}
                return cls.model_validate(noted | {"sampling": origin.sampling, "labels": labels})
        return origin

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
