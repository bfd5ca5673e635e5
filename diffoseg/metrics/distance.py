"""Distances between the surfaces of masks.

Surfaces and distances are those of MONAI's metrics. MONAI takes a distance transform of the whole
box for each pair, where a tree of each surface, built once, serves all its pairs.
"""

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from diffoseg.metrics.packing import PackedMasks

# So that five steps of 0.4 mm are within 2 mm.
_ROUNDING = 1e-6
_MANY_POINTS = 5000


class Surface:
    """The pixels of a mask that have a face on the background or on the array's edge."""

    def __init__(self, mask: np.ndarray, spacing: Sequence[float]) -> None:
        self._shape, self._spacing = mask.shape, np.asarray(spacing, float)
        in_plane = _interior(mask, (-2, -1))
        self.contours = np.flatnonzero(mask ^ in_plane)
        self.pixels = self.contours
        if mask.ndim == 3:
            self.pixels = np.flatnonzero(mask ^ (in_plane & _interior(mask, (0,))))

    @cached_property
    def _tree(self) -> KDTree:
        points = np.column_stack(np.unravel_index(self.pixels, self._shape)) * self._spacing
        return KDTree(points, leafsize=16, balanced_tree=False)

    def distances_to(self, other: "Surface") -> np.ndarray:
        distances, apart = np.zeros(len(self.pixels)), ~_among(self.pixels, other.pixels)
        workers = -1 if len(distances) > _MANY_POINTS else 1
        distances[apart] = other._tree.query(self._tree.data[apart], workers=workers)[0]
        return distances

    def path_to_add(self, wanted: "Surface") -> float:
        """The length of the contours of `wanted`, slice by slice, that these do not have."""
        missing = np.count_nonzero(~_among(wanted.contours, self.contours))
        return missing * float(self._spacing[-2:].mean())


def surface_scores(
    masks: PackedMasks,
    pairs: Collection[tuple[int, int]],
    spacing: Sequence[float],
    tolerance: float,
) -> np.ndarray:
    """Surface Dice, HD95, and the added path length from the first mask to the second.

    Surface Dice is the share of both surfaces within `tolerance` of the other, and HD95 the larger
    of the two directed 95th percentiles. One empty mask gives 0 and NaN, and two give NaN for both.

    Returns:
        (3, F, n, n), and NaN for all but `pairs`, either way round.
    """
    scores = np.full((3, len(masks.bits), len(masks), len(masks)), np.nan)
    rows, *rest = masks.box()
    for foreground, volumes in enumerate(masks.volumes()):
        surfaces = {
            index: Surface(masks.region(foreground, index, rows)[:, *rest], spacing)
            for index in {index for pair in pairs for index in pair}
        }
        own = scores[:, foreground]
        for a, b in {(min(pair), max(pair)) for pair in pairs}:
            first, second = surfaces[a], surfaces[b]
            own[2, a, b], own[2, b, a] = first.path_to_add(second), second.path_to_add(first)
            if volumes[a] and volumes[b]:
                directed = [first.distances_to(second), second.distances_to(first)]
                close = np.concatenate(directed) <= tolerance + _ROUNDING
                hausdorff = max(map(_percentile_95, directed))
                own[:2, a, b] = own[:2, b, a] = close.mean(), hausdorff
            elif volumes[a] or volumes[b]:
                own[0, a, b] = own[0, b, a] = 0
    return scores


def _percentile_95(values: np.ndarray) -> float:
    """As NumPy's, which takes longer to start than a small lesion takes to sort."""
    return float(np.interp(0.95 * (len(values) - 1), np.arange(len(values)), np.sort(values)))


def _interior(mask: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    interior = mask.copy()
    for axis in axes:
        own, original = np.moveaxis(interior, axis, 0), np.moveaxis(mask, axis, 0)
        own[1:] &= original[:-1]
        own[:-1] &= original[1:]
        own[:1] = own[-1:] = False
    return interior


def _among(values: np.ndarray, rising: np.ndarray) -> np.ndarray:
    if not len(rising):
        return np.zeros(len(values), bool)
    return rising.take(np.searchsorted(rising, values), mode="clip") == values
