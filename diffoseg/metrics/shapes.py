"""Scores of shape, where Dice counts pixels: of surfaces, of objects and of centre lines.

Surface Dice is that of Nikolov et al. (2021), with the areas of their `surface-distance` package.
The distances are MONAI's. Both libraries take a distance transform of the whole
box for each pair, where a tree of each surface, built once, serves all its pairs.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import permutations, product

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from surface_distance import lookup_tables

from diffoseg.metrics.packing import PackedMasks
from diffoseg.utils.boxes import bounding_box

# So that five steps of 0.4 mm are within 2 mm.
_ROUNDING = 1e-6
_MANY_POINTS = 5000
# Thinning a solid volume takes seconds, and its centre line means little.
_THIN_FILL = 0.1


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

    def scores(self, other: "_Surface", tolerance: float) -> tuple[float, ...]:
        near = self.areas[self.corners.near(other.corners, tolerance)].sum()
        near += other.areas[other.corners.near(self.corners, tolerance)].sum()
        dice = near / (self.areas.sum() + other.areas.sum())
        directed = [self.edge.distances_to(other.edge), other.edge.distances_to(self.edge)]
        both = np.concatenate(directed)
        return dice, max(map(_percentile_95, directed)), both.max(), both.mean()


def surface_scores(
    masks: PackedMasks,
    pairs: Collection[tuple[int, int]],
    spacing: Sequence[float],
    tolerance: float,
) -> np.ndarray:
    """Surface Dice, HD95, the Hausdorff distance, and the mean distance in both directions.

    Surface Dice is the share of both surfaces' area that lies within `tolerance` of the other.
    HD95 is the larger of the two directed 95th percentiles, and the Hausdorff distance the largest
    distance of all. One empty mask gives 0 and no distances, and two give NaN for all four.

    Returns:
        (4, F, n, n), and NaN for all but `pairs`, either way round.
    """
    scores = np.full((4, len(masks.bits), len(masks), len(masks)), np.nan)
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


def local_spread(
    consensus: np.ndarray, masks: Sequence[np.ndarray], spacing: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """The (n, dims) edge pixels of `consensus`, and at each the standard deviation of the signed
    distances to the edges of two or more `masks`, of which none is empty."""
    own, *edges = (_Points(_edge(each, range(each.ndim)), spacing) for each in (consensus, *masks))
    distances = [
        own.distances_to(edge) * np.where(mask.take(own.places), -1, 1)
        for edge, mask in zip(edges, masks, strict=True)
    ]
    places = np.column_stack(np.unravel_index(own.places, consensus.shape))
    return places, np.std(distances, axis=0, ddof=1)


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


def count_pieces(masks: PackedMasks) -> np.ndarray:
    """(F, n) connected components, with diagonal neighbours joined. An empty mask has 0."""
    rows, *rest = masks.box()
    neighbours = np.ones((3,) * len(masks.shape), bool)
    counts = np.zeros(masks.bits.shape[:2], np.int64)
    for foreground_class, index in np.argwhere(masks.volumes()):
        region = masks.region(foreground_class, index, rows)[:, *rest]
        counts[foreground_class, index] = ndimage.label(region, neighbours)[1]
    return counts


@dataclass
class _Mask:
    """One class of one mask, in a box that all masks of the case share."""

    region: np.ndarray

    @cached_property
    def objects(self) -> tuple[np.ndarray, np.ndarray]:
        """Each pixel's object, counted from 1, and each object's size."""
        labels, count = ndimage.label(self.region, np.ones((3,) * self.region.ndim, bool))
        sizes = np.bincount(labels[self.region], minlength=count + 1)[1:]
        return labels.astype(np.min_scalar_type(count)), sizes

    @cached_property
    def centre_line(self) -> np.ndarray:
        """Flat indices."""
        from skimage.morphology import skeletonize

        line, box = np.zeros_like(self.region), bounding_box(self.region)
        line[box] = skeletonize(self.region[box])
        # Thinning in 3-D erases some small solids, which then stand for themselves.
        return np.flatnonzero(line if line.any() else self.region)


def _object_f1(one: _Mask, other: _Mask) -> float:
    """Objects match if their IoU is above a half, which none can have with two."""
    (labels, sizes), (other_labels, other_sizes) = one.objects, other.objects
    both = one.region & other.region
    codes = (labels[both].astype(np.int64) - 1) * len(other_sizes) + other_labels[both] - 1
    codes, shared = np.unique(codes, return_counts=True)
    total = sizes[codes // len(other_sizes)] + other_sizes[codes % len(other_sizes)]
    return 2 * np.count_nonzero(3 * shared > total) / (len(sizes) + len(other_sizes))


def _cl_dice(one: _Mask, other: _Mask) -> float:
    """clDice (Shit et al., 2021): how much of each centre line lies in the other mask."""
    precision, recall = (
        b.region.ravel()[a.centre_line].mean() for a, b in ((one, other), (other, one))
    )
    return 2 * precision * recall / (precision + recall) if precision and recall else 0


def object_scores(masks: PackedMasks, references: int) -> np.ndarray:
    """Object F1, the count error and clDice of every mask against the first few, (3, F, n, few).

    Two empty masks score 1, and one empty mask 0. Solid volumes get no clDice.
    """
    rows, *rest = masks.box()
    f1, count_error, cl_dice = scores = np.zeros((3, len(masks.bits), len(masks), references))
    for index, volumes in enumerate(masks.volumes()):
        f1[index] = cl_dice[index] = (volumes[:, None] + volumes[:references]) == 0
        each = {
            number: _Mask(np.ascontiguousarray(masks.region(index, number, rows)[:, *rest]))
            for number in np.flatnonzero(volumes).tolist()
        }
        counts = np.array([len(each[n].objects[1]) if n in each else 0 for n in range(len(masks))])
        count_error[index] = np.abs(counts[:, None] - counts[:references])
        panel = [number for number in each if number < references]
        regions = (each[number].region for number in panel)
        solid = len(masks.shape) == 3 and any(
            r[bounding_box(r)].mean() > _THIN_FILL for r in regions
        )
        for one, other in product(each, panel):
            f1[index, one, other] = _object_f1(each[one], each[other])
            if not solid:
                cl_dice[index, one, other] = _cl_dice(each[one], each[other])
        if solid:
            cl_dice[index] = np.nan
    return scores
