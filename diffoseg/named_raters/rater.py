"""A rater that a model can draw as, and the file that holds an adapted one.

One number, `misses`, says how often a new rater leaves a lesion out, beside a known one. Above zero
it is the share of the known rater's marks that are dropped. Below zero it is added to the log odds
of an empty mask, so that an image which is surely clear stays clear.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, ValidationError
from torch import Tensor

from diffoseg.bundle.record import RECORD, Record, save_tensors
from diffoseg.bundle.writing import PROMPTS
from diffoseg.metrics.functional import dice_matrix
from diffoseg.metrics.fusion import best_expected_dice
from diffoseg.named_raters.correction import REACH, RaterCorrection, Refiner, WorkingGrid
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.rng import seeded
from diffoseg.utils.settings import Settings
from diffoseg.utils.tensors import load_tensors

FORMAT = 1


def empty_probability(known: float, misses: float) -> float:
    """The new rater's probability of an empty mask, from the known rater's."""
    if misses >= 0:
        return known + misses * (1 - known)
    odds = known * math.exp(misses)
    return odds / (odds + 1 - known)


def marks(samples: Tensor) -> Tensor:
    """(N, *S) -> (N,) booleans: which samples are not empty."""
    return samples.flatten(1).amax(1) > 0


@dataclass(frozen=True)
class Outline:
    """A rater's samples of one image, with the shape told apart from whether it is marked.

    Attributes:
        mask: The best mask, given that the rater marks anything.
        dice: Its mean Dice with the samples that do.
        empty: The share of samples that do not.
    """

    mask: Tensor
    dice: float
    empty: float

    @classmethod
    def of(cls, samples: Tensor, num_classes: int) -> Self:
        marked = samples[marks(samples)]
        if not len(marked):
            return cls(samples[0].clone(), 0.0, 1.0)
        mask = torch.from_numpy(best_expected_dice(marked.numpy(), num_classes))
        dice = float(dice_matrix(mask[None, None], marked[None], num_classes).mean())
        return cls(mask, dice, 1 - len(marked) / len(samples))

    def best(self, misses: float) -> Tensor:
        """`mask` or nothing, whichever has the better expected Dice."""
        empty = empty_probability(self.empty, misses)
        return self.mask if (1 - empty) * self.dice >= empty else torch.zeros_like(self.mask)


def with_misses(
    samples: Tensor, misses: float, extra: Tensor, key: object, *, stratified: bool
) -> Tensor:
    """Empty some of the known rater's (N, *S) samples, or fill some empty ones, in place.

    Args:
        extra: N or more further samples, to fill from.
        stratified: Change evenly spaced samples, and not independently drawn ones.
    """
    changeable = (marks(samples) == (misses > 0)).nonzero()[:, 0]
    if misses > 0:
        samples[_some(changeable, misses, key, stratified)] = 0
    elif len(changeable) and len(donors := marks(extra).nonzero()[:, 0]):
        known = max(1 - len(donors) / len(extra), 0.5 / len(extra))
        filled = _some(changeable, 1 - empty_probability(known, misses) / known, key, stratified)
        places = (np.arange(len(filled)) + 0.5) * len(donors) // max(len(filled), 1)
        samples[filled] = extra[donors[places.astype(int)]]
    return samples


def _some(items: Tensor, share: float, key: object, stratified: bool) -> Tensor:
    if stratified:
        return items[(torch.arange(len(items) + 1) * share + 0.5).floor().diff() > 0]
    return items[torch.rand(len(items), generator=seeded(key, "misses")) < share]


@dataclass(frozen=True)
class NamedRater:
    """A rater as a change to one that the network was trained with.

    Attributes:
        start: That rater's position, or None for the panel.
        misses: How much more or less often lesions are left out.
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
