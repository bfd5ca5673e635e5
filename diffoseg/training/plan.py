"""What a command set out to train, and what its handlers share while it runs."""

import time
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field, model_validator

from diffoseg.bundle.migrations import upgraded_config
from diffoseg.bundle.record import Record
from diffoseg.config import Config
from diffoseg.training.cache import CaseCache
from diffoseg.training.run_folder import RunFolder
from diffoseg.utils.settings import Settings


class Plan(Settings):
    """Attributes:
    data: Up to format 4, a digest of a few figures of each training case.
    user_parts: The names of the user's transform and loss, which no checkpoint can hold.
    """

    requested: Config
    record: Record
    stages: tuple[int, ...]
    data: str | None = None
    user_parts: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _as_old_as_its_record(cls, content: Any) -> Any:
        if not isinstance(content, dict) or not isinstance(content.get("record"), dict):
            return content
        version = content["record"].get("format")
        return content | {"requested": upgraded_config(content.get("requested"), version)}


@dataclass
class RunState:
    """Attributes:
    started: On the monotonic clock, as if the run had never been interrupted.
    curve: The rows of curve.csv so far.
    """

    plan: Plan
    workspace: RunFolder
    validation: CaseCache
    started: float = field(default_factory=time.monotonic)
    curve: list[list[Any]] = field(default_factory=list)
