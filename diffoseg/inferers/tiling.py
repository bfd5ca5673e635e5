"""The boxes that an image is cut into: tiles that fit in memory, and regions that may be marked."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from diffoseg.utils.boxes import Box, bounding_box, box_shape, round_up
from diffoseg.utils.resampling import pixel_centres, resample_axis

# By number of spatial axes: a tile's longest side, and the context added around it.
TILE_SIDE = {2: 768, 3: 128}
_CONTEXT = {2: 48, 3: 16}
# How much wider than a training patch the views of the middle are.
AROUND_PATCH = (16, 48)
_STANDARD_SIDES = (24, 32, 48, 64)
_SIDE_STEP = 16
# In pixels: the least background around a region.
_MARGIN = 4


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


class Region(NamedTuple):
    """A box. Where it may overlap another region's, `own` tells which of its pixels it draws."""

    box: Box
    own: np.ndarray | None = None


def window_around(candidates: np.ndarray, grid: int = 2, cells: int = 2) -> Box | None:
    """A box around the true pixels, if any, on the `grid` and with a margin of its `cells`."""
    box = bounding_box(candidates)
    if not box[0].stop:
        return None
    return tuple(
        slice(
            max(side.start - cells * grid, 0) // grid * grid,
            min(round_up(side.stop + cells * grid, grid), length),
        )
        for side, length in zip(box, candidates.shape, strict=True)
    )


def standard_size(box: Box, shape: Sequence[int], grid: int = 2) -> Box:
    """A box on the `grid`, grown in 2-D to one of a few sizes, so that many share a batch."""
    if len(box) != 2:
        return box
    sides = box_shape(box)
    square = next((side for side in _STANDARD_SIDES if side >= max(sides)), None)
    grown = []
    for side, own, length in zip(box, sides, shape, strict=True):
        size = min(square or round_up(own, _SIDE_STEP), length)
        start = min(max(side.start - (size - own) // (2 * grid) * grid, 0), length - size)
        grown.append(slice(start, start + size))
    return tuple(grown)


def regions_around(candidates: np.ndarray, grid: int) -> list[Region]:
    """A region for each cluster of true pixels, or one for all if that holds fewer pixels."""
    if (whole := window_around(candidates, grid)) is None:
        return []
    near = ndimage.binary_dilation(
        _any_in_blocks(candidates, _MARGIN), np.ones((3,) * candidates.ndim)
    )
    clusters, _ = ndimage.label(_any_in_blocks(near, grid // _MARGIN))
    regions = []
    for number, cells in enumerate(ndimage.find_objects(clusters), start=1):
        own = clusters[cells] == number
        box = tuple(slice(side.start * grid, side.stop * grid) for side in cells)
        for axis in range(own.ndim):
            own = own.repeat(grid, axis)
        regions.append(Region(box, own))
    apart = sum(math.prod(box_shape(region.box)) for region in regions)
    return regions if apart < math.prod(box_shape(whole)) else [Region(whole)]


def _any_in_blocks(marked: np.ndarray, side: int) -> np.ndarray:
    for axis in range(marked.ndim):
        before = (slice(None),) * axis
        marked = np.logical_or.reduce([marked[*before, first::side] for first in range(side)])
    return marked
