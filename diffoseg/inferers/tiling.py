"""Cutting an image into parts that fit in memory, and finding where in them to sample."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, product

from torch import Tensor

from diffoseg.transforms.resampling import Box
from diffoseg.utils.boxes import bounding_box

# By number of spatial axes: a tile's longest side, and the context added around it.
TILE_SIDE = {2: 768, 3: 96}
_CONTEXT = {2: 48, 3: 16}
_WINDOW_MARGIN = 4
_AROUND_PATCH = 16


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


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def window_around(candidates: Tensor) -> Box | None:
    """A box with even edges and a margin around the true pixels, or None if there are none."""
    box = bounding_box(candidates.cpu().numpy())
    if not box[0].stop:
        return None
    return tuple(
        slice(
            max(side.start - _WINDOW_MARGIN, 0) // 2 * 2,
            min(round_up(side.stop + _WINDOW_MARGIN, 2), length),
        )
        for side, length in zip(box, candidates.shape, strict=True)
    )


def centre_view(shape: Sequence[int], patch: Sequence[int]) -> Box:
    """The middle of the plane, a little larger than a training patch, on the pooling grid."""
    box = [slice(0, length) for length in shape]
    for axis in (-2, -1):
        start = max(shape[axis] - patch[axis] - _AROUND_PATCH, 0) // 16 * 8
        box[axis] = slice(start, shape[axis] - start)
    return tuple(box)


def shifted(box: Box, origin: Box) -> Box:
    """A box within `origin`, in the coordinates that `origin` is in."""
    return tuple(
        slice(side.start + base.start, side.stop + base.start)
        for side, base in zip(box, origin, strict=True)
    )


def overlap(first: Box, second: Box) -> Box | None:
    box = tuple(
        slice(max(one.start, other.start), min(one.stop, other.stop))
        for one, other in zip(first, second, strict=True)
    )
    return box if all(side.start < side.stop for side in box) else None
