"""One case's samples beside its raters. The metric functions and the commands both score this."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from diffoseg.metrics.calibration import Votes, volume_crps
from diffoseg.metrics.overlap import Energy, Overlap, dice_match, dice_max, matched_iou
from diffoseg.metrics.packing import PackedMasks


class Matched(NamedTuple):
    """A score that matches masks: (F,) with a matching for each class, and with one for all."""

    by_class: np.ndarray
    overall: float


@dataclass(frozen=True)
class MaskSets:
    """Two aligned sets. What several measures need is worked out once."""

    samples: PackedMasks
    raters: PackedMasks
    convention: str = "standard"
    pixel_volume: float = 1.0

    @cached_property
    def energy(self) -> Energy:
        return Energy.of(self.samples, self.raters, self.convention)

    @cached_property
    def votes(self) -> Votes:
        return Votes.of(self.samples, self.raters)

    @cached_property
    def overlap(self) -> Overlap:
        return Overlap.of(self.samples, self.raters)

    def first_ged(self, count: int) -> np.ndarray | None:
        """As if only `count` samples had been drawn. None if fewer were."""
        return self.energy.first(count).ged() if count <= len(self.samples) else None

    def first_soft_dice(self, count: int) -> np.ndarray | None:
        if count >= len(self.samples):
            return self.votes.soft_dice() if count == len(self.samples) else None
        return Votes.of(self.samples[:count], self.raters).soft_dice()

    def hm_iou(self) -> Matched:
        return _matched(matched_iou, self.overlap.iou(self.convention))

    def dice_max(self) -> Matched:
        return _matched(dice_max, self.overlap.dice())

    def dice_match(self) -> Matched:
        return _matched(dice_match, self.overlap.dice())

    def volume_crps(self) -> np.ndarray:
        return volume_crps(self.samples.volumes(), self.raters.volumes()) * self.pixel_volume


def _matched(match: Callable[[np.ndarray], float], scores: np.ndarray) -> Matched:
    by_class = np.array([match(one) for one in scores])
    return Matched(by_class, match(scores.mean(0)) if len(scores) > 1 else float(by_class[0]))
