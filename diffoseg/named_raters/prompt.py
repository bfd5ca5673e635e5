"""An adapted rater's prompt, and its file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt, ValidationError

from diffoseg.bundle.checkpoint import load_tensors, save_tensors
from diffoseg.bundle.record import RECORD, Record
from diffoseg.bundle.writing import PROMPTS
from diffoseg.named_raters.correction import REACH, RaterCorrection, Refiner, WorkingGrid
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import Settings

FORMAT = 1


@dataclass(frozen=True)
class Prompt:
    """A rater as a change to one that the network was trained with.

    Attributes:
        start: That rater's position, or None for the panel.
        misses: How much more or less often lesions are left out. See `misses.py`.
    """

    start: int | None
    correction: RaterCorrection = field(default_factory=RaterCorrection)
    misses: float = 0.0


class _Numbers(Settings):
    format: int = FORMAT
    start: NonNegativeInt | None
    misses: Annotated[float, Field(le=1)]
    smoothing: Annotated[float, Field(ge=0, le=REACH)]
    margin: Annotated[float, Field(gt=-REACH, lt=REACH)]
    shift: tuple[int, ...]


def prompt_name(position: int) -> str:
    """By position among the adapted raters, because a name may not suit a file system."""
    return f"{position}.pt"


def save_prompt(path: Path, prompt: Prompt) -> None:
    correction = prompt.correction
    numbers = _Numbers(
        start=prompt.start,
        misses=prompt.misses,
        smoothing=correction.smoothing,
        margin=correction.margin,
        shift=correction.shift,
    )
    weights = None if correction.refiner is None else dict(correction.refiner.state_dict())
    save_tensors(path, numbers.model_dump() | {"refiner": weights})


def load_prompts(run: Path, record: Record, trained_raters: int) -> dict[str, Prompt]:
    names = [*record.facts.raters[:trained_raters], *record.adapted]
    if len(set(names)) < len(names):
        raise DiffosegError("names a rater twice.", "Restore it from a copy.", run / RECORD)
    return {
        name: _load(
            run / PROMPTS / prompt_name(position), WorkingGrid.of(record.spec), trained_raters
        )
        for position, name in enumerate(record.adapted)
    }


def _load(path: Path, grid: WorkingGrid, trained_raters: int) -> Prompt:
    restore = "Restore it from a copy, or adapt again."
    content = load_tensors(path, restore)
    if isinstance(version := content.get("format"), int) and version > FORMAT:
        cause = f"has format {version}, but this diffoseg reads up to {FORMAT}."
        raise DiffosegError(cause, "Upgrade diffoseg.", path)
    foreign = DiffosegError("does not hold a rater's prompt for this model.", restore, path)
    refiner = None
    try:
        if (weights := content.pop("refiner")) is not None:
            refiner = Refiner.blank(grid).requires_grad_(False)
            refiner.load_state_dict(weights)
        numbers = _Numbers.model_validate(content)
    except (KeyError, TypeError, RuntimeError, ValidationError):
        raise foreign from None
    if (
        len(numbers.shift) not in (0, grid.dims)
        or (numbers.start is not None and numbers.start >= trained_raters)
        or not all(tensor.isfinite().all() for tensor in (weights or {}).values())
    ):
        raise foreign
    correction = RaterCorrection(numbers.smoothing, numbers.margin, numbers.shift, refiner)
    return Prompt(numbers.start, correction, numbers.misses)
