"""The measures as functions of batches.

`samples` is (B, N, *S) and `raters` is (B, M, *S): tensors or arrays of class indices. A rater
whose mask is -1 everywhere did not read that case, and is left out. Results are float32 tensors,
averaged over foreground classes.
"""

from collections.abc import Sequence

import numpy as np
import torch

from diffoseg.metrics.calibration import PAPER_THRESHOLDS
from diffoseg.metrics.components import count_pieces
from diffoseg.metrics.inputs import Masks, as_batch, pack_checked, packed_cases
from diffoseg.metrics.mask_sets import MaskSets
from diffoseg.metrics.overlap import check_convention, ratio
from diffoseg.utils.errors import DiffosegError


def ged(
    samples: Masks,
    raters: Masks,
    num_classes: int = 2,
    convention: str = "standard",
    *,
    unbiased: bool = False,
) -> torch.Tensor:
    """GED = 2 mean d(s, y) - mean d(s, s') - mean d(y, y') with d = 1 - IoU, (B,).

    Args:
        convention: Two empty masks have IoU 1 under "standard" and 0 under "diffoseg".
        unbiased: Leave self-pairs out of the samples' term. Needs two or more independent draws.
    """
    check_convention(convention)
    scores = []
    for drawn, panel, _ in packed_cases(samples, raters, num_classes):
        if unbiased and len(drawn) < 2:
            raise DiffosegError("the unbiased GED needs two or more samples.", "Draw more.")
        energy = MaskSets(drawn, panel, convention).energy
        scores.append((energy.unbiased_ged() if unbiased else energy.ged()).mean())
    return _result(scores, samples)


def soft_dice(
    samples: Masks,
    raters: Masks,
    num_classes: int = 2,
    convention: str = "standard",
    *,
    thresholds: Sequence[float] = PAPER_THRESHOLDS,
) -> torch.Tensor:
    """Soft Dice = mean over thresholds t of Dice(mean s > t, mean y > t), (B,).

    Two empty masks have Dice 1 under both conventions.
    """
    check_convention(convention)
    if len(thresholds) == 0 or not all(0 <= threshold < 1 for threshold in thresholds):
        raise DiffosegError(
            f"the thresholds are {list(thresholds)}.", "Pass one or more, from 0 to below 1."
        )
    cases = packed_cases(samples, raters, num_classes)
    return _result(
        [MaskSets(s, y).votes.soft_dice(thresholds).mean() for s, y, _ in cases], samples
    )


def hm_iou(
    samples: Masks, raters: Masks, num_classes: int = 2, convention: str = "standard"
) -> torch.Tensor:
    """HM-IoU = mean IoU of the best one-to-one matching, both sets repeated to lcm(N, M), (B,)."""
    check_convention(convention)
    cases = packed_cases(samples, raters, num_classes)
    scores = [MaskSets(s, y, convention).hm_iou().overall for s, y, _ in cases]
    return _result(scores, samples)


def dice_matrix(masks: Masks, raters: Masks, num_classes: int = 2) -> torch.Tensor:
    """Dice(mask_n, y_m) for every mask and rater, (B, N, M). NaN for a missing rater."""
    matrices = []
    for drawn, panel, present in packed_cases(masks, raters, num_classes, "masks"):
        matrix = np.full((len(drawn), len(present)), np.nan)
        matrix[:, present] = MaskSets(drawn, panel).overlap.dice().mean(0)
        matrices.append(matrix)
    return _result(matrices, masks).reshape(len(matrices), masks.shape[1], raters.shape[1])


def rater_dice(masks: Masks, raters: Masks, num_classes: int = 2) -> torch.Tensor:
    """Dice(mask_m, y_m) by identity, (B, M), from one mask per rater. NaN for a missing rater."""
    matrix = dice_matrix(masks, raters, num_classes)
    if matrix.shape[1] != matrix.shape[2]:
        raise DiffosegError(
            f"there are {matrix.shape[1]} masks for {matrix.shape[2]} raters.",
            "Pass one mask per rater, in the raters' order, or use dice_matrix.",
        )
    return matrix.diagonal(dim1=1, dim2=2).contiguous()


def pieces(samples: Masks, num_classes: int = 2) -> torch.Tensor:
    """Connected components per non-empty mask and class, (B,). NaN if all are empty."""
    cases = as_batch(samples, "samples")
    counts = (count_pieces(pack_checked(masks, "samples", num_classes)) for masks in cases)
    return _result([ratio(c.sum(), (c > 0).sum(), empty=np.nan) for c in counts], samples)


def _result(scores: list, like: Masks) -> torch.Tensor:
    device = like.device if isinstance(like, torch.Tensor) else None
    return torch.as_tensor(np.array(scores, dtype=np.float32), device=device)
