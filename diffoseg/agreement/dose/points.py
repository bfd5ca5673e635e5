"""Filling an outline with points, each of which stands for a small volume.

Between two slices the outline changes from the one contour to the other, with its area changing
evenly. Where it ends, it goes on for half a slice. So its volume is the contours' areas times the
slice step, as planning systems give it, except next to a contour that is only a tip.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import TypeVar

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from scipy.stats import rankdata

from diffoseg.io.contours import fill
from diffoseg.io.geometry import Geometry
from diffoseg.io.regions import Contours, Plane, Region, common_box, held_by

# (n, 3) LPS points, and the mm^3 that each stands for.
Points = tuple[np.ndarray, np.ndarray]
Heights = np.ndarray | float
T = TypeVar("T")

# About so many pixels fill an outline's contours, and at most so many their boxes.
_PIXELS, _BOX_PIXELS, _FINEST_MM = 100_000, 4_000_000, 0.02
# In radians. Rows of pixels along a straight edge would all be inside it, or all outside.
_TURN = 0.4
# An end contour with under this share of the next one's area is a tip.
_TIP, _STEPS = 0.05, np.linspace(0, 1, 65)
# Multiples of these fill a line and a cube evenly (Roberts's sequences).
_ALONG_LINE, _IN_CUBE = 0.6180339887498949, 1.2207440846057596 ** -np.arange(1.0, 4)


def points_in(outlines: Sequence[Region], geometry: Geometry, finest: float) -> Iterator[Points]:
    """What at least half of `outlines` hold, from their contours if all have some.

    Args:
        finest: The dose grid's step, which the points are closer than.
    """
    drawn, needed = [each for each in outlines if each.inside.size], math.ceil(len(outlines) / 2)
    contours = [each.contours for each in drawn if each.contours]
    if drawn and len(contours) == len(drawn) and _are_parallel(contours):
        return _in_contours(contours, needed, finest)
    return _in_voxels(held_by(drawn, needed, 3), geometry, finest)


def _are_parallel(outlines: Sequence[Contours]) -> bool:
    return all(np.isclose(each.normal @ outlines[0].normal, 1) for each in outlines)


def _in_voxels(region: Region, geometry: Geometry, finest: float) -> Iterator[Points]:
    voxel, done = abs(np.linalg.det(geometry.affine[:3, :3])), 0
    count = math.ceil(max(2 * _PIXELS / max(region.size, 1), 2 * voxel / finest**3))
    start, (axis, edges) = np.array([side.start for side in region.box]), geometry.slice_edges()
    for at, plane in enumerate(region.inside):
        voxels = np.repeat(np.argwhere(plane[None]) + start + [at, 0, 0], count, axis=0)
        within = (np.arange(done, done := done + len(voxels))[:, None] * _IN_CUBE + 0.5) % 1
        places, thickness = voxels + within - 0.5, np.diff(edges)[voxels[:, axis]]
        places[:, axis] = edges[voxels[:, axis]] + within[:, axis] * thickness
        yield geometry.in_space(places), thickness * voxel / count


@dataclass(frozen=True)
class _Slice:
    """Its contours lie at `height`, between `low` and `high`."""

    height: float
    low: float
    high: float
    pixels: Region


def _in_contours(outlines: Sequence[Contours], needed: int, finest: float) -> Iterator[Points]:
    normal = outlines[0].normal
    first = np.cross(normal, np.eye(3)[np.abs(normal).argmin()])
    first /= np.linalg.norm(first)
    first = math.cos(_TURN) * first + math.sin(_TURN) * np.cross(normal, first)
    axes = np.array([first, np.cross(normal, first)])
    planes = sorted((plane for each in outlines for plane in each.planes), key=attrgetter("low"))
    area = sum(_area(contour @ axes.T) for plane in planes for contour in plane.contours)
    boxes = sum(np.ptp(np.concatenate(p.contours) @ axes.T, axis=0).prod() for p in planes)
    pixel = math.sqrt(max(area / _PIXELS, boxes / _BOX_PIXELS) / len(outlines))
    pixel = min(max(pixel, _FINEST_MM), finest * 0.6)

    def slice_of(own: Sequence[Plane]) -> _Slice:
        filled = [_filled([each @ axes.T / pixel for each in plane.contours]) for plane in own]
        height = np.mean([plane.contours[0].mean(0) @ normal for plane in own])
        return _Slice(float(height), own[0].low, own[0].high, held_by(filled, needed, 2))

    slices = map(slice_of, _runs(planes, lambda one, other: other.low - one.low))
    drawn, done = [each for each in slices if each.pixels.inside.size], 0
    for run in _runs(drawn, lambda below, above: above.low - below.high):
        count = min(math.ceil((run[0].high - run[0].low) / pixel / 2), 2)
        for places, low, high in _columns(run):
            along = (np.arange(done, done := done + len(places)) * _ALONG_LINE) % 1
            volumes = np.broadcast_to(np.abs(high - low) * pixel**2 / count, len(places))
            for part in range(count):
                heights = low + (high - low) * (part + along) / count
                yield places * pixel @ axes + np.outer(heights, normal), volumes


def _area(polygon: np.ndarray) -> float:
    x, y = (polygon - polygon[0]).T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)


def _filled(polygons: Sequence[np.ndarray]) -> Region:
    """Of polygons in pixels, which may be negative."""
    corners = np.concatenate(polygons)
    start, stop = np.floor(corners.min(0)).astype(int), np.ceil(corners.max(0)).astype(int) + 1
    inside = fill([polygon - start for polygon in polygons], stop - start)
    # A tip or a sliver may hold no pixel's centre, but the slice beside it must narrow towards it.
    for polygon in polygons:
        if _area(polygon) < np.ptp(polygon, axis=0).max() or not inside.any():
            inside[*(np.rint(polygon).astype(int) - start).T] = True
    return Region.of(inside, tuple(map(slice, start.tolist(), stop.tolist())))


def _runs(items: Sequence[T], gap: Callable[[T, T], float]) -> Iterator[Sequence[T]]:
    """Those with no gap between them."""
    starts = [n for n, pair in enumerate(pairwise(items), 1) if gap(*pair) > _FINEST_MM]
    return (items[start:stop] for start, stop in pairwise([0, *starts, len(items)]) if items)


def _columns(run: Sequence[_Slice]) -> Iterator[tuple[np.ndarray, Heights, Heights]]:
    """(n, 2) pixels, with two heights between which each is inside."""
    for last, end in ((run[0], run[0].low), (run[-1], run[-1].high)):
        yield np.argwhere(last.pixels.inside) + [s.start for s in last.pixels.box], last.height, end
    for number, (below, above) in enumerate(pairwise(run)):
        box = common_box([below.pixels, above.pixels], 2)
        lower, upper = below.pixels.within(box), above.pixels.within(box)
        start, gap = np.array([side.start for side in box]), above.height - below.height
        yield np.argwhere(lower & upper) + start, below.height, above.height
        places, shares = _reach(lower, upper, _growth(run[::-1] if above is run[-1] else ()))
        yield places + start, below.height, below.height + shares * gap
        places, shares = _reach(upper, lower, _growth(() if number else run))
        yield places + start, above.height, above.height - shares * gap


def _growth(run: Sequence[_Slice]) -> np.ndarray:
    """The share of the area that is gained at each of `_STEPS`, from the first slice to the next.

    From a tip, a cone's area grows as the square of the height, a ball's evenly, and a lying
    cylinder's as the root. So a power that bends, h^p exp(-k h), is fitted to the next three.
    """
    areas = np.array([each.pixels.size for each in run[:4]])
    if len(areas) < 4 or areas[0] > _TIP * areas[1] or not areas[1] < areas[2] < areas[3]:
        return _STEPS
    heights = np.array([each.height - run[0].height for each in run[1:4]])
    heights /= heights[0]
    terms = np.column_stack([np.ones(3), np.log(heights), -heights])
    _, power, bend = np.linalg.solve(terms, np.log(areas[1:] - areas[0]))
    power = np.clip(power, 0.5, 2)
    return _STEPS**power * np.exp(np.clip(bend, 0, power / 2) * (1 - _STEPS))


def _reach(own: np.ndarray, other: np.ndarray, growth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pixels of `own` alone, and for what share of the way to `other`'s slice each goes on.

    Those nearest to `other` go furthest. A piece that does not meet it ends half-way.
    """
    places, pieces = np.argwhere(own & ~other), ndimage.label(own)[0]
    meets = np.zeros(pieces.max() + 1, bool)
    meets[pieces[own & other]] = True
    narrows, shares = meets[pieces[*places.T]], np.full(len(places), 0.5)
    if narrows.any():
        outwards, inwards = (_border(each).query(places[narrows])[0] for each in (own, other))
        order = rankdata(inwards / (outwards + 0.5))
        shares[narrows] = 1 - np.interp((order - 0.5) / len(order), growth, _STEPS)
    return places, shares


def _border(mask: np.ndarray) -> KDTree:
    return KDTree(np.argwhere(mask & ~ndimage.binary_erosion(mask)))
