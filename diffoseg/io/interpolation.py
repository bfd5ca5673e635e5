"""Filling the slices that an observer skipped, by shape-based interpolation.

The signed distances to the two outlines are mixed in proportion to the slice's place between them
(Raya and Udupa, IEEE Transactions on Medical Imaging 9:32-42, 1990).
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage

from diffoseg.io.geometry import Geometry
from diffoseg.io.regions import Region
from diffoseg.utils.boxes import Box
from diffoseg.utils.errors import DiffosegError

# Outlines of one object are no further apart than this, or than they are wide.
_NEAR_MM = 15.1
# Two outlines that share less of the smaller are moved onto each other before they are mixed.
_LEAST_OVERLAP = 0.5
# Specks of fewer pixels line up by chance.
_FEWEST_PIXELS = 9
# An outline with under this share of its neighbour's area may be an object's end.
_NARROWER = 0.8


def interpolated(
    region: Region, geometry: Geometry, name: str, path: Path, warnings: list[DiffosegError]
) -> Region:
    """`region` itself, unless it was drawn on every second, third or n-th slice."""
    if region.inside.ndim < 3:
        return region
    # With cubic voxels, the file's slices need not be those that a case is held in.
    for axis in {0, geometry.axes.index(2)}:
        if region.inside.shape[axis] < 3:
            continue
        planes = np.moveaxis(region.inside, axis, 0)
        slices = _real_slices(geometry, axis, region.box[axis])
        pixel = np.delete(geometry.spacing, axis)
        if added := list(_added(planes, slices, geometry.spacing[axis], pixel)):
            filled = planes.copy()
            for where, plane in added:
                filled[where] |= plane
            cause = f"{name} is drawn with slices left out between its outlines."
            fix = "They are filled by interpolation, unless they seem to part two objects."
            warnings.append(DiffosegError(cause, fix, path))
            return Region(region.box, np.ascontiguousarray(np.moveaxis(filled, 0, axis)))
    return region


def _real_slices(geometry: Geometry, axis: int, span: slice) -> list[slice]:
    """Within `span`. The even grid of an uneven series shows some slices several times."""
    series = geometry.grid.series if geometry.grid and geometry.axes[axis] == 2 else None
    starts = list(range(span.stop - span.start))
    if series and series.shown:
        shown = series.shown[:: -1 if geometry.flipped[axis] else 1][span]
        starts = [at for at in starts if at == 0 or shown[at] != shown[at - 1]]
    return list(map(slice, starts, [*starts[1:], span.stop - span.start]))


def _added(
    planes: np.ndarray, slices: list[slice], step: float, pixel: np.ndarray
) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    heights = np.array([step * (each.start + each.stop) / 2 for each in slices])
    firsts = np.array([each.start for each in slices])
    for box, shadow in _shadows(planes.max(axis=0), np.ceil(step / pixel).astype(int)):
        own = planes[:, *box][firsts]
        own &= shadow
        for low, high in _gaps(own, heights, pixel):
            shares = (heights[low + 1 : high] - heights[low]) / (heights[high] - heights[low])
            for at, plane in enumerate(_between(own[low], own[high], shares, pixel), low + 1):
                yield (slices[at], *box), plane


def _shadows(marked: np.ndarray, reach: np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
    """Objects that lie side by side, seen across the slices, each with its box.

    The outlines of a thin, slanting organ do not overlap, so close ones also come together.
    """
    apart, count = ndimage.label(marked)
    joined, fewer = ndimage.label(ndimage.maximum_filter(marked, 2 * reach + 1))
    for labels in (apart, joined * marked)[: 1 + (fewer < count)]:
        for number, box in enumerate(ndimage.find_objects(labels), 1):
            yield box, labels[box] == number


def _gaps(planes: np.ndarray, heights: np.ndarray, pixel: np.ndarray) -> list[tuple[int, int]]:
    """The pairs of drawn slices that have skipped ones between them.

    Skipping shows as an outline that stands alone between two others. Without one, every gap stays
    open, as between two lesions. So does a lone gap of twice the usual step, and any other than the
    usual kind if the outlines narrow towards it from both sides.
    """
    drawn = np.flatnonzero(planes.any(axis=(1, 2)))
    steps = np.diff(drawn)
    if not _between_two(steps > 1).any():
        return []
    linked = steps > 1
    for n in np.flatnonzero(linked):
        pair = drawn[n : n + 2]
        linked[n] = _is_one_object(planes[pair], float(np.ptp(heights[pair])), pixel)
    if not (alone := _between_two(linked)).any():
        return []
    beside_one = alone[:-1] | alone[1:]
    usual = np.quantile(steps[beside_one], 0.5, method="lower")
    areas = np.pad(np.count_nonzero(planes[drawn], axis=(1, 2)), 1)
    narrows = (areas[1:-2] < _NARROWER * areas[:-3]) & (areas[2:-1] < _NARROWER * areas[3:])
    long = linked & (steps >= 2 * usual)
    is_habit = np.count_nonzero(long & ~narrows) > 1
    skipped = linked & (~long | is_habit) & (beside_one & (steps <= usual) | ~narrows)
    return [(int(drawn[n]), int(drawn[n + 1])) for n in np.flatnonzero(skipped)]


def _between_two(gaps: np.ndarray) -> np.ndarray:
    """For each outline, whether both the step before it and the step after it are `gaps`."""
    padded = np.pad(gaps, 1)
    return padded[:-1] & padded[1:]


def _is_one_object(pair: np.ndarray, distance: float, pixel: np.ndarray) -> bool:
    """It may slant by up to 45 degrees."""
    low, high = (ndimage.binary_fill_holes(plane) for plane in pair)
    larger = max(np.count_nonzero(low), np.count_nonzero(high))
    if larger < _FEWEST_PIXELS or distance > max(_NEAR_MM, np.sqrt(larger * pixel.prod())):
        return False
    return bool((low & high).any() or _distances(low, pixel)[high].min() <= distance)


def _between(
    low: np.ndarray, high: np.ndarray, shares: np.ndarray, pixel: np.ndarray
) -> np.ndarray:
    """A plane for each of `shares`, which run from 0 at `low` to 1 at `high`."""
    solid = [ndimage.binary_fill_holes(plane) for plane in (low, high)]
    overlap = np.count_nonzero(solid[0] & solid[1]) / min(map(np.count_nonzero, solid))
    is_pair = all(ndimage.label(plane, np.ones((3, 3)))[1] == 1 for plane in solid)
    if overlap >= _LEAST_OVERLAP or not is_pair:
        return _mixed_walls(low, high, shares, pixel)
    shift = np.rint(np.argwhere(high).mean(0) - np.argwhere(low).mean(0)).astype(int)
    margin = int(np.abs(shift).max()) + 1
    low, high = np.pad(low, margin), np.roll(np.pad(high, margin), -shift, (0, 1))
    moved = [
        np.roll(plane, np.rint(share * shift).astype(int), (0, 1))
        for plane, share in zip(_mixed_walls(low, high, shares, pixel), shares, strict=True)
    ]
    return np.array(moved)[:, margin:-margin, margin:-margin]


def _mixed_walls(
    low: np.ndarray, high: np.ndarray, shares: np.ndarray, pixel: np.ndarray
) -> np.ndarray:
    """Holes are interpolated by themselves, or a thin wall that moves would vanish."""

    def mixed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        distances = np.multiply.outer(1 - shares, _distances(first, pixel))
        distances += np.multiply.outer(shares, _distances(second, pixel))
        return distances <= 1e-3 * pixel.min()  # A tie is inside, however the spacing was rounded.

    solid = [ndimage.binary_fill_holes(plane) for plane in (low, high)]
    holes = [solid[0] & ~low, solid[1] & ~high]
    if not (holes[0] & holes[1]).any():
        return mixed(low, high)
    return mixed(*solid) & ~mixed(*holes)


def _distances(plane: np.ndarray, pixel: np.ndarray) -> np.ndarray:
    """To the outline, and negative inside it."""
    padded = np.pad(plane, 1)
    outside, inside = (ndimage.distance_transform_edt(each, pixel) for each in (~padded, padded))
    return (outside - inside)[1:-1, 1:-1]
