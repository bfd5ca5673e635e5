"""The box around a region. It needs no PyTorch, so the readers can share it with the metrics."""

import numpy as np


def bounding_box(region: np.ndarray) -> tuple[slice, ...]:
    """One slice per axis. They are all empty if the region is."""
    box = []
    for axis in range(region.ndim):
        marked = np.flatnonzero(region.any(tuple(a for a in range(region.ndim) if a != axis)))
        box.append(slice(int(marked[0]), int(marked[-1]) + 1) if len(marked) else slice(0, 0))
    return tuple(box)
