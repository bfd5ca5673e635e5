"""Measures of a mask's shape: its connected pieces and its surface."""

import math
from collections.abc import Sequence

import numpy as np
from monai.metrics.utils import get_mask_edges, get_surface_distance
from scipy import ndimage

from diffoseg.metrics.packing import PackedMasks, bounding_box


def count_pieces(masks: PackedMasks) -> np.ndarray:
    """(F, n) connected components, with diagonal neighbours joined. An empty mask has 0."""
    rows, *rest = masks.box()
    neighbours = np.ones((3,) * len(masks.shape), bool)
    counts = np.zeros(masks.bits.shape[:2], np.int64)
    for foreground_class, index in np.argwhere(masks.volumes()):
        region = masks.region(foreground_class, index, rows)[:, *rest]
        counts[foreground_class, index] = ndimage.label(region, neighbours)[1]
    return counts


def surface_scores(
    a: np.ndarray, b: np.ndarray, spacing: Sequence[float], tolerance: float
) -> tuple[float, float]:
    """Surface Dice = share of both surfaces within `tolerance` of the other, and HD95.

    HD95 is the larger of the two directed 95th percentiles. Both come from one pass over MONAI's
    surface distances. One empty region gives (0, NaN), and two give (NaN, NaN).
    """
    if not (a.any() and b.any()):
        return (0.0 if a.any() or b.any() else math.nan), math.nan
    box = bounding_box(a | b)
    edges = get_mask_edges(np.pad(a[box], 1), np.pad(b[box], 1), crop=False)
    edge_a, edge_b = (np.asarray(edge) for edge in edges)
    directed = [
        np.asarray(get_surface_distance(source, target, spacing=list(spacing)))
        for source, target in ((edge_a, edge_b), (edge_b, edge_a))
    ]
    close = np.concatenate(directed) <= tolerance
    return float(close.mean()), float(max(np.percentile(d, 95) for d in directed))
