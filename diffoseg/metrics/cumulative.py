"""The measures as MONAI metric classes: call one on each batch, then `aggregate()`."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from monai.metrics import CumulativeIterationMetric
from monai.metrics.utils import do_metric_reduction

from diffoseg.metrics import functional
from diffoseg.metrics.mask_sets import PAPER_THRESHOLDS
from diffoseg.metrics.packing import check_convention
from diffoseg.utils.errors import DiffosegError


@dataclass(eq=False)
class _PanelMetric(CumulativeIterationMetric):
    """Takes `(samples, raters)` as batches or as decollated lists, and buffers (B, columns)."""

    num_classes: int = 2
    convention: str = "standard"
    reduction: str = field(default="mean", kw_only=True)

    def __post_init__(self) -> None:
        super().__init__()
        check_convention(self.convention)

    @abstractmethod
    def _score(self, samples: torch.Tensor, raters: torch.Tensor) -> torch.Tensor: ...

    def __call__(self, y_pred: Any, y: Any = None, **kwargs: Any) -> Any:
        if y is None:
            raise DiffosegError("the raters' masks are missing.", "Call metric(samples, raters).")
        if len(y_pred) != len(y):
            raise DiffosegError(
                f"samples has {len(y_pred)} cases and raters has {len(y)}.",
                "Check for swapped axes: the batch comes first.",
            )
        return super().__call__(_tensors(y_pred), _tensors(y), **kwargs)

    def _compute_tensor(self, y_pred: torch.Tensor, y: Any = None, **kwargs: Any) -> torch.Tensor:
        scores = self._score(y_pred, y)
        return scores if scores.ndim == 2 else scores[:, None]

    def aggregate(self, reduction: str | None = None) -> torch.Tensor:
        """Reduce the scores seen since `reset()`, as MONAI's metrics do, skipping NaN."""
        scores = self.get_buffer()
        if not isinstance(scores, torch.Tensor):
            raise DiffosegError("nothing has been scored yet.", "Call the metric on a batch first.")
        reduction = reduction or self.reduction
        reduced, counted = do_metric_reduction(scores, reduction)
        # MONAI answers 0 for a rater who read no case, which would pass for a score.
        return reduced if reduction == "none" else reduced.masked_fill(counted == 0, torch.nan)


def _tensors(masks: Any) -> Any:
    if isinstance(masks, list | tuple):
        return [_tensors(item) for item in masks]
    return torch.as_tensor(np.ascontiguousarray(masks)) if isinstance(masks, np.ndarray) else masks


@dataclass(eq=False)
class GEDMetric(_PanelMetric):
    """`diffoseg.metrics.ged`, accumulated. Lower is better.

    Example:
        >>> import torch
        >>> metric = diffoseg.metrics.GEDMetric()
        >>> _ = metric(torch.ones(3, 8, 4, 4), torch.ones(3, 2, 4, 4))
        >>> metric.aggregate()
        tensor([0.])
    """

    unbiased: bool = field(default=False, kw_only=True)

    def _score(self, samples: torch.Tensor, raters: torch.Tensor) -> torch.Tensor:
        return functional.ged(
            samples, raters, self.num_classes, self.convention, unbiased=self.unbiased
        )


@dataclass(eq=False)
class SoftDiceMetric(_PanelMetric):
    """`diffoseg.metrics.soft_dice`, accumulated.

    Example:
        >>> import torch
        >>> diffoseg.metrics.SoftDiceMetric()(torch.ones(1, 8, 4, 4), torch.ones(1, 2, 4, 4))
        tensor([[1.]])
    """

    thresholds: Sequence[float] = field(default=PAPER_THRESHOLDS, kw_only=True)

    def _score(self, samples: torch.Tensor, raters: torch.Tensor) -> torch.Tensor:
        return functional.soft_dice(samples, raters, self.num_classes, thresholds=self.thresholds)


class HMIoUMetric(_PanelMetric):
    """`diffoseg.metrics.hm_iou`, accumulated.

    Example:
        >>> import torch
        >>> diffoseg.metrics.HMIoUMetric()(torch.zeros(1, 8, 4, 4), torch.ones(1, 2, 4, 4))
        tensor([[0.]])
    """

    def _score(self, samples: torch.Tensor, raters: torch.Tensor) -> torch.Tensor:
        return functional.hm_iou(samples, raters, self.num_classes, self.convention)


class RaterDiceMetric(_PanelMetric):
    """`diffoseg.metrics.rater_dice`, accumulated. `reduction="mean_batch"` keeps raters apart.

    Example:
        >>> import torch
        >>> diffoseg.metrics.RaterDiceMetric()(torch.ones(1, 2, 4, 4), torch.ones(1, 2, 4, 4))
        tensor([[1., 1.]])
    """

    def _score(self, samples: torch.Tensor, raters: torch.Tensor) -> torch.Tensor:
        return functional.rater_dice(samples, raters, self.num_classes)
