"""What the measures are computed from, so that whatever several need is worked out once."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from diffoseg.metrics import overlap
from diffoseg.metrics.calibration import Votes, volume_crps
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

    def unbiased_ged(self) -> np.ndarray:
        """GED with the samples' term over pairs s != s' alone. NaN for one sample."""
        (cross, _, raters), among, count = self.ged_terms, self._distances[1], len(self.samples)
        others = among.sum((1, 2)) - np.trace(among, axis1=1, axis2=2)
        return 2 * cross - ratio(others, np.array(count * (count - 1)), empty=np.nan) - raters

    def soft_dice(self, first: int | None = None) -> np.ndarray:
        is_all = first in (None, len(self.samples))
        return (self.votes if is_all else Votes.of(self.samples[:first], self.raters)).soft_dice()

    def hm_iou(self) -> Matched:
        return _matched(overlap.matched_iou, self.overlap.iou(self.convention))

    def dice_max(self) -> Matched:
        return _matched(overlap.dice_max, self.overlap.dice())

    def dice_match(self) -> Matched:
        return _matched(overlap.dice_match, self.overlap.dice())

    def volume_crps(self) -> np.ndarray:
        return volume_crps(self.samples.volumes(), self.raters.volumes()) * self.pixel_volume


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
        self.both_or_neither = (self.volumes > 0) == (self.rater_volumes > 0)
        surfaces = surface_scores(masks, pairs, spacing, tolerance)[..., :raters]
        self.surface_dice, self.hd95_detected, _ = surfaces
        # Left out, a failure would improve the mean.
        self.hd95, self.hausdorff = np.where(self.both_or_neither, surfaces[1:], worst)
        self.object_f1, self.count_error, self.cl_dice = object_scores(masks, raters)

    def if_drawn(self, table: np.ndarray) -> np.ndarray:
        """NaN where the rater's mask is empty."""
        return np.where(self.rater_volumes > 0, table, np.nan)
