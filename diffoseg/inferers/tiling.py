"""Cutting an image into parts that fit in memory, and putting their labels back."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, product

import torch
from torch import Tensor
from torch.nn import functional

from diffoseg.utils.boxes import Box, round_up
from diffoseg.utils.resampling import pixel_centres, resample_axis

# By number of spatial axes: a tile's longest side, and the context added around it.
TILE_SIDE = {2: 768, 3: 128}
_CONTEXT = {2: 48, 3: 16}
# How much wider than a training patch the views of the middle are.
AROUND_PATCH = (16, 48)


def tiles(shape: Sequence[int]) -> Iterator[tuple[Box, Box]]:
    """Boxes that cover `shape` once, each with the larger box that the network sees."""
    side, context = TILE_SIDE[len(shape)], _CONTEXT[len(shape)]
    per_axis = []
    for length in shape:
        # Tiles start at multiples of 16, so that all share the network's pooling grid.
        step = round_up(math.ceil(length / math.ceil(length / side)), 16)
        per_axis.append(
            [
                (slice(start, stop), slice(max(start - context, 0), min(stop + context, length)))
                for start, stop in pairwise([*range(0, length, step), length])
            ]
        )
    for sides in product(*per_axis):
        yield tuple(own for own, _ in sides), tuple(seen for _, seen in sides)


def centre_view(shape: Sequence[int], patch: Sequence[int], margin: int = AROUND_PATCH[0]) -> Box:
    """The middle of the plane, `margin` wider than a training patch, on the pooling grid."""
    box = [slice(0, length) for length in shape]
    for axis in (-2, -1):
        start = max(shape[axis] - patch[axis] - margin, 0) // 16 * 8
        box[axis] = slice(start, shape[axis] - start)
    return tuple(box)


def pad_to(maps: Tensor, size: Sequence[int], mode: str = "constant") -> Tensor:
    """Add zeros, or as `mode` says, after the end of the last axes."""
    missing = [want - have for want, have in zip(size[::-1], maps.shape[::-1], strict=False)]
    ends = [n for m in missing for n in (0, m)]
    return functional.pad(maps, ends, mode) if any(missing) else maps


def labels_on_own_grid(
    probabilities: Tensor, covered: Box, kept: Box, working: Sequence[int], own: Sequence[int]
) -> tuple[Box, Tensor]:
    """The most likely labels for the pixels of the own grid whose centres lie in `kept`.

    Args:
        probabilities: (N, K, *S), on the box `covered` of the working grid.
    """
    # Two classes need only their difference.
    if binary := probabilities.shape[1] == 2:
        probabilities = probabilities[:, 1:] - probabilities[:, :1]
    box = []
    for axis, (have, want, source, target) in enumerate(
        zip(covered, kept, working, own, strict=True), start=2
    ):
        # Integers, so that neighbouring tiles agree on which pixel is whose.
        first, stop = (
            -((source - 2 * edge * target) // (2 * source)) for edge in (want.start, want.stop)
        )
        box.append(slice(first, stop))
        if source == target:
            probabilities = probabilities.narrow(axis, first - have.start, stop - first)
        else:
            places = pixel_centres(first, stop, source / target) - have.start
            probabilities = resample_axis(probabilities, axis, places)
    labels = probabilities[:, 0] > 0 if binary else probabilities.max(1).indices
    return tuple(box), labels.to(torch.uint8)
