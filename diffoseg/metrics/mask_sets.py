"""What the measures are computed from, so that whatever several need is worked out once."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import entr

from diffoseg.metrics.packing import WORD, Overlap, PackedMasks, ratio
from diffoseg.metrics.shapes import count_pieces, object_scores, surface_scores

PAPER_THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.9)
RELIABILITY_BINS = 10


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
    def votes(self) -> np.ndarray:
        """`votes[f, i, j]`: how many pixels get class f from i samples and from j raters."""
        samples, raters = self.samples, self.raters
        classes, rows, columns = len(samples.bits), len(samples) + 1, len(raters) + 1
        pixels = np.zeros((classes, rows, columns), np.int64)
        offsets = np.arange(classes)[:, None] * rows
        for block in samples.word_blocks(classes * (rows + columns) * WORD):
            cells = (offsets + samples.votes(block)) * columns + raters.votes(block)
            pixels += np.bincount(cells.ravel(), minlength=pixels.size).reshape(pixels.shape)
        # Words that nobody marks were never stored, and the last word is padded.
        pixels[:, 0, 0] += samples.pixels - pixels.sum((1, 2))
        return pixels

    @property
    def _shares(self) -> tuple[np.ndarray, np.ndarray]:
        """The samples' vote p as a column (N + 1, 1), and the raters' vote q as a row (M + 1,)."""
        p, q = (np.arange(len(masks) + 1) / len(masks) for masks in (self.samples, self.raters))
        return p[:, None], q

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

    def soft_dice(
        self, first: int | None = None, thresholds: Sequence[float] = PAPER_THRESHOLDS
    ) -> np.ndarray:
        """mean_t Dice(p > t, q > t), of all samples or the `first`."""
        is_all = first in (None, len(self.samples))
        votes = (self if is_all else replace(self, samples=self.samples[:first])).votes
        # at_least[f, i, j] counts the pixels with i or more samples and j or more raters.
        at_least = votes[:, ::-1, ::-1].cumsum(1).cumsum(2)[:, ::-1, ::-1]
        i, j = (_fewest_above(tuple(thresholds), size - 1) for size in votes.shape[1:])
        sizes = at_least[:, i, 0] + at_least[:, 0, j]
        return ratio(2 * at_least[:, i, j], sizes, empty=1.0).mean(1)

    def brier(self) -> np.ndarray:
        """Brier = mean over all pixels of (p - q)^2."""
        p, q = self._shares
        return (self.votes * (p - q) ** 2).sum((1, 2)) / self.samples.pixels * self.widening

    def uncertainty_correlation(self) -> np.ndarray:
        """Pearson's r of H(p) and H(q) over the pixels that anyone marks.

        H is the binary entropy. The result is NaN where H(q) is constant, and for one sample.
        Samples that show no doubt where the raters differ have failed, and get 0.
        """
        marked = self.votes.astype(float)
        marked[:, 0, 0] = 0
        weights = ratio(marked, marked.sum((1, 2), keepdims=True), empty=0.0)
        x, y = (entr(share) + entr(1 - share) for share in self._shares)
        x, y = (h - (weights * h).sum((1, 2), keepdims=True) for h in (x, y))
        xy, xx, yy = ((weights * product).sum((1, 2)) for product in (x * y, x * x, y * y))
        correlation = ratio(xy, np.sqrt(xx * yy) * (xx > 1e-20), empty=0.0)
        return np.where((len(self.samples) > 1) & (yy > 1e-20), correlation, np.nan)

    def reliability(self) -> np.ndarray:
        """(F, 3, bins): pixels, sum of p and sum of q, in equal bins of p. The last includes 1."""
        p, q = self._shares
        count = len(self.samples)
        bins = np.minimum(np.arange(count + 1) * RELIABILITY_BINS // count, RELIABILITY_BINS - 1)
        sums = np.stack([(self.votes * value).sum(2) for value in (1, p, q)], axis=1)
        return sums @ np.eye(RELIABILITY_BINS)[bins]

    def pieces(self) -> np.ndarray:
        return np.where(self.objects > 0, self.objects, np.nan)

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


@lru_cache
def _fewest_above(thresholds: tuple[float, ...], voters: int) -> list[int]:
    # In exact fractions, so that 3 of 10 is not above 0.3.
    exact = (Fraction(str(threshold)) for threshold in thresholds)
    return [t.numerator * voters // t.denominator + 1 for t in exact]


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
        surfaces = surface_scores(masks, pairs, spacing, tolerance)[:3, ..., :raters]
        self.surface_dice, self.hd95_detected, _ = surfaces
        # Left out, a failure would improve the mean.
        self.hd95, self.hausdorff = np.where(self.presence, surfaces[1:], worst)
        self.object_f1, self.count_error, self.cl_dice = object_scores(masks, raters)
