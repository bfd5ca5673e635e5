"""Scores of a set of sampled masks against a panel of raters. See docs/metrics.md."""

from diffoseg.metrics.cumulative import GEDMetric, HMIoUMetric, RaterDiceMetric, SoftDiceMetric
from diffoseg.metrics.functional import dice_matrix, ged, hm_iou, pieces, rater_dice, soft_dice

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
