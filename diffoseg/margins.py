"""ER2Score's loss (Liu et al., arXiv 2411.17301), for the scorers of outlines and of reports."""

import torch
from torch import Tensor

# Two sub-scores that should be equal may differ by this.
_SLACK = 0.01


def margin_loss(scores: Tensor, amounts: Tensor) -> Tensor:
    """Over all pairs of one original's copies, each sub-score and their sum should differ by at
    least the true difference. A sub-score should not differ where there is none.

    Args:
        scores, amounts: (originals, copies, criteria), the sub-scores and the true errors.
    """
    found, true = (each[:, :, None] - each[:, None] for each in (scores, amounts))
    each = torch.where(true == 0, found.abs() - _SLACK, true.abs() - true.sign() * found).relu()
    total = true.sum(3)
    return each.mean() + (total.abs() - total.sign() * found.sum(3)).relu().mean()
