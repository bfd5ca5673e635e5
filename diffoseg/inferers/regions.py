"""Boxes around the pixels that a rater might mark. Only these are denoised."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from diffoseg.utils.boxes import Box, bounding_box, box_shape, round_up

_STANDARD_SIDES = (24, 32, 48, 64)
_SIDE_STEP = 16
# In pixels: the least background around a region.
_MARGIN = 4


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
