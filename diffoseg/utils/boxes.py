"""Boxes of an array. This needs no PyTorch, so the readers can share it with the metrics."""

from collections.abc import Iterable, Sequence

import numpy as np

Box = tuple[slice, ...]


def bounding_box(region: np.ndarray) -> Box:
    """One slice per axis. They are all empty if the region is."""
    box = [slice(None)] * region.ndim
    # From the outermost axis in memory, so that only the first pass sees all of it.
    for axis in np.argsort(-np.abs(region.strides)).tolist():
        others = tuple(other for other in range(region.ndim) if other != axis)
        marked = np.flatnonzero(region[*box].any(others))
        if not len(marked):
            return (slice(0, 0),) * region.ndim
        box[axis] = slice(int(marked[0]), int(marked[-1]) + 1)
    return tuple(box)


def box_around(place: Iterable[int], reach: int) -> Box:
    """It may end beyond the array."""
    return tuple(slice(max(int(at) - reach, 0), int(at) + reach + 1) for at in place)


def ball_radius(size: float, dims: int) -> float:
    """Of the disc with this area, or of the ball with this volume."""
    return float((size / (np.pi * (4 / 3 if dims == 3 else 1))) ** (1 / dims))


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, side) for side in shape)


def relative(box: Box, origin: Box) -> Box:
    """The inverse of `shifted`."""
    return tuple(
        slice(side.start - base.start, side.stop - base.start)
        for side, base in zip(box, origin, strict=True)
    )


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def shifted(box: Box, origin: Box) -> Box:
    """A box within `origin`, in the coordinates that `origin` is in."""
    return tuple(
        slice(side.start + base.start, side.stop + base.start)
        for side, base in zip(box, origin, strict=True)
    )


def intersection(first: Box, second: Box) -> Box | None:
    box = tuple(
        slice(max(one.start, other.start), min(one.stop, other.stop))
        for one, other in zip(first, second, strict=True)
    )
    return box if all(side.start < side.stop for side in box) else None
