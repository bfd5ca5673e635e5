"""Linear resampling. Images, masks, probabilities and crops all go through `resample_axis`."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Output pixels per matrix product, so that the work grows with an axis and not with its square.
_BLOCK = 128


def pixel_centres(first: int, stop: int, step: float) -> Tensor:
    """Where pixels `first` to `stop` of a grid that is `step` times as coarse lie, in pixels."""
    return (torch.arange(first, stop, dtype=torch.float64) + 0.5) * step - 0.5


def support(places: Tensor, width: float, length: int) -> slice:
    """The part of an axis that `resample_axis` reads for these rising `places`."""
    low, high = (min(max(float(place), 0), length - 1) for place in places[[0, -1]])
    width = max(width, 1)
    return slice(max(int((low - width) // 1) + 1, 0), min(-int(-(high + width) // 1), length))


def resample_axis(values: Tensor, axis: int, places: Tensor, width: float = 1) -> Tensor:
    """`values` read at fractional, rising `places` along `axis`. The edge repeats.

    Each result is a mean under a triangle that reaches `width` pixels each way, and at least one.
    """
    length, parts = values.shape[axis], []
    for block in places.clamp(0, length - 1).split(_BLOCK) if len(places) else ():
        used = support(block, width, length)
        distances = block.unsqueeze(1) - torch.arange(used.start, used.stop)
        weights = (1 - distances.abs() / max(width, 1)).clamp_min(0)
        weights = (weights / weights.sum(1, keepdim=True)).float().to(values.device)
        parts.append(values.movedim(axis, -1)[..., used].float() @ weights.T)
    return torch.cat(parts, -1).movedim(-1, axis) if parts else values.narrow(axis, 0, 0).float()


def resample(values: Tensor, shape: Sequence[int]) -> Tensor:
    """The same field of view with `shape` as its last axes, averaging where it shrinks."""
    for axis in range(-1, -len(shape) - 1, -1):
        if values.shape[axis] != shape[axis]:
            step = values.shape[axis] / shape[axis]
            values = resample_axis(values, axis, pixel_centres(0, shape[axis], step), step)
    return values.contiguous()
