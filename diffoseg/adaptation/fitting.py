"""Choosing a known rater to start from, and a smoothing, margin, shift and miss rate.

Each case's evidence for every combination is worked out once. Fitting any subset of the cases is
then a sum, so cross-validation costs nothing more.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import special

from diffoseg.named_raters.correction import (
    REACH,
    RaterCorrection,
    WorkingGrid,
    class_distances,
    smoothed,
)
from diffoseg.named_raters.rater import Outline, empty_probability

SMOOTHINGS = np.array([0, 1, 1.5, 2, 3, 4.5])
MARGINS = np.arange(-8, 8.1, 0.25)
_LONGEST_SHIFT = {2: 6, 3: 3}
_MOST_POINTS = 2000

# A case's log likelihood is -_SHARPNESS * log(_FLOOR + 1 - Dice). Halving the error counts the same
# at any level, so one badly drawn case cannot outvote the rest.
_SHARPNESS, _FLOOR = 4.0, 0.02
# The priors: the log odds against having a correction at all, and the typical size of one.
_AGAINST = 1.0
_TYPICAL = 2.0
# With their prior weights. A rater is most likely to miss what the known rater misses.
_MISSES = {-4.0: 0.15, -2.0: 0.05, 0.0: 0.6, 0.15: 0.08, 0.3: 0.1, 0.45: 0.015, 0.7: 0.005}
# No rater's empty masks are foreseen with more certainty than this.
_SURPRISE = 0.03


@dataclass(frozen=True)
class Evidence:
    """Log likelihoods of the new rater's masks, if they derive from one known rater's.

    Attributes:
        shape: By smoothing, margin and shift.
        presence: Of marking anything or not, by smoothing, margin and miss rate.
    """

    shape: np.ndarray
    presence: np.ndarray

    def __add__(self, other: "Evidence") -> "Evidence":
        return Evidence(self.shape + other.shape, self.presence + other.presence)


def shifts(grid: WorkingGrid) -> np.ndarray:
    """(shifts, axes) whole pixels."""
    longest = [int(_LONGEST_SHIFT[grid.dims] / side) for side in grid.pixel]
    return np.array(list(product(*(range(-n, n + 1) for n in longest))))


def dice_table(mask: np.ndarray, truth: np.ndarray, grid: WorkingGrid) -> np.ndarray:
    """(smoothings, margins, shifts): the foreground's Dice with `truth` after each correction."""
    moves = shifts(grid)
    shared = np.zeros((len(SMOOTHINGS), len(MARGINS), len(moves)))
    sizes = np.zeros((len(SMOOTHINGS), len(MARGINS), 1))
    planes = [array.reshape(-1, *array.shape[-grid.dims :]) for array in (mask, truth)]
    most = _MOST_POINTS / max(int(np.count_nonzero(truth)), 1)
    for plane, wanted in zip(*planes, strict=True):
        if not plane.any():
            continue
        points = np.argwhere(wanted)
        count = int(np.ceil(len(points) * min(most, 1)))
        some = np.random.default_rng(0).permutation(points)[:count]
        sources = np.moveaxis(some - moves[:, None], 2, 0)
        sources = np.ravel_multi_index(tuple(sources), plane.shape, mode="clip")
        fields = class_distances(plane, grid.num_classes, REACH, grid.pixel)
        for index, sigma in enumerate(SMOOTHINGS):
            blurred = smoothed(fields, sigma, grid)
            # The first margin at which each pixel is inside.
            first = np.searchsorted(MARGINS, (blurred[0] - blurred[1:].max(0)) / 2, side="right")
            sizes[index] += _inside_by_margin(first.reshape(1, -1))
            shared[index] += _inside_by_margin(first.ravel()[sources]) * len(points) / max(count, 1)
    total = sizes + np.count_nonzero(truth)
    return np.where(total > 0, 2 * shared / np.maximum(total, 1), 1).clip(max=1)


def _inside_by_margin(first: np.ndarray) -> np.ndarray:
    """(rows, pixels) -> (margins, rows) counts."""
    bins = len(MARGINS) + 1
    counts = np.bincount(
        (first + bins * np.arange(len(first))[:, None]).ravel(), None, bins * len(first)
    )
    return counts.reshape(-1, bins).cumsum(1)[:, :-1].T


def evidence(outline: Outline, truth: np.ndarray, grid: WorkingGrid) -> Evidence:
    dice = dice_table(outline.mask.numpy(), truth, grid)
    known = float(np.clip(outline.empty, _SURPRISE, 1 - _SURPRISE))
    empty = np.array([empty_probability(known, misses) for misses in _MISSES]).clip(_SURPRISE / 2)
    if truth.any():
        presence = np.broadcast_to(np.log1p(-empty), (*dice.shape[:2], len(empty)))
        return Evidence(-_SHARPNESS * np.log(_FLOOR + 1 - dice), presence)
    # Against an empty mask, Dice is 1 where the correction leaves nothing of the outline.
    vanished = dice[:, :, :1] * bool(outline.mask.any())
    return Evidence(np.zeros_like(dice), np.log(np.maximum(empty, vanished)))


def fit(by_start: Sequence[Evidence], grid: WorkingGrid) -> tuple[int, RaterCorrection, float]:
    """The most probable start, and the median correction and miss rate from that start."""
    moves = shifts(grid)
    lengths = np.linalg.norm(moves * grid.pixel, axis=1)
    prior = sum(np.ix_(_prior(SMOOTHINGS), _prior(np.abs(MARGINS)), _prior(lengths)))
    presence = np.stack([e.presence for e in by_start]) + np.log(list(_MISSES.values()))
    any_rate = special.logsumexp(presence, 3, keepdims=True)
    posterior = special.softmax(np.stack([e.shape for e in by_start]) + any_rate + prior)

    # One at a time, each given those before it, since a wider margin makes up for smoothing.
    start = int(posterior.sum((1, 2, 3)).argmax())
    weights = posterior[start]
    smoothing = _median(weights.sum((1, 2)))
    margin = _median(weights[smoothing].sum(1))
    shift = np.average(moves, 0, weights[smoothing, margin]).round().astype(int)
    misses = list(_MISSES)[_median(special.softmax(presence[start, smoothing, margin]))]
    moved = tuple(shift.tolist()) if shift.any() else ()
    return (
        start,
        RaterCorrection(float(SMOOTHINGS[smoothing]), float(MARGINS[margin]), moved),
        misses,
    )


def _prior(sizes: np.ndarray) -> np.ndarray:
    some = -sizes / _TYPICAL
    return np.where(sizes > 0, some - special.logsumexp(some[sizes > 0]) - _AGAINST, 0)


def _median(weights: np.ndarray) -> int:
    return int(np.searchsorted(weights.cumsum(), weights.sum() / 2))
