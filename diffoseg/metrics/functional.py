"""The measures as functions of batches.

`samples` is (B, N, *S) and `raters` is (B, M, *S): tensors or arrays of class indices. A rater
whose mask is -1 everywhere did not read that case, and is left out. Results are float32 tensors,
averaged over foreground classes.
"""

from collections.abc import Iterator, Sequence
from numbers import Integral

import numpy as np
import torch

from diffoseg.metrics.mask_sets import PAPER_THRESHOLDS, MaskSets
from diffoseg.metrics.packing import BLOCK, PackedMasks, align, check_convention, pack, ratio
from diffoseg.metrics.shapes import count_pieces
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.labels import MISSING

Masks = torch.Tensor | np.ndarray

_LAYOUT = "Pass (batch, masks, *spatial) with two or three spatial axes."
# No real panel is this large, but an image's side is.
_IMAGE_SIDE = 32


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

    Example:
        >>> import torch
        >>> raters = torch.tensor([[[[1, 1, 0]], [[1, 0, 0]]]])
        >>> diffoseg.metrics.ged(raters[:, :1], raters)
        tensor([0.2500])
    """
    scores = []
    for sets, _ in _cases(samples, raters, num_classes, convention):
        if unbiased and len(sets.samples) < 2:
            raise DiffosegError("the unbiased GED needs two or more samples.", "Draw more.")
        scores.append((sets.ged_unbiased() if unbiased else sets.ged()).mean())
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

    Example:
        >>> import torch
        >>> raters = torch.tensor([[[[1, 1, 0]], [[1, 0, 0]]]])
        >>> diffoseg.metrics.soft_dice(raters[:, :1], raters)
        tensor([0.8000])
    """
    if len(thresholds) == 0 or not all(0 <= threshold < 1 for threshold in thresholds):
        raise DiffosegError(
            f"the thresholds are {list(thresholds)}.", "Pass one or more, from 0 to below 1."
        )
    cases = _cases(samples, raters, num_classes, convention)
    return _result([sets.soft_dice(thresholds=thresholds).mean() for sets, _ in cases], samples)


def hm_iou(
    samples: Masks, raters: Masks, num_classes: int = 2, convention: str = "standard"
) -> torch.Tensor:
    """HM-IoU = mean IoU of the best one-to-one matching, both sets repeated to lcm(N, M), (B,).

    Example:
        >>> import torch
        >>> raters = torch.tensor([[[[1, 1, 0]], [[1, 0, 0]]]])
        >>> diffoseg.metrics.hm_iou(raters[:, :1], raters)
        tensor([0.7500])
    """
    cases = _cases(samples, raters, num_classes, convention)
    return _result([sets.hm_iou().overall for sets, _ in cases], samples)


def dice_matrix(masks: Masks, raters: Masks, num_classes: int = 2) -> torch.Tensor:
    """Dice(mask_n, y_m) for every mask and rater, (B, N, M). NaN for a missing rater.

    Example:
        >>> import torch
        >>> raters = torch.tensor([[[[1, 1, 0]], [[1, 0, 0]]]])
        >>> diffoseg.metrics.dice_matrix(raters[:, :1], raters)
        tensor([[[1.0000, 0.6667]]])
    """
    matrices = []
    for sets, present in _cases(masks, raters, num_classes, "standard", "masks"):
        matrix = np.full((len(sets.samples), len(present)), np.nan)
        matrix[:, present] = sets.overlap.dice().mean(0)
        matrices.append(matrix)
    return _result(matrices, masks).reshape(len(matrices), masks.shape[1], raters.shape[1])


def rater_dice(masks: Masks, raters: Masks, num_classes: int = 2) -> torch.Tensor:
    """Dice(mask_m, y_m) by identity, (B, M), from one mask per rater. NaN for a missing rater.

    Example:
        >>> import torch
        >>> raters = torch.tensor([[[[1, 0]], [[-1, -1]]]])
        >>> diffoseg.metrics.rater_dice(torch.ones(1, 2, 1, 2), raters)
        tensor([[0.6667,    nan]])
    """
    matrix = dice_matrix(masks, raters, num_classes)
    if matrix.shape[1] != matrix.shape[2]:
        raise DiffosegError(
            f"there are {matrix.shape[1]} masks for {matrix.shape[2]} raters.",
            "Pass one mask per rater, in the raters' order, or use dice_matrix.",
        )
    return matrix.diagonal(dim1=1, dim2=2).contiguous()


def pieces(samples: Masks, num_classes: int = 2) -> torch.Tensor:
    """Connected components per non-empty mask and class, (B,). NaN if all are empty.

    Example:
        >>> import torch
        >>> diffoseg.metrics.pieces(torch.tensor([[[[1, 0, 1]], [[0, 0, 0]]]]))
        tensor([2.])
    """
    cases = _as_batch(samples, "samples")
    counts = (count_pieces(pack_checked(masks, "samples", num_classes)) for masks in cases)
    return _result([ratio(c.sum(), (c > 0).sum(), empty=np.nan) for c in counts], samples)


def _result(scores: list, like: Masks) -> torch.Tensor:
    device = like.device if isinstance(like, torch.Tensor) else None
    return torch.as_tensor(np.array(scores, dtype=np.float32), device=device)


def _as_batch(masks: Masks, name: str) -> np.ndarray:
    """(B, n, *S) as an array, without a copy where that is possible."""
    if isinstance(masks, torch.Tensor):
        masks = masks.detach().cpu()
        masks = (masks.float() if masks.dtype == torch.bfloat16 else masks).numpy()
    if not isinstance(masks, np.ndarray) or masks.dtype.kind not in "biuf":
        found = getattr(masks, "dtype", type(masks).__name__)
        raise DiffosegError(f"{name} must be a tensor or an array of labels, not {found}.", _LAYOUT)
    if masks.ndim not in (4, 5):
        raise DiffosegError(f"{name} has the shape {masks.shape}.", _LAYOUT)
    if masks.shape[1] == 0:
        raise DiffosegError(f"there are zero {name}: the shape is {masks.shape}.", _LAYOUT)
    if 0 in masks.shape[2:]:
        raise DiffosegError(f"{name} has no pixels: its shape is {masks.shape}.", _LAYOUT)
    return masks


def pack_checked(masks: np.ndarray, name: str, num_classes: int) -> PackedMasks:
    """Pack one case's (n, *S) masks, after checking that they hold class indices."""
    if not isinstance(num_classes, Integral) or num_classes < 2:
        raise DiffosegError(
            f"num_classes is {num_classes!r}.", "Pass 2 or more: the background counts."
        )
    if masks.dtype.kind == "f":
        step = max(1, BLOCK // masks[0].size)
        for start in range(0, len(masks), step):
            block = masks[start : start + step]
            broken = (block != np.rint(block)) | np.isinf(block)
            if broken.any():
                raise DiffosegError(
                    f"{name} holds {block[broken][0]:.4g}, which is not a label.",
                    "Pass integer masks. Threshold probabilities, or draw from them, first.",
                )
    if masks.dtype.kind != "b":
        for label in (int(masks.max()), 0 if masks.dtype.kind == "u" else int(masks.min())):
            if not 0 <= label < num_classes:
                raise DiffosegError(
                    f"{name} holds the label {label}, outside 0 to {num_classes - 1}.",
                    f"Only a rater's mask that is {MISSING} everywhere marks a missing rater."
                    if label < 0
                    else "Pass num_classes, or number the labels 0, 1, 2 and so on.",
                )
    return pack(masks, num_classes)


def _cases(
    samples: Masks, raters: Masks, num_classes: int, convention: str, name: str = "samples"
) -> Iterator[tuple[MaskSets, np.ndarray]]:
    """For each case: its samples beside the raters who read it, and (M,) booleans for who did."""
    check_convention(convention)
    drawn, panels = _as_batch(samples, name), _as_batch(raters, "raters")
    _check_axes(drawn.shape, panels.shape, name)
    for index, (masks, panel) in enumerate(zip(drawn, panels, strict=True)):
        present = np.array([m.flat[0] != MISSING or (m != MISSING).any() for m in panel])
        if not present.any():
            raise DiffosegError(
                f"every rater is missing from item {index} of the batch.", "Leave that item out."
            )
        own = pack_checked(masks, name, num_classes)
        read = pack_checked(panel if present.all() else panel[present], "raters", num_classes)
        own, read = align([own, read])
        yield MaskSets(own, read, convention), present


def _check_axes(samples: tuple[int, ...], raters: tuple[int, ...], name: str) -> None:
    if samples[0] != raters[0] or samples[2:] != raters[2:]:
        raise DiffosegError(
            f"{name} has the shape {samples} and raters has {raters}, "
            "but only their second axes may differ.",
            f"Check for swapped axes. {_LAYOUT}",
        )
    if samples == raters and raters[1] >= _IMAGE_SIDE and 4 * raters[-1] <= min(raters[1:3]):
        raise DiffosegError(
            f"the shape {raters} means {raters[1]} raters, so the axes look swapped.",
            f"Move the masks' axis from last to second. {_LAYOUT}",
        )
