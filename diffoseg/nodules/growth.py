"""A lesion's growth between two scans, measured at one resolution.

Thick slices and smooth kernels make a nodule look larger, so its volumes in two scans compare only
if both are equally blurred. Detail can only be taken away: each gets the other's shortcomings.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage
from scipy.interpolate import make_interp_spline
from scipy.optimize import brentq, linear_sum_assignment
from scipy.special import ive, ndtri

from diffoseg.data.case import Case
from diffoseg.io.geometry import Geometry
from diffoseg.model import Model
from diffoseg.nodules.measuring import LEVEL, Measurement, Volume
from diffoseg.nodules.points import Point

# The error that matching leaves in the log of a ratio, per added blur over the lesion's radius.
# It is set so that 90% of intervals hold the truth on validation nodules.
RESIDUAL = 0.3
# Voxel sizes within this ratio count as equal.
_SAME = 1.05
# In millimetres: half of the block that the model may look at, the room above and below a lesion,
# and half of the parts of it in which scans are aligned and their edges are compared.
_HALF_WIDTH, _ROOM, _ALIGNED, _EDGES = 70.0, 15.0, 18.0, 45.0
# Standard deviations in millimetres. The edges of two equal scans differ by about the least.
_LEAST_BLUR, _LEAST_BLUR_ACROSS, _MOST_BLUR = 0.3, 0.9, 3.0
# Millimetres to each side of an edge within which it has reached its full height.
_EDGE_REACH = 4.0
# Fewer voxels on edges are the lesion's own, whose slopes change as it grows.
_LEAST_EDGES = 100
# Slices that show a kernel's sharpness.
_SLICES = 5
# In Hounsfield units. Padding counts as air. Bone is left out where edges are compared.
_AIR, _SOFT_TISSUE = -1024, 300
_OFFSETS = np.linspace(-0.75, 0.75, 13)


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


class Comparison:
    """Attributes:
    volumes: The earlier and the later, at the common resolution. None where that hides the lesion.
    blur: The standard deviation, in millimetres, of what was added to the scans to match them.
    merged: At that resolution the lesion runs into a larger one, whose middle is outside it.
    """

    def __init__(
        self, model: Model, earlier: Measured, later: Measured, is_one_scan: bool = False
    ) -> None:
        is_ct, diameter = model.profile.scans is not None, max(earlier.diameter, later.diameter)
        blocks = [Block.around(each, diameter, is_ct) for each in (earlier, later)]
        matched = blocks if is_one_scan else at_one_resolution(*blocks)
        self.blur, self.merged = math.sqrt(sum(block.blur for block in matched)), False
        self.volumes: list[Volume | None] = [earlier.volume, later.volume]
        for visit, (own, block) in enumerate(zip((earlier, later), matched, strict=True)):
            if block is not blocks[visit]:
                scan, point = block.as_scan(own.scan)
                found = Measurement(model, scan, point)
                self.volumes[visit] = found.volume
                if found.volume and found.volume.estimate > 2 * own.volume.estimate:
                    reach = own.volume.radius + block.spacing.max() / 2
                    self.merged |= bool(math.dist(found.middle, point) > reach)

    def growth(self, residual: float = RESIDUAL) -> Growth | None:
        earlier, later = self.volumes
        if earlier is None or later is None:
            return None
        mismatch = residual * self.blur / min(earlier.radius, later.radius)
        return Growth.between(earlier, later, mismatch)


@dataclass(frozen=True)
class Block:
    """The part of a scan around a lesion.

    Attributes:
        values: (slice, row, column).
        directions: (3, 3), with each axis as a unit column in LPS.
        centre: The lesion's fractional index.
        thickness: Of its slices in millimetres, where a header gives it.
        blur: The variance, in square millimetres, of all the blur that has been added to it.
    """

    values: np.ndarray
    spacing: np.ndarray
    directions: np.ndarray
    centre: np.ndarray
    is_ct: bool
    thickness: float | None = None
    blur: float = 0.0

    @classmethod
    def around(cls, lesion: Measured, diameter: float, is_ct: bool) -> Self:
        steps = lesion.scan.geometry.affine[:3, :3]
        spacing, index = np.linalg.norm(steps, axis=0), lesion.scan.geometry.index_at(lesion.middle)
        half = np.array([diameter + _ROOM, _HALF_WIDTH, _HALF_WIDTH]) / spacing + 1
        first = np.maximum(np.floor(index - half), 0).astype(int)
        box = tuple(map(slice, first.tolist(), np.ceil(index + half).astype(int).tolist()))
        values = lesion.scan.block(box)[0].astype(np.float32)
        values = values.clip(_AIR) if is_ct else values
        thickness = lesion.thickness and max(lesion.thickness, spacing[0])
        return cls(values, spacing, steps / spacing, index - first, is_ct, thickness)

    @property
    def tissue(self) -> np.ndarray:
        return self.values.clip(_AIR, _SOFT_TISSUE) if self.is_ct else self.values

    def as_scan(self, like: Case) -> tuple[Case, Point]:
        geometry = Geometry(tuple(self.spacing.tolist()), physical=True)
        scan = replace(like, image=self.values[None], geometry=geometry, read_slice=None)
        return scan, tuple(geometry.affine[:3] @ [*self.centre, 1])

    def turned_like(self, other: "Block") -> Self:
        """With its axes in the order and the sense of the other's nearest ones."""
        cosines = other.directions.T @ self.directions
        order = linear_sum_assignment(np.abs(cosines), maximize=True)[1]
        backwards = cosines[range(3), order] < 0
        values = np.flip(self.values.transpose(order), tuple(np.flatnonzero(backwards)))
        centre = self.centre[order]
        centre = np.where(backwards, np.array(values.shape) - 1 - centre, centre)
        spacing, directions = self.spacing[order], other.directions
        return replace(self, values=values, spacing=spacing, directions=directions, centre=centre)

    def coarser(self, axis: int, step: float, place: float) -> Self:
        """With voxels `step` millimetres long, and the lesion at the fraction `place` of one."""
        ratio, length = step / self.spacing[axis], self.values.shape[axis]
        start = (self.centre[axis] + 0.5 - (place + 0.5) * ratio) % ratio
        edges = np.arange(start - ratio, length + ratio, ratio)
        # Voxels that are mostly beyond the scan are left out.
        edges = edges[(edges > -ratio / 2) & (edges < length + ratio / 2)]
        # Differences of a smooth running sum are means that blur no more than the voxels do.
        running = np.tri(length + 1, length, -1)
        sums = make_interp_spline(np.arange(length + 1), running, k=min(3, length))
        weights = np.diff(sums(edges.clip(0, length)), axis=0)
        weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
        spacing, centre = self.spacing.copy(), self.centre.copy()
        spacing[axis] = step
        centre[axis] = np.clip((centre[axis] + 0.5 - edges[0]) / ratio - 0.5, 0, len(weights) - 1)
        values = np.moveaxis(np.moveaxis(self.values, axis, -1) @ weights.T, -1, axis)
        blur = self.blur + (step**2 - self.spacing[axis] ** 2) / 12
        return replace(self, values=values, spacing=spacing, centre=centre, blur=blur)

    def blurred(self, sigma: float, axes: tuple[int, ...]) -> Self:
        values = self.values
        for axis in axes:
            values = ndimage.correlate1d(values, _gaussian(sigma / self.spacing[axis]), axis)
        return replace(self, values=values, blur=self.blur + len(axes) * sigma**2)

    def middle(self, half: float, slices: float = np.inf) -> Self:
        """With only the rows and columns within `half` millimetres of the lesion."""
        reach = np.array([(slices - 1) / 2, *(half / self.spacing[1:])])
        first = np.maximum(self.centre - reach, 0).astype(int)
        last = np.minimum(self.centre + reach + 1, self.values.shape).astype(int)
        values = self.values[*map(slice, first, last)]
        return replace(self, values=values, centre=self.centre - first)

    def sharpness(self, axes: tuple[int, ...]) -> float:
        """The steepest slopes of its strongest edges, as a share of their height per voxel.

        NaN if it has too few.
        """
        values, slopes = self.tissue, []
        for axis in axes:
            # Smoothing along an edge takes out noise, and leaves its slope.
            along = [float(other not in (0, axis)) for other in range(3)]
            smooth = ndimage.gaussian_filter(values, along)
            side = 2 * int(np.ceil(_EDGE_REACH / self.spacing[axis]))
            highest = ndimage.maximum_filter1d(smooth, side, axis)
            height = (highest - ndimage.minimum_filter1d(smooth, side, axis)).clip(1e-6)
            rise = np.abs(np.diff(smooth, axis=axis, prepend=smooth.take([0], axis)))
            steepest = rise == ndimage.maximum_filter1d(rise, side, axis)
            strong = steepest & (height >= 0.7 * height[steepest].max())
            slopes.append(rise[strong] / height[strong])
        pooled = np.concatenate(slopes)
        return float(np.quantile(pooled, 0.9)) if len(pooled) >= _LEAST_EDGES else np.nan


def at_one_resolution(first: Block, second: Block) -> tuple[Block, Block]:
    """A block that needs no change is returned as it is."""
    if first.spacing[0] < second.spacing[0]:
        return at_one_resolution(second, first)[::-1]
    thick, thin = first, second
    if np.abs(np.diag(thick.directions.T @ thin.directions)).min() < np.sqrt(0.5):
        thin = replace(thin.turned_like(thick), thickness=None)
    # What a slice takes in beyond its own step, as the variance of a blur.
    overlaps = [b.thickness and (b.thickness**2 - b.spacing[0] ** 2) / 12 for b in (thick, thin)]
    for axis in (1, 2, 0):
        if thick.spacing[axis] > _SAME * thin.spacing[axis]:
            thin = _on_grid_of(thick, thin, axis)
        elif thin.spacing[axis] > _SAME * thick.spacing[axis]:
            thick = _on_grid_of(thin, thick, axis)
    if overlaps[0] is None or overlaps[1] is None:
        least = max(_LEAST_BLUR_ACROSS, thick.spacing[0] / 2)
        thick, thin = _equally_sharp(thick, thin, (0,), least)
    elif (excess := overlaps[0] - overlaps[1]) > _LEAST_BLUR**2:
        thin = thin.blurred(np.sqrt(excess), (0,))
    elif -excess > _LEAST_BLUR**2:
        thick = thick.blurred(np.sqrt(-excess), (0,))
    return _equally_sharp(thick, thin, (1, 2), _LEAST_BLUR)


def _on_grid_of(coarse: Block, fine: Block, axis: int) -> Block:
    """Where a thick slice cuts a nodule changes its volume, so `fine` is cut in the same place."""
    step, place = coarse.spacing[axis], coarse.centre[axis] % 1
    if axis == 0:
        target, source = _patch(coarse), fine.middle(2 * _ALIGNED)

        def likeness(offset: float) -> float:
            cut = source.coarser(0, step, place + offset)
            patch = _patch(replace(cut, centre=cut.centre - [offset, 0, 0]))
            return -float(np.square(patch - target).sum())

        place += max(_OFFSETS, key=likeness)
    return fine.coarser(axis, step, place)


def _patch(block: Block) -> np.ndarray:
    """The smoothed values at fixed distances from the lesion."""
    steps = np.arange(-_ALIGNED, _ALIGNED + 1, 1.5)
    depth = int(np.ceil(_ROOM / 2 / block.spacing[0]))
    part = block.middle(2 * _ALIGNED)
    slices = round(part.centre[0]) + np.arange(-depth, depth + 1)
    rows, columns = (part.centre[axis] + steps / part.spacing[axis] for axis in (1, 2))
    values = ndimage.gaussian_filter(part.tissue, (0, 1.5, 1.5))
    places = np.meshgrid(slices, rows, columns, indexing="ij")
    return ndimage.map_coordinates(values, places, order=1, mode="nearest")


def _equally_sharp(
    first: Block, second: Block, axes: tuple[int, ...], least: float
) -> tuple[Block, Block]:
    """Blurs the sharper of the two, if it takes at least `least` millimetres."""
    blocks = [first, second]
    if least >= _MOST_BLUR:
        return first, second
    parts = [block.middle(_EDGES, np.inf if 0 in axes else _SLICES) for block in blocks]
    sharpness = [part.sharpness(axes) for part in parts]
    sharper = int(np.argmax(sharpness))

    def excess(sigma: float) -> float:
        blurred = parts[sharper].blurred(sigma, axes).sharpness(axes)
        return float(np.nan_to_num(blurred - sharpness[1 - sharper]))

    if np.isfinite(sharpness).all() and excess(least) > 0:
        is_within = excess(_MOST_BLUR) < 0
        sigma = brentq(excess, least, _MOST_BLUR, xtol=0.03) if is_within else _MOST_BLUR
        blocks[sharper] = blocks[sharper].blurred(sigma, axes)
    return blocks[0], blocks[1]


def _gaussian(sigma: float) -> np.ndarray:
    """The discrete kernel, which unlike a sampled one has that variance even under a voxel."""
    reach = int(np.ceil(4 * sigma)) + 1
    kernel = ive(np.arange(-reach, reach + 1), sigma**2)
    return kernel / kernel.sum()
