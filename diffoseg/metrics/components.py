"""A mask's connected pieces."""

import numpy as np
from scipy import ndimage

from diffoseg.metrics.packing import PackedMasks


def count_pieces(masks: PackedMasks) -> np.ndarray:
    """(F, n) connected components, with diagonal neighbours joined. An empty mask has 0."""
    rows, *rest = masks.box()
    neighbours = np.ones((3,) * len(masks.shape), bool)
    counts = np.zeros(masks.bits.shape[:2], np.int64)
    for foreground_class, index in np.argwhere(masks.volumes()):
        region = masks.region(foreground_class, index, rows)[:, *rest]
        counts[foreground_class, index] = ndimage.label(region, neighbours)[1]
    return counts
