"""A slice's contours as pixels, and its pixels as contours. Polygons are (n, 2), in pixels."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from scipy.spatial import KDTree
from skimage import measure

# How far from a pixel's centre rounding may have put a point that was on it.
_ON_CENTRE = 0.06
# Copies of a contour have bounds within so many pixels, and differ in this share of their pixels.
_SAME_BOUNDS, _SAME_PIXELS = 0.1, 0.02
# Points are kept as whole quarters of a pixel.
_QUARTERS = 4


def on_centres(polygon: np.ndarray) -> bool:
    """Programs built on OpenCV, such as rt-utils, trace a mask through its edge pixels' centres."""
    return bool(np.abs(polygon - np.rint(polygon)).max() <= _ON_CENTRE)


def fill(polygons: Sequence[np.ndarray], shape: np.ndarray) -> np.ndarray:
    """As `inside_polygons`, but copies count once, and a contour on centres has its own pixels."""
    traced = [on_centres(polygon) for polygon in polygons]
    polygons = [np.rint(each) if on else each for each, on in zip(polygons, traced, strict=True)]
    copies = _copies(polygons, shape)
    plane = inside_polygons([each for n, each in enumerate(polygons) if n not in copies], shape)
    for polygon in (each for each, on in zip(polygons, traced, strict=True) if on):
        centres = centres_on(polygon.astype(int))
        plane[*centres[((centres >= 0) & (centres < shape)).all(axis=1)].T] = True
    return plane


def inside_polygons(polygons: Sequence[np.ndarray], shape: np.ndarray) -> np.ndarray:
    """The pixels whose centres an odd number of polygons enclose, which makes holes.

    Each edge flips every pixel beyond it on each line that it crosses, so the time goes with the
    outline and the area, and not with their product as in scikit-image.
    """
    starts = np.concatenate(polygons)
    ends = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons])
    first, stop = np.ceil(np.sort([starts[:, 1], ends[:, 1]], axis=0)).clip(0, shape[1]).astype(int)
    edge, passed = _numbered(stop - first)
    line = first[edge] + passed
    (x, y), (run, rise) = starts[edge].T, (ends - starts)[edge].T
    crossing = np.ceil(x + (line - y) * run / rise).clip(0, shape[0]).astype(int)
    flips = np.zeros((shape[1], shape[0] + 1), bool)
    np.logical_xor.at(flips, (line, crossing), True)
    return np.logical_xor.accumulate(flips, axis=1)[:, :-1].T


def _numbered(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each position as often as its count says, and beside it 0, 1, 2 and so on."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - np.searchsorted(owners, owners)


def _edges(polygon: np.ndarray) -> np.ndarray:
    return np.roll(polygon, -1, axis=0) - polygon


def centres_on(polygon: np.ndarray) -> np.ndarray:
    edges = _edges(polygon)
    counts = np.maximum(np.gcd(*edges.T), 1)
    edge, passed = _numbered(counts)
    return polygon[edge] + passed[:, None] * (edges // counts[:, None])[edge]


def _copies(polygons: Sequence[np.ndarray], shape: np.ndarray) -> set[int]:
    """Some systems store a contour twice, and the exclusive or of the two is nothing."""
    if len(polygons) < 2:
        return set()
    bounds = KDTree([[*polygon.min(axis=0), *polygon.max(axis=0)] for polygon in polygons])
    return {
        later
        for earlier, later in bounds.query_pairs(_SAME_BOUNDS, p=np.inf)
        if _is_copy(polygons[earlier], polygons[later], shape)
    }


def _is_copy(first: np.ndarray, second: np.ndarray, shape: np.ndarray) -> bool:
    if on_centres(first) and on_centres(second):
        one, other = (np.unique(centres_on(each.astype(int)), axis=0) for each in (first, second))
        return np.array_equal(one, other) and not _is_thin_wall(first, second)
    start = np.floor(first.min(axis=0)).clip(0, shape)
    size = (np.ceil(first.max(axis=0) + 1).clip(0, shape) - start).astype(int)
    one, other = (inside_polygons([each - start], size) for each in (first, second))
    return bool(np.count_nonzero(one ^ other) <= _SAME_PIXELS * np.count_nonzero(one))


def _is_thin_wall(outer: np.ndarray, inner: np.ndarray) -> bool:
    """A wall one pixel thick is traced once in each direction, and both cut every corner."""
    areas = [np.sum(each * _edges(each)[:, ::-1] * [1, -1]) for each in (outer, inner)]
    edges = _edges(outer)
    moves = edges[edges.any(axis=1)] != 0
    has_square_corner = (moves != np.roll(moves, 1, axis=0)).all(axis=1).any()
    return bool(areas[0] * areas[1] < 0 and not has_square_corner)


def trace(plane: np.ndarray) -> Iterator[np.ndarray]:
    """An (n, 2) polygon for each connected part, half-way between the pixels inside and outside.

    No centre lies on a polygon, and no polygon lies in another: a hole is reached through a channel
    of no width, the keyhole of DICOM PS3.3 C.8.8.6.3. So a reader may join the polygons or take
    their exclusive or. Each starts with a diagonal edge that no channel touches.
    """
    lines = measure.find_contours(np.pad(plane, 1), 0.5, positive_orientation="high")
    rings = [_ring(line) for line in lines]
    if not rings:
        return
    points = np.concatenate(rings).tolist()
    starts = [0, *accumulate(map(len, rings))][:-1]
    following = list(range(1, len(points) + 1))
    for start, ring in zip(starts, rings, strict=True):
        following[start + len(ring) - 1] = start
    # A ring starts at its first point in reading order. From there only a hole runs to the right.
    holes = {start for start in starts if points[start + 1][1] >= points[start][1]}
    if holes:
        _cut_channels(points, following, holes)
    for start in sorted(set(starts) - holes):
        order = [start]
        while following[order[-1]] != start:
            order.append(following[order[-1]])
        yield _corners(np.array([points[each] for each in order])) / _QUARTERS - 1


def _ring(line: np.ndarray) -> np.ndarray:
    """With the middle of each edge, where a channel may end."""
    halves = np.stack([line[:-1], (line[:-1] + line[1:]) / 2], axis=1).reshape(-1, 2)
    ring = np.rint(halves * _QUARTERS).astype(int)
    return np.roll(ring, -np.lexsort(ring.T[::-1])[0], axis=0)


def _cut_channels(points: list[list[int]], following: list[int], holes: set[int]) -> None:
    """From each hole's first point, between two rows of pixels, to the nearest ring before it."""
    rows: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for index, (row, column) in enumerate(points):
        rows[row].append((column, index))
    for own in rows.values():
        own.sort()
    for hole in sorted(holes):
        row, column = points[hole]
        _, other = rows[row][bisect_left(rows[row], (column, hole)) - 1]
        # Both ends are passed twice: going into the hole, and coming back.
        points += [points[hole], points[other]]
        following += [following[hole], following[other]]
        following[other], following[hole] = len(points) - 2, len(points) - 1


def _corners(points: np.ndarray) -> np.ndarray:
    directions = np.sign(points - np.roll(points, 1, axis=0))
    return points[(directions != np.roll(directions, -1, axis=0)).any(axis=1)]
