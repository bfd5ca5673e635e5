"""Cutting an image into parts that fit in memory, and finding where in them to sample."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, product

from torch import Tensor

from diffoseg.inference.grids import Box

# By number of spatial axes: a tile's longest side, and the context added around it.
TILE_SIDE = {2: 768, 3: 96}
_CONTEXT = {2: 48, 3: 16}
_WINDOW_MARGIN = 4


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
    box = []
    for axis, length in enumerate(candidates.shape):
        marked = candidates.movedim(axis, 0).flatten(1).any(1).nonzero().flatten().tolist()
        if not marked:
            return None
        start = max(marked[0] - _WINDOW_MARGIN, 0) // 2 * 2
        box.append(slice(start, min(round_up(marked[-1] + 1 + _WINDOW_MARGIN, 2), length)))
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
