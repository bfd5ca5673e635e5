"""Boxes of an array. This needs no PyTorch, so the readers can share it with the metrics."""

import numpy as np

Box = tuple[slice, ...]


def bounding_box(region: np.ndarray) -> Box:
    """One slice per axis. They are all empty if the region is."""
    box = []
    for axis in range(region.ndim):
        marked = np.flatnonzero(region.any(tuple(a for a in range(region.ndim) if a != axis)))
        box.append(slice(int(marked[0]), int(marked[-1]) + 1) if len(marked) else slice(0, 0))
    return tuple(box)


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
