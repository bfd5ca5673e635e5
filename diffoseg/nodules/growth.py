"""A lesion's growth between two scans, and whether the two points are plainly not one lesion."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage
from scipy.special import ndtri

from diffoseg.data.case import Case
from diffoseg.model import Model
from diffoseg.nodules.measuring import LEVEL, Volume, measure_lesion
from diffoseg.nodules.points import Point
from diffoseg.nodules.resolution import Block, at_one_resolution

# The error that matching leaves in the log of a ratio, per added blur over the lesion's radius.
# It is set so that 90% of intervals hold the truth on validation nodules.
RESIDUAL = 0.3

# In Hounsfield units. Air outside the body and in the bowel is emptier than lung.
_AIR, _DENSEST_LUNG, _EMPTIEST_LUNG, _SOFT_TISSUE = -1000, -400, -950, 200
# In millimetres: the pixels that lungs are sought in, half of the widest airway or junction that
# joins them, the least between their centroids, and the planes above and below a nodule.
_PIXEL, _BRIDGE, _LUNGS_APART, _LEVELS = 2.0, 5.0, 60.0, (-8.0, 0.0, 8.0)
_LEAST_LUNG_MM2 = 800
# In millimetres: how far a breath may move a nodule, and half the side of its neighbourhood.
_BREATH, _AROUND = 30.0, 16.0
_ALIKE = 0.6


@dataclass(frozen=True)
class Growth:
    """The later volume over the earlier, and its interval at `LEVEL`."""

    ratio: float
    low: float
    high: float

    @classmethod
    def between(cls, earlier: Volume, later: Volume, mismatch: float = 0.0) -> Self:
        """One reader outlines both scans alike, so only how their ratios differ counts.

        Args:
            mismatch: The standard deviation that the scans' unlike resolutions add to log(ratio).
        """
        paired = np.log(np.divide(later.readers, earlier.readers))
        spread = math.hypot(paired.std(), earlier.noise, later.noise, mismatch)
        width = math.exp(ndtri((1 + LEVEL) / 2) * spread)
        ratio = later.estimate / earlier.estimate
        return cls(ratio, ratio / width, ratio * width)

    def doubling_range(self, days: float) -> tuple[float, float]:
        """If the ratio may be 1, the lesion may never double or halve, so one end is infinite."""
        fastest, slowest = doubling_days(self.high, days), doubling_days(self.low, days)
        if self.ratio >= 1:
            return fastest or math.inf, slowest if slowest and slowest > 0 else math.inf
        return fastest if fastest and fastest < 0 else -math.inf, slowest or -math.inf


def doubling_days(ratio: float, days: float) -> float | None:
    """Under exponential growth. It is negative for a lesion that shrinks: the time to halve."""
    return None if ratio == 1 else days * math.log(2) / math.log(ratio)


@dataclass(frozen=True)
class Measured:
    """A lesion as measured in one scan. `middle` is in LPS millimetres, whatever the click was."""

    scan: Case
    middle: Point
    diameter: float
    volume: Volume
    thickness: float | None = None


@dataclass(frozen=True)
class Comparison:
    """Attributes:
    volumes: The earlier and the later, at the common resolution. None where that hides the lesion.
    blur: The standard deviation, in millimetres, of what was added to the scans to match them.
    merged: At that resolution the lesion runs into a larger one.
    """

    volumes: tuple[Volume | None, Volume | None]
    blur: float
    merged: bool = False

    def growth(self, residual: float = RESIDUAL) -> Growth | None:
        earlier, later = self.volumes
        if earlier is None or later is None:
            return None
        radius = min(_radius(earlier), _radius(later))
        return Growth.between(earlier, later, residual * self.blur / radius)


def compare(model: Model, earlier: Measured, later: Measured) -> Comparison:
    is_ct, diameter = model.profile.scans is not None, max(earlier.diameter, later.diameter)
    blocks = [
        Block.around(each.scan, each.middle, diameter, is_ct, each.thickness)
        for each in (earlier, later)
    ]
    matched = at_one_resolution(*blocks)
    (first, lost_first), (second, lost_second) = (
        (own.volume, False) if new is old else _volume_in(new, own, model)
        for own, old, new in zip((earlier, later), blocks, matched, strict=True)
    )
    blur = math.sqrt(sum(block.blur for block in matched))
    return Comparison((first, second), blur, lost_first or lost_second)


def apart(first: Measured, second: Measured, is_one_scan: bool) -> str:
    """Where the two lie, if that shows them to be different nodules.

    Each scan has its own origin, so coordinates alone say nothing. With no clear answer, they pass.
    """
    sides = [lung_at(each.scan, each.middle) for each in (first, second)]
    if all(sides) and sides[0] != sides[1]:
        return f"in the {sides[0]} and the {sides[1]} lung"
    distance = math.dist(first.middle, second.middle)
    if is_one_scan and distance > max(first.diameter, second.diameter):
        return f"{distance:.0f} mm apart in one scan"
    is_one_frame = _frame_of(first.scan) == _frame_of(second.scan) != ""
    if is_one_frame and lies_elsewhere(first.scan, first.middle, second.scan, second.middle):
        return f"{distance:.0f} mm apart in one frame of reference"
    return ""


def _volume_in(block: Block, own: Measured, model: Model) -> tuple[Volume | None, bool]:
    """Also whether that is the volume of something larger, whose middle is outside the lesion."""
    scan, point = block.as_scan(own.scan)
    found = measure_lesion(model, scan, point)
    if found.volume is None:
        return None, False
    reach = _radius(own.volume) + block.spacing.max() / 2
    has_moved = bool(math.dist(found.middle, point) > reach)
    return found.volume, has_moved and found.volume.estimate > 2 * own.volume.estimate


def _radius(volume: Volume) -> float:
    return (3 * volume.estimate / (4 * math.pi)) ** (1 / 3)


def lung_at(scan: Case, point: Point) -> str | None:
    """The patient's "left" or "right". None unless the scan shows both lungs near the point."""
    sides = {_side_in_plane(scan, np.add(point, (0, 0, level))) for level in _LEVELS} - {None}
    return sides.pop() if len(sides) == 1 else None


def _frame_of(scan: Case) -> str:
    series = scan.geometry.grid and scan.geometry.grid.series
    return series.frame_of_reference if series else ""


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
