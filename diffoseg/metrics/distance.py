"""Distances between the surfaces of masks.

Surface Dice is that of Nikolov et al. (2021), with the areas of their `surface-distance` package.
HD95 and the Hausdorff distance are MONAI's. Both libraries take a distance transform of the whole
box for each pair, where a tree of each surface, built once, serves all its pairs.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import permutations

import numpy as np
from scipy.spatial import KDTree
from surface_distance import lookup_tables

from diffoseg.metrics.packing import PackedMasks

# So that five steps of 0.4 mm are within 2 mm.
_ROUNDING = 1e-6
_MANY_POINTS = 5000


class _Points:
    """The marked points of a grid. Those that are compared lie on the same grid."""

    def __init__(self, marked: np.ndarray, spacing: Sequence[float]) -> None:
        self._shape, self._spacing = marked.shape, np.asarray(spacing, float)
        self.places = np.flatnonzero(marked)

    @cached_property
    def _tree(self) -> KDTree:
        points = np.column_stack(np.unravel_index(self.places, self._shape)) * self._spacing
        return KDTree(points, leafsize=16, balanced_tree=False)

    def distances_to(self, other: "_Points", reach: float = math.inf) -> np.ndarray:
        """From each point to the nearest of `other`. Infinite where none is within `reach`."""
        if not (len(self.places) and len(other.places)):
            return np.full(len(self.places), math.inf)
        distances = np.zeros(len(self.places))
        after = np.searchsorted(other.places, self.places)
        apart = other.places.take(after, mode="clip") != self.places
        distances[apart] = other._tree.query(
            self._tree.data[apart],
            distance_upper_bound=reach,
            workers=-1 if len(distances) > _MANY_POINTS else 1,
        )[0]
        return distances

    def near(self, other: "_Points", tolerance: float) -> np.ndarray:
        return np.isfinite(self.distances_to(other, tolerance + _ROUNDING))


class _Surface:
    """Attributes:
    edge: The pixels that have a face on the background or on the array's edge.
    corners: The pixels' corners where the mask meets the background.
    areas: Of the piece of surface that marching cubes gives each corner. Lengths, in 2-D.
    """

    def __init__(self, mask: np.ndarray, spacing: Sequence[float]) -> None:
        self.edge = _Points(_edge(mask, range(mask.ndim)), spacing)
        codes, areas = _corner_codes(mask), _areas_by_code(tuple(spacing))
        self.corners = _Points((codes > 0) & (codes < len(areas) - 1), spacing)
        self.areas = areas[codes.take(self.corners.places)]

    def scores(self, other: "_Surface", tolerance: float) -> tuple[float, float, float]:
        near = self.areas[self.corners.near(other.corners, tolerance)].sum()
        near += other.areas[other.corners.near(self.corners, tolerance)].sum()
        dice = near / (self.areas.sum() + other.areas.sum())
        directed = [self.edge.distances_to(other.edge), other.edge.distances_to(self.edge)]
        return dice, max(map(_percentile_95, directed)), max(each.max() for each in directed)


def surface_scores(
    masks: PackedMasks,
    pairs: Collection[tuple[int, int]],
    spacing: Sequence[float],
    tolerance: float,
) -> np.ndarray:
    """Surface Dice, HD95 and the Hausdorff distance.

    Surface Dice is the share of both surfaces' area that lies within `tolerance` of the other.
    HD95 is the larger of the two directed 95th percentiles, and the Hausdorff distance the largest
    distance of all. One empty mask gives 0 and no distances, and two give NaN for all three.

    Returns:
        (3, F, n, n), and NaN for all but `pairs`, either way round.
    """
    scores = np.full((3, len(masks.bits), len(masks), len(masks)), np.nan)
    used = sorted({index for pair in pairs for index in pair})
    for foreground, volumes in enumerate(masks.volumes()):
        crops = zip(used, _crops(masks, foreground, used), strict=True)
        surfaces = {index: _Surface(crop, spacing) for index, crop in crops if volumes[index]}
        own = scores[:, foreground]
        for a, b in {(min(pair), max(pair)) for pair in pairs}:
            if volumes[a] and volumes[b]:
                own[:, a, b] = own[:, b, a] = surfaces[a].scores(surfaces[b], tolerance)
            elif volumes[a] or volumes[b]:
                own[0, a, b] = own[0, b, a] = 0
    return scores


def added_path_lengths(
    masks: PackedMasks, spacing: Sequence[float], tolerance: float
) -> np.ndarray:
    """(n, n) lengths of contour to draw, to turn a row's binary mask into a column's.

    That is the column's contour pixels with none of the row's within `tolerance` on their slice.
    """
    # With the slices this far apart, a contour on another slice is never near.
    apart = (2 * tolerance + 1, *spacing[-2:])[-len(spacing) :]
    crops = _crops(masks, 0, range(len(masks)))
    contours = [_Points(_edge(crop, (-2, -1)), apart) for crop in crops]
    pixels = np.zeros((len(masks), len(masks)))
    for given, wanted in permutations(range(len(masks)), 2):
        pixels[given, wanted] = np.count_nonzero(~contours[wanted].near(contours[given], tolerance))
    return pixels * np.mean(spacing[-2:])


def diagonal(shape: Sequence[int], spacing: Sequence[float]) -> float:
    """The image's, which no distance between two masks exceeds."""
    return float(np.linalg.norm(np.multiply(shape, spacing)))


def _crops(masks: PackedMasks, foreground: int, indices: Iterable[int]) -> Iterator[np.ndarray]:
    """Each mask's class, within the one box that holds that class in all masks."""
    own = replace(masks, bits=masks.bits[foreground : foreground + 1])
    rows, *rest = own.box()
    return (own.region(0, index, rows)[:, *rest] for index in indices)


def _edge(mask: np.ndarray, axes: Iterable[int]) -> np.ndarray:
    interior = mask.copy()
    for axis in axes:
        own, original = interior.swapaxes(axis, 0), mask.swapaxes(axis, 0)
        own[1:] &= original[:-1]
        own[:-1] &= original[1:]
        own[:1] = own[-1:] = False
    return mask ^ interior


def _corner_codes(mask: np.ndarray) -> np.ndarray:
    """For each corner, its 4 or 8 pixels as the bits of a number, with the first pixel highest."""
    codes = np.zeros([side + 2 for side in mask.shape], np.uint8)
    codes[(slice(1, -1),) * mask.ndim] = mask
    for done, axis in enumerate(reversed(range(mask.ndim))):
        along = codes.swapaxes(axis, 0)
        codes = (along[:-1] * np.uint8(2**2**done) + along[1:]).swapaxes(axis, 0)
    return codes


@lru_cache(maxsize=16)
def _areas_by_code(spacing: tuple[float, ...]) -> np.ndarray:
    if len(spacing) == 2:
        return lookup_tables.create_table_neighbour_code_to_contour_length(spacing)
    return lookup_tables.create_table_neighbour_code_to_surface_area(spacing)


def _percentile_95(values: np.ndarray) -> float:
    """As NumPy's, which takes longer to start than a small lesion takes to sort."""
    return float(np.interp(0.95 * (len(values) - 1), np.arange(len(values)), np.sort(values)))
