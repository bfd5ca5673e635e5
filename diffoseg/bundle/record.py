"""The record and the weights that make a folder a model, and finding that folder by a name."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import torch
from pydantic import AfterValidator, Field, NonNegativeInt, ValidationError, model_validator

from diffoseg.bundle.migrations import FORMAT, upgraded_record
from diffoseg.bundle.patients import Patients, hidden, naming_patients, spells_an_id, without
from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import Config
from diffoseg.config.dataset import DatasetFingerprint
from diffoseg.data.digests import digest_of
from diffoseg.outputs import finish_commit
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, atomic, read_versioned_json
from diffoseg.utils.installed import BUNDLE_PREFIX, shipped_bundles
from diffoseg.utils.settings import Settings

RECORD = "configs/diffoseg.json"
WEIGHTS = "models/model.pt"
# Any of these makes a folder somebody's run, even if it is unfinished or damaged.
_SIGNS_OF_A_RUN = (RECORD, WEIGHTS, "configs/metadata.json", "training/checkpoint*.pt")


_Base64 = Annotated[
    str, Field(pattern=r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$")
]


class Calibration(Settings):
    """How a model's volumes relate to those of real readers, as measured on held-out patients.

    `shift` and `width` are the weights of (1, spread, faintness), on the scale of log volume.

    The spread is the standard deviation of the log volumes of the model's outlines. The faintness
    runs from 0 for a solid lesion to 1 for pure ground glass.

    Attributes:
        shift: From the mean of the model's outlines to the median reader.
        width: Half of the range that holds 90% of readers.
        rescan: The noise between two scans of one lesion, as a share of a voxel's side.
    """

    shift: tuple[float, float, float]
    width: tuple[float, float, float]
    rescan: float


class OutlineCalibration(Settings):
    """How real outlines differ from a model's, in one kind of image of held-out patients.

    Attributes:
        widths: By structure, those of its bands at 50%, 51% and so on, as far as they are known.
        scorer: The reviewer's weights, in Base64.
        without_fold: The same, as they were fitted without each fold of the patients.
        folds: Those of the digests of the patients' ids, and of their images.
        limits: By structure, the score that nine in ten real outlines stay within.
    """

    patients: int
    widths: dict[str, tuple[Annotated[float, Field(ge=0, allow_inf_nan=False)], ...]]
    scorer: _Base64
    without_fold: tuple[_Base64, ...]
    folds: dict[str, NonNegativeInt]
    limits: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]]


class Record(Settings):
    """The content of RECORD.

    Attributes:
        facts: The dataset fingerprint.
        stages: What each finished stage did.
        adapted: The raters added by `adapt`, in the order of their prompts' files.
        calibration: Of the volumes that `measure` reports, if these weights have one.
        outlines: The calibration of bands and of the reviewer, by the kind of image.
        started_from: The name of the model that it was fine-tuned from.
        cases_digest, init_digest: Of the training cases' content and of that model's weights.
    """

    format: int = FORMAT
    config: Annotated[Config, AfterValidator(Config.without_data)]
    facts: DatasetFingerprint
    patients: Patients
    stages: list[dict[str, Any]]
    versions: dict[str, str]
    adapted: tuple[str, ...] = ()
    calibration: Calibration | None = None
    outlines: dict[str, OutlineCalibration] = Field(default_factory=dict)
    started_from: str | None = None
    cases_digest: str | None = None
    init_digest: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_formats(cls, content: Any) -> Any:
        return upgraded_record(content)

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec(self.config, self.facts)

    def shareable(self, ids: Iterable[str] = ()) -> Self:
        """With no id in clear, and no setting that holds a path or one of `ids`."""
        own, ids = self.patients, list(ids)
        if own.salt is None:
            ids = [*ids, *own.trained, *(name for each in own.split.values() for name in each)]
        private = naming_patients(self.config.data, ids)
        withheld = tuple(sorted({*own.withheld, *private}))
        namings = tuple(each for each in own.namings if not spells_an_id(each or "", ids))
        patients = own.digested().model_copy(update={"withheld": withheld, "namings": namings})
        config = self.config.updated(without(private))
        data, patients = hidden(config.data, patients, ids)
        config = config.model_copy(update={"data": data})
        return self.model_copy(update={"config": config, "patients": patients})


AnyRecord = TypeVar("AnyRecord", bound=Record)


def read_record(folder: Path) -> Record:
    return read_record_as(Record, folder, RECORD)


def read_record_as(kind: type[AnyRecord], folder: Path, name: str) -> AnyRecord:
    finish_commit(folder)
    try:
        return kind.model_validate(read_versioned_json(folder / name, newest=FORMAT))
    except ValidationError as error:
        first = error.errors()[0]
        raise DiffosegError(
            f"{'.'.join(map(str, first['loc']))}: {first['msg'].lower()}.",
            "Restore the file from a copy, or upgrade diffoseg if a newer one wrote it.",
            folder / name,
        ) from None


def model_folder(model: StrPath) -> Path:
    """The folder that MODEL means: a run of that name first, and else the shipped bundle."""
    name, own = os.fspath(model), Path(model)
    shipped = shipped_bundles().get(name.removeprefix(BUNDLE_PREFIX))
    if shipped is None or own.resolve() == shipped.resolve():
        return own
    if any(file.is_file() for sign in _SIGNS_OF_A_RUN for file in own.glob(sign)):
        other = name.removeprefix(BUNDLE_PREFIX) if name == shipped.name else shipped.name
        log.info("%s is the run in ./%s. For the shipped model, write %s.", name, name, other)
        return own
    if own.exists():
        log.info("%s is the shipped model, because ./%s holds no run.", name, name)
    return shipped


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    # Through memory, because torch.save reports a full disk as an internal error.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic(path) as scratch, scratch.open("wb") as file:
        file.write(buffer.getbuffer())
        file.flush()
        os.fsync(file.fileno())


def weights_digest(network: torch.nn.Module) -> str:
    return digest_of(*(tensor.cpu().numpy() for tensor in network.state_dict().values()))
