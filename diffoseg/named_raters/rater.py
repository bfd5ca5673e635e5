"""A rater that a model can draw as, and the file that holds an adapted one."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, ValidationError
from torch import Tensor

from diffoseg.bundle.checkpoint import load_tensors, save_tensors
from diffoseg.bundle.record import RECORD, Record
from diffoseg.bundle.writing import PROMPTS
from diffoseg.metrics.fusion import best_expected_dice
from diffoseg.named_raters.correction import REACH, RaterCorrection, Refiner, WorkingGrid
from diffoseg.named_raters.misses import Outline
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import Settings

FORMAT = 1


@dataclass(frozen=True)
class NamedRater:
    """A rater as a change to one that the network was trained with.

    Attributes:
        start: That rater's position, or None for the panel.
        misses: How much more or less often lesions are left out. See `misses.py`.
    """

    start: int | None
    correction: RaterCorrection = field(default_factory=RaterCorrection)
    misses: float = 0.0

    @property
    def is_corrected(self) -> bool:
        return self.correction != RaterCorrection()

    def best_mask(self, votes: Tensor, num_classes: int) -> Tensor:
        """The start's (N, *S) masks -> the one with the best expected Dice, yet to be corrected."""
        if self.is_corrected or self.misses:
            return Outline.of(votes, num_classes).best(self.misses)
        return torch.from_numpy(best_expected_dice(votes.numpy(), num_classes))

    def corrected(
        self, masks: Tensor, images: Tensor, size: tuple[int, ...], grid: WorkingGrid
    ) -> Tensor:
        """The start's (B, N, *S) masks of (B, C, *S) images -> this rater's, (B, N, *size)."""
        if not self.is_corrected:
            return masks
        # NumPy's zeros take no memory until written, and most of a volume never is.
        corrected = torch.from_numpy(np.zeros((*masks.shape[:2], *size), np.uint8))
        for row, sample in np.ndindex(masks.shape[:2]):
            image = images[row, : grid.channels]
            self.correction.paint(corrected[row, sample], masks[row, sample], image, grid)
        return corrected


class _Numbers(Settings):
    format: int = FORMAT
    start: NonNegativeInt | None
    misses: Annotated[float, Field(le=1)]
    smoothing: Annotated[float, Field(ge=0, le=REACH)]
    margin: Annotated[float, Field(gt=-REACH, lt=REACH)]
    shift: tuple[int, ...]


def _file(run: Path, position: int) -> Path:
    """By position among the adapted raters, because a name may not suit a file system."""
    return run / PROMPTS / f"{position}.pt"


def save_raters(run: Path, adapted: Iterable[NamedRater]) -> None:
    for position, rater in enumerate(adapted):
        correction = rater.correction
        numbers = _Numbers(
            start=rater.start,
            misses=rater.misses,
            smoothing=correction.smoothing,
            margin=correction.margin,
            shift=correction.shift,
        )
        weights = None if correction.refiner is None else dict(correction.refiner.state_dict())
        save_tensors(_file(run, position), numbers.model_dump() | {"refiner": weights})


def load_raters(run: Path, record: Record, trained_raters: int) -> dict[str, NamedRater]:
    names = [*record.facts.raters[:trained_raters], *record.adapted]
    if len(set(names)) < len(names):
        raise DiffosegError("names a rater twice.", "Restore it from a copy.", run / RECORD)
    return {
        name: _load(_file(run, position), WorkingGrid.of(record.spec), trained_raters)
        for position, name in enumerate(record.adapted)
    }


def _load(path: Path, grid: WorkingGrid, trained_raters: int) -> NamedRater:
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
    return NamedRater(numbers.start, correction, numbers.misses)
