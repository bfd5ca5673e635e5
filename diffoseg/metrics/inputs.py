"""Checks that turn a caller's tensors into packed masks, or into an error."""

from collections.abc import Iterator
from numbers import Integral

import numpy as np
import torch

from diffoseg.metrics.packing import BLOCK, PackedMasks, align, pack
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.labels import MISSING

Masks = torch.Tensor | np.ndarray

_LAYOUT = "Pass (batch, masks, *spatial) with two or three spatial axes."
# No real panel is this large, but an image's side is.
_IMAGE_SIDE = 32


def as_batch(masks: Masks, name: str) -> np.ndarray:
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


def packed_cases(
    samples: Masks, raters: Masks, num_classes: int, name: str = "samples"
) -> Iterator[tuple[PackedMasks, PackedMasks, np.ndarray]]:
    """For each case: its samples, the raters who read it, and (M,) booleans saying who did."""
    drawn, panels = as_batch(samples, name), as_batch(raters, "raters")
    _check_axes(drawn.shape, panels.shape, name)
    for index, (masks, panel) in enumerate(zip(drawn, panels, strict=True)):
        present = np.array([m.flat[0] != MISSING or (m != MISSING).any() for m in panel])
        if not present.any():
            raise DiffosegError(
                f"every rater is missing from item {index} of the batch.", "Leave that item out."
            )
        packed_samples, packed_raters = align(
            [
                pack_checked(masks, name, num_classes),
                pack_checked(panel if present.all() else panel[present], "raters", num_classes),
            ]
        )
        yield packed_samples, packed_raters, present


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
