"""A model on disk: its description as JSON, and its weights. Reading either runs no code."""

import io
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError, model_validator

from diffoseg.bundle.spec import DatasetFingerprint, ModelSpec
from diffoseg.config import Config
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import atomic, read_versioned_json
from diffoseg.utils.settings import Settings

RECORD = "configs/diffoseg.json"
WEIGHTS = "models/model.pt"
FORMAT = 3

# By format: the settings that it added, with the values that describe the models before it.
_ADDED: dict[int, dict[str, dict[str, Any]]] = {
    2: {"network": {"spotter": False}, "prompts": {"given": False}},
    3: {"train": {"miss_weight": 0}},
}


def upgraded_config(config: Any, version: Any) -> Any:
    """A config stored in format `version`, as today's. A damaged one is left for validation."""
    if not isinstance(config, dict) or version not in range(1, FORMAT):
        return config
    config = dict(config)
    for later in range(int(version) + 1, FORMAT + 1):
        for section, added in _ADDED[later].items():
            if isinstance(stored := config.get(section, {}), dict):
                config[section] = stored | added
    return config


class Record(Settings):
    """The content of RECORD.

    Attributes:
        split: This run's patients, by split.
        training_patients: Those that any stage has trained on, in this run or before it.
        stages: What each finished stage did.
        adapted: The raters added by `adapt`, in the order of their prompts' files.
    """

    format: int = FORMAT
    config: Config
    facts: DatasetFingerprint
    split: dict[str, list[str]]
    training_patients: list[str]
    stages: list[dict[str, Any]]
    versions: dict[str, str]
    adapted: tuple[str, ...] = ()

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
    try:
        return Record.model_validate(read_versioned_json(folder / RECORD, newest=FORMAT))
    except ValidationError as error:
        first = error.errors()[0]
        raise DiffosegError(
            f"{'.'.join(map(str, first['loc']))}: {first['msg'].lower()}.",
            "Restore the file from a copy, or upgrade diffoseg if a newer one wrote it.",
            folder / RECORD,
        ) from None


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    # Through memory, because torch.save reports a full disk as an internal error.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic(path) as scratch, scratch.open("wb") as file:
        file.write(buffer.getbuffer())
        file.flush()
        os.fsync(file.fileno())


def load_tensors(path: Path, fix: str) -> dict[str, Any]:
    try:
        # PyTorch writes checksums but does not check them.
        with zipfile.ZipFile(path) as archive:
            intact = archive.testzip() is None
        content = torch.load(path, map_location="cpu", weights_only=True) if intact else None
    except OSError as error:
        raise DiffosegError(f"cannot be read ({error.strerror}).", fix, path) from None
    except pickle.UnpicklingError:
        cause = "holds Python objects as well as tensors, and loading those could run code."
        raise DiffosegError(cause, fix, path) from None
    except (zipfile.BadZipFile, RuntimeError, EOFError):
        content = None
    if not isinstance(content, dict):
        raise DiffosegError("is damaged or cut short.", fix, path)
    return content
