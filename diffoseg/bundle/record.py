"""The JSON file that makes a folder a model: its spec, its patients and its training."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError, model_validator

from diffoseg.bundle.calibration import Calibration
from diffoseg.bundle.migrations import FORMAT, upgraded_config
from diffoseg.bundle.spec import DatasetFingerprint, ModelSpec
from diffoseg.config import ResolvedConfig
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import read_versioned_json
from diffoseg.utils.publishing import settle
from diffoseg.utils.settings import Settings

RECORD = "configs/diffoseg.json"
WEIGHTS = "models/model.pt"


class Record(Settings):
    """The content of RECORD.

    Attributes:
        facts: The dataset fingerprint.
        split: This run's patients, by split.
        training_patients: Those that any stage has trained on, in this run or before it.
        stages: What each finished stage did.
        adapted: The raters added by `adapt`, in the order of their prompts' files.
        calibration: Of the volumes that `measure` reports, if these weights have one.
        started_from, trained_on: The names of the model and of the data, if it was fine-tuned.
    """

    format: int = FORMAT
    config: ResolvedConfig
    facts: DatasetFingerprint
    split: dict[str, list[str]]
    training_patients: list[str]
    stages: list[dict[str, Any]]
    versions: dict[str, str]
    adapted: tuple[str, ...] = ()
    calibration: Calibration | None = None
    started_from: str | None = None
    trained_on: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_formats(cls, content: Any) -> Any:
        if not isinstance(content, dict) or content.get("format") not in range(1, FORMAT):
            return content
        config = upgraded_config(content.get("config"), content["format"])
        return content | {"format": FORMAT, "config": config}

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec(self.config, self.facts)


def read_record(folder: Path) -> Record:
    settle(folder)
    try:
        return Record.model_validate(read_versioned_json(folder / RECORD, newest=FORMAT))
    except ValidationError as error:
        first = error.errors()[0]
        raise DiffosegError(
            f"{'.'.join(map(str, first['loc']))}: {first['msg'].lower()}.",
            "Restore the file from a copy, or upgrade diffoseg if a newer one wrote it.",
            folder / RECORD,
        ) from None
