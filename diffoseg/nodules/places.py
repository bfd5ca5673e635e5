"""Whether two points in two scans of one chest are plainly not one place.

Each scan has its own origin, so coordinates alone say nothing. Where the scans show no clear
answer, the points pass.
"""

import math

import numpy as np
from scipy import ndimage

from diffoseg.data.case import Case
from diffoseg.nodules.points import Point

# In Hounsfield units. Air outside the body and in the bowel is emptier than lung.
_AIR, _DENSEST_LUNG, _EMPTIEST_LUNG, _SOFT_TISSUE = -1000, -400, -950, 200
# In millimetres: the pixels that lungs are sought in, half of the widest airway or junction that
# joins them, the least between their centroids, and the planes above and below a nodule.
_PIXEL, _BRIDGE, _LUNGS_APART, _LEVELS = 2.0, 5.0, 60.0, (-8.0, 0.0, 8.0)
_LEAST_LUNG_MM2 = 800
# In millimetres: how far a breath may move a nodule, and half the side of its neighbourhood.
_BREATH, _AROUND = 30.0, 16.0
_ALIKE = 0.6


def lung_at(scan: Case, point: Point) -> str | None:
    """The patient's "left" or "right". None unless the scan shows both lungs near the point."""
    sides = {_side_in_plane(scan, np.add(point, (0, 0, level))) for level in _LEVELS} - {None}
    return sides.pop() if len(sides) == 1 else None


def share_a_frame(first: Case, second: Case) -> bool:
    series = [scan.geometry.grid and scan.geometry.grid.series for scan in (first, second)]
    frames = [each.frame_of_reference if each else "" for each in series]
    return frames[0] == frames[1] != ""


def lies_elsewhere(first: Case, here: Point, second: Case, there: Point) -> bool:
    """For scans in one frame of reference: whether the second shows `here` far from `there`.

    An anonymiser may give one frame to scans with different origins, so the pictures must agree.
    """
    if math.dist(here, there) <= _BREATH:
        return False
    steps = np.arange(-_AROUND, _AROUND + 1, _PIXEL)
    offsets = np.stack(np.meshgrid(steps, steps, steps), -1).reshape(-1, 3)
    own = _densities(first, offsets + here)
    unmoved, moved = (_likeness(own, _densities(second, offsets + at)) for at in (here, there))
    return unmoved > max(moved, _ALIKE)


def _side_in_plane(scan: Case, point: np.ndarray) -> str | None:
    sizes = np.abs(scan.geometry.affine[:2, :3]) @ scan.volume_shape
    middle = scan.geometry.affine[:2] @ [*np.subtract(scan.volume_shape, 1) / 2, 1]
    x, y = (np.arange(-s / 2, s / 2, _PIXEL) + m for s, m in zip(sizes, middle, strict=True))
    places = np.stack(np.meshgrid(x, y, point[2], indexing="ij"), -1)[:, :, 0]
    values = _densities(scan, places.reshape(-1, 3)).reshape(places.shape[:2])
    values = np.nan_to_num(values, nan=_AIR)
    air = ndimage.median_filter(values, 5) < _DENSEST_LUNG
    pieces, count = ndimage.label(ndimage.distance_transform_edt(air, _PIXEL) > _BRIDGE)
    lungs = [
        places[piece][:, :2]
        for piece in (pieces == number for number in range(1, count + 1))
        if piece.sum() * _PIXEL**2 >= _LEAST_LUNG_MM2 and np.median(values[piece]) > _EMPTIEST_LUNG
    ]
    if len(lungs) != 2:
        return None
    right, left = sorted(lungs, key=lambda lung: lung[:, 0].mean())
    across, deep = np.abs(left.mean(0) - right.mean(0))
    to_right, to_left = (np.linalg.norm(lung - point[:2], axis=1).min() for lung in (right, left))
    if across < max(_LUNGS_APART, deep) or abs(to_right - to_left) < 2 * _BRIDGE:
        return None
    return "right" if to_right < to_left else "left"


def _densities(scan: Case, points: np.ndarray) -> np.ndarray:
    """Of the voxels at (n, 3) LPS points, and NaN outside the scan."""
    to_index = np.linalg.inv(scan.geometry.affine)[:3]
    indices = np.rint(points @ to_index[:, :3].T + to_index[:, 3]).astype(int)
    inside = ((indices >= 0) & (indices < scan.volume_shape)).all(1)
    values = np.full(len(points), np.nan)
    if inside.any():
        low, high = indices[inside].min(0), indices[inside].max(0) + 1
        block = scan.block(tuple(map(slice, low, high)))[0]
        values[inside] = block[*(indices[inside] - low).T]
    return values.clip(_AIR, _SOFT_TISSUE)


def _likeness(first: np.ndarray, second: np.ndarray) -> float:
    """Their correlation, or 0 if they have too little in common to tell."""
    both = np.isfinite(first + second)
    if 4 * both.sum() < len(both) or not (first[both].std() and second[both].std()):
        return 0.0
    return float(np.corrcoef(first[both], second[both])[0, 1])
