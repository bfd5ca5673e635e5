"""How often a rater leaves a lesion out altogether.

One number says how a new rater differs from a known one. Above zero it is the share of the known
rater's marks that are dropped. Below zero it is added to the log odds of an empty mask, so that an
image which is surely clear stays clear.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from diffoseg.metrics.functional import dice_matrix
from diffoseg.metrics.fusion import best_expected_dice
from diffoseg.utils.rng import seeded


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
