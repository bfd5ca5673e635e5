"""Scores of a set of sampled masks against a panel of raters. See docs/metrics.md."""

from diffoseg.metrics.batched import dice_matrix, ged, hm_iou, pieces, rater_dice, soft_dice
from diffoseg.metrics.cumulative import GEDMetric, HMIoUMetric, RaterDiceMetric, SoftDiceMetric

__all__ = [
    "GEDMetric",
    "HMIoUMetric",
    "RaterDiceMetric",
    "SoftDiceMetric",
    "dice_matrix",
    "ged",
    "hm_iou",
    "pieces",
    "rater_dice",
    "soft_dice",
]
