"""The contours of a mask's slice, with each hole joined to the outline around it."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from skimage.measure import find_contours

# Points are kept as whole quarters of a pixel.
_QUARTERS = 4


def trace(plane: np.ndarray) -> Iterator[np.ndarray]:
    """An (n, 2) polygon for each connected part, half-way between the pixels inside and outside.

    No centre lies on a polygon, and no polygon lies in another: a hole is reached through a channel
    of no width, the keyhole of DICOM PS3.3 C.8.8.6.3. So a reader may join the polygons or take
    their exclusive or. Each starts with a diagonal edge that no channel touches.
    """
    lines = find_contours(np.pad(plane, 1), 0.5, positive_orientation="high")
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
