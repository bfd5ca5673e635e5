"""Distances between the surfaces of masks."""

from collections.abc import Collection, Sequence

import numpy as np
from monai.metrics.utils import get_mask_edges, get_surface_distance

from diffoseg.metrics.packing import PackedMasks
from diffoseg.utils.boxes import bounding_box


def surface_scores(
    masks: PackedMasks,
    pairs: Collection[tuple[int, int]],
    spacing: Sequence[float],
    tolerance: float,
) -> np.ndarray:
    """Surface Dice = share of both surfaces within `tolerance` of the other, and HD95.

    HD95 is the larger of the two directed 95th percentiles. Both come from one pass over MONAI's
    surface distances. One empty mask gives (0, NaN), and two give (NaN, NaN).

    Returns:
        (2, F, n, n), symmetric, and NaN for all but `pairs`.
    """
    scores = np.full((2, len(masks.bits), len(masks), len(masks)), np.nan)
    rows, *rest = masks.box()
    for foreground, volumes in enumerate(masks.volumes()):
        edges = {
            index: _edge(masks.region(foreground, index, rows)[:, *rest])
            for index in {index for pair in pairs for index in pair if volumes[index]}
        }
        for a, b in {(min(pair), max(pair)) for pair in pairs}:
            if a in edges and b in edges:
                directed = [
                    np.asarray(get_surface_distance(edges[i], edges[j], spacing=list(spacing)))
                    for i, j in ((a, b), (b, a))
                ]
                close = np.concatenate(directed) <= tolerance
                hausdorff = max(np.percentile(distances, 95) for distances in directed)
                scores[:, foreground, a, b] = scores[:, foreground, b, a] = close.mean(), hausdorff
            elif a in edges or b in edges:
                scores[0, foreground, a, b] = scores[0, foreground, b, a] = 0
    return scores


def _edge(region: np.ndarray) -> np.ndarray:
    box, edge = bounding_box(region), np.zeros(region.shape, bool)
    edge[box] = get_mask_edges(region[box], region[box], crop=False)[0]
    return edge
