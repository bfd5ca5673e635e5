"""What the measures are computed from, so that whatever several need is worked out once."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from diffoseg.metrics.calibration import Votes
from diffoseg.metrics.distance import surface_scores
from diffoseg.metrics.objects import count_pieces, object_scores
from diffoseg.metrics.overlap import Overlap, ratio
from diffoseg.metrics.packing import PackedMasks


class Matched(NamedTuple):
    """A score that matches masks: (F,) with a matching for each class, and with one for all."""

    by_class: np.ndarray
    overall: float


@dataclass(frozen=True)
class MaskSets:
    """A case's N samples beside its M raters, aligned. Scores are (F,), one for each class.

    Attributes:
        widening: The masks' grid over the data's own, in pixels. It is more than 1 where a case
            with no image was widened to hold a tool's outlines.
    """

    samples: PackedMasks
    raters: PackedMasks
    convention: str = "standard"
    pixel_volume: float = 1.0
    widening: float = 1.0

    @cached_property
    def overlap(self) -> Overlap:
        return Overlap.of(self.samples, self.raters)

    @cached_property
    def votes(self) -> Votes:
        return Votes.of(self.samples, self.raters)

    @cached_property
    def objects(self) -> np.ndarray:
        """(F, N) connected components."""
        return count_pieces(self.samples)

    @cached_property
    def _distances(self) -> list[np.ndarray]:
        """d = 1 - IoU: (F, N, M) to the raters, (F, N, N) among samples, (F, M, M) among raters."""
        among = (Overlap.of(masks, masks) for masks in (self.samples, self.raters))
        return [1 - each.iou(self.convention) for each in (self.overlap, *among)]

    @cached_property
    def ged_terms(self) -> list[np.ndarray]:
        """mean d(s, y), mean d(s, s') and mean d(y, y'), self-pairs included."""
        return [distances.mean((1, 2)) for distances in self._distances]

    def ged(self, first: int | None = None) -> np.ndarray:
        """GED = 2 mean d(s, y) - mean d(s, s') - mean d(y, y'), of all samples or the `first`."""
        cross, samples, raters = self.ged_terms
        if first is not None:
            cross = self._distances[0][:, :first].mean((1, 2))
            samples = self._distances[1][:, :first, :first].mean((1, 2))
        return 2 * cross - samples - raters

    def ged_unbiased(self) -> np.ndarray:
        """GED with the samples' term over pairs s != s' alone. NaN for one sample."""
        (cross, _, raters), among, count = self.ged_terms, self._distances[1], len(self.samples)
        others = among.sum((1, 2)) - np.trace(among, axis1=1, axis2=2)
        return 2 * cross - ratio(others, np.array(count * (count - 1)), empty=np.nan) - raters

    def soft_dice(self, first: int | None = None) -> np.ndarray:
        is_all = first in (None, len(self.samples))
        return (self.votes if is_all else Votes.of(self.samples[:first], self.raters)).soft_dice()

    def pieces(self) -> np.ndarray:
        return np.where(self.objects > 0, self.objects, np.nan)

    def brier(self) -> np.ndarray:
        return self.votes.brier() * self.widening

    def hm_iou(self) -> Matched:
        """Mean IoU of the best matching, both sets repeated to lcm(N, M)."""
        iou = self.overlap.iou(self.convention)
        repeats = [math.lcm(*iou.shape[1:]) // count for count in iou.shape[1:]]
        return _matched(lambda one: _best_matching(np.tile(one, repeats)), iou)

    def dice_max(self) -> Matched:
        """mean_m max_n Dice(s_n, y_m)."""
        return _matched(lambda dice: dice.max(0).mean(), self.overlap.dice())

    def dice_match(self) -> Matched:
        """Mean Dice when each rater gets a sample of their own. NaN if N < M."""
        is_enough = len(self.samples) >= len(self.raters)
        return _matched(_best_matching if is_enough else lambda _: math.nan, self.overlap.dice())

    def volume_crps(self) -> np.ndarray:
        """CRPS = mean |V(s) - V(y)| - mean |V(s) - V(s')| / 2."""
        own, theirs = self.samples.volumes(), self.raters.volumes()
        error, spread = (np.abs(own[..., None] - v[:, None]).mean((1, 2)) for v in (theirs, own))
        return (error - spread / 2) * self.pixel_volume


def _best_matching(scores: np.ndarray) -> float:
    return float(scores[linear_sum_assignment(scores, maximize=True)].mean())


def _matched(match: Callable[[np.ndarray], float], scores: np.ndarray) -> Matched:
    by_class = np.array([match(one) for one in scores])
    return Matched(by_class, match(scores.mean(0)) if len(scores) > 1 else float(by_class[0]))


class MaskPairs:
    """n single masks, each against the first M of them, the raters'. Tables are (F, n, M).

    Args:
        pairs: The (mask, rater) pairs whose surfaces are compared. The rest get NaN.
        worst: The distance where one mask of a pair is empty.

    Attributes:
        volumes, rater_volumes: In pixels, as (F, n, 1) and (F, 1, M).
    """

    def __init__(
        self,
        masks: PackedMasks,
        raters: int,
        pairs: Collection[tuple[int, int]],
        spacing: Sequence[float],
        tolerance: float,
        worst: float,
    ) -> None:
        self.overlap = Overlap.of(masks, masks[:raters])
        self.dice = self.overlap.dice()
        self.volumes = masks.volumes()[:, :, None]
        self.rater_volumes = self.volumes[:, None, :raters, 0]
        self.presence = (self.volumes > 0) == (self.rater_volumes > 0)
        self.dice_nonempty = np.where(self.rater_volumes > 0, self.dice, np.nan)
        self.missed = np.where(self.rater_volumes > 0, self.volumes == 0, np.nan)
        surfaces = surface_scores(masks, pairs, spacing, tolerance)[..., :raters]
        self.surface_dice, self.hd95_detected, _ = surfaces
        # Left out, a failure would improve the mean.
        self.hd95, self.hausdorff = np.where(self.presence, surfaces[1:], worst)
        self.object_f1, self.count_error, self.cl_dice = object_scores(masks, raters)
