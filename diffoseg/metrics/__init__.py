"""Scores of a set of sampled masks against a panel of raters. See docs/method.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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


def __getattr__(name: str) -> Any:
    """On first use, so that scoring saved masks does not wait for PyTorch and MONAI."""
    if name not in __all__:
        raise AttributeError(f"module 'diffoseg.metrics' has no attribute {name!r}")
    home = "cumulative" if name.endswith("Metric") else "functional"
    return getattr(import_module(f"diffoseg.metrics.{home}"), name)


def __dir__() -> list[str]:
    return __all__
