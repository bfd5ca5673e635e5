"""What a CT's densities say with no model: of ground glass, of nodules that touch, of vessels."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage
from skimage.segmentation import watershed

from diffoseg.data.case import Case
from diffoseg.io.regions import Region
from diffoseg.transforms.lesion_crops import Crops, within

# In Hounsfield units: the least that ground glass lies above the lung around it, and its densest.
_FAINTEST, _SOLID = 40, -350
_LUNG_QUANTILE = 0.25
# In millimetres: the side of a median that leaves out vessels, and how far around lung is sought.
_MEDIAN, _AROUND = 4.0, 22.0

# In Hounsfield units: the edges of solid tissue and of ground glass.
_EDGES = (-400, -675)
# Two nodules touch where the radius falls to this share of that of the smaller one.
_WAIST = 0.7
# The inner half of a nodule reaches at most so many radii from its middle. A vessel's goes on.
_COMPACT = 1.6
# In millimetres: a nodule's least radius, the widest gap that the model bridges, how far a nodule's
# blurred edge reaches, and the room around a click that is searched.
_LEAST_RADIUS, _GAP, _RIM, _ROOM = 1.9, 4.0, 2.0, 12.0
_TOUCHING = np.ones((3, 3, 3))

# In Hounsfield units.
_LUNG, _SOFT_TISSUE, _METAL = -850, 200, 3000
_SOLID_CORE, _FAINTEST_CORE = -300, -600
# In millimetres: a shell around the outline, and the blur that keeps noise from bridging gaps.
_SHELL, _BLUR = (3.0, 6.0), 0.7
_ELONGATED = 1.5
# What leaves a vessel's outline is at least this share of its cross-section. If it fills this
# share of the shell, it is the chest wall.
_CONTINUES, _WALL = 0.25, 0.3


class Haze:
    """The faint tissue that is joined to a click, within `depth` millimetres of its slice.

    Attributes:
        centroid: Its working (slice, row, column). None if the click is in clear or solid tissue.
        size: In working voxels.
    """

    def __init__(self, crops: Crops, click: np.ndarray, depth: float) -> None:
        margins = np.array([depth, _AROUND, _AROUND]) / crops.spacing
        self._corner, grey = crops.around(click - margins, click + margins)
        self._inside = np.zeros(grey.shape, bool)
        self.centroid: np.ndarray | None = None
        self.size = 0
        solid, faintest = crops.grey(_SOLID), crops.grey(_FAINTEST) - crops.grey(0)
        lung = np.quantile(grey[grey <= max(solid, grey.min())], _LUNG_QUANTILE)
        side = int(_MEDIAN / crops.spacing[1]) | 1
        at = np.rint(click - self._corner).astype(int).clip(0, np.subtract(grey.shape, 1))
        own = ndimage.median_filter(grey[at[0]], side)[*at[1:]]
        if not lung + faintest <= own <= solid:
            return
        smooth = ndimage.median_filter(grey, (1, side, side))
        # A dip to half of the click's own contrast parts two lesions.
        least = max((lung + own) / 2, lung + faintest)
        pieces, _ = ndimage.label((least <= smooth) & (smooth <= solid))
        self._inside = pieces == pieces[*at]
        self.size = int(self._inside.sum())
        self.centroid = self._corner + ndimage.center_of_mass((smooth - lung) * self._inside)

    def touches(self, pixels: np.ndarray) -> bool:
        """Whether any of these working voxels is in it, or next to it."""
        places = within(pixels - self._corner, self._inside.shape)
        return bool(ndimage.binary_dilation(self._inside)[*places.T].any())


@dataclass(frozen=True)
class Crowd:
    """A clicked nodule and those beside it, in working (slice, row, column).

    Attributes:
        middle: The clicked nodule's deepest voxel.
        others: (n, 3), all of the other nodules, with their edges.
        lung: The grey level around them.
    """

    middle: np.ndarray
    others: np.ndarray
    lung: float

    @classmethod
    def at(cls, crops: Crops, click: np.ndarray, outlined: np.ndarray | None) -> Self | None:
        """None unless the click is in a nodule with a neighbour that may have misled the model.

        Args:
            outlined: The (n, 3) voxels that the model has outlined for that click, if any.
        """
        room, rim = _ROOM / crops.spacing, _RIM / crops.spacing
        if outlined is None:
            low, high = click - 2 * room, click + 2 * room
        else:
            low, high = outlined.min(0) - rim, outlined.max(0) + rim
            if not _holds(outlined, np.rint(click)):
                low, high = np.minimum(low, click - room), np.maximum(high, click + room)
        corner, grey = crops.around(low, high)
        at = np.rint(click - corner).astype(int).clip(0, np.subtract(grey.shape, 1))
        grey = ndimage.gaussian_filter(grey, (0, 0.7, 0.7))
        edges = [level for level in map(crops.grey, _EDGES) if level < grey[*at]]
        if not edges or grey.min() >= edges[0]:
            return None
        blobs = _Blobs(grey > edges[0], crops.spacing)
        own, near = blobs.labels[*at], blobs.beside(blobs.labels[*at])
        middles = {number: blobs.middles[number - 1] + corner for number in near}
        near = [number for number in near if outlined is None or _holds(outlined, middles[number])]
        if not near:
            return None
        others = np.argwhere(blobs.with_rims(near)) + corner
        lung = float(np.median(grey[grey <= edges[0]]))
        return cls(blobs.middles[own - 1] + corner, others, lung)


class _Blobs:
    """Tissue, parted at its waists. Blobs are numbered from 1."""

    def __init__(self, tissue: np.ndarray, spacing: np.ndarray) -> None:
        self._spacing = spacing
        # A cavity makes no waist.
        filled = np.stack([ndimage.binary_fill_holes(plane) for plane in tissue])
        self._depth = ndimage.distance_transform_edt(filled, spacing)
        self.middles = _peaks(self._depth)
        self.labels = np.zeros(tissue.shape, np.int32)
        if len(self.middles) > 1:
            self.labels[*self.middles.T] = np.arange(1, len(self.middles) + 1)
            self.labels = watershed(-self._depth, self.labels, mask=filled)

    def beside(self, own: int) -> list[int]:
        """The nodules near this one, if it is a nodule."""
        if not own or not self._is_compact(own):
            return []
        distance = ndimage.distance_transform_edt(self.labels != own, self._spacing)
        near = np.unique(self.labels[distance <= _GAP + self._spacing.max() / 2]).tolist()
        return [number for number in near if number not in (0, own) and self._is_compact(number)]

    def with_rims(self, numbers: list[int]) -> np.ndarray:
        distance, nearest = ndimage.distance_transform_edt(
            self.labels == 0, self._spacing, return_indices=True
        )
        return np.isin(self.labels[*nearest], numbers) & (distance <= max(_RIM, *self._spacing))

    def _is_compact(self, number: int) -> bool:
        middle = self.middles[number - 1]
        radius = self._depth[*middle]
        core = np.argwhere((self.labels == number) & (self._depth >= radius / 2))
        is_whole = len(within(core - 1, np.subtract(self.labels.shape, 2).tolist())) == len(core)
        reach = np.linalg.norm((core - core.mean(0)) * self._spacing, axis=1).max()
        return bool(is_whole and reach <= _COMPACT * radius)


def _peaks(depth: np.ndarray) -> np.ndarray:
    """(n, 3): the peaks of a distance map that a waist parts from every higher one."""
    left = np.argwhere((depth == ndimage.maximum_filter(depth, 3)) & (depth >= _LEAST_RADIUS))
    left = left[np.argsort(-depth[*left.T], kind="stable")]
    peaks = left[:0]
    while len(left):
        pieces, _ = ndimage.label(depth > _WAIST * depth[*left[0]], _TOUCHING)
        own = pieces[*left[0]]
        if own not in pieces[*peaks.T]:
            peaks = np.concatenate([peaks, left[:1]])
        left = left[pieces[*left.T] != own]
    return peaks


def _holds(voxels: np.ndarray, voxel: np.ndarray) -> bool:
    return bool((voxels == voxel).all(1).any())


class Surroundings:
    """The tissue in and around an outline, which says how far to trust it."""

    def __init__(self, scan: Case, outline: Region) -> None:
        self._spacing = np.linalg.norm(scan.geometry.affine[:3, :3], axis=0)
        margins = np.ceil((_SHELL[1] + _BLUR) / self._spacing).astype(int).tolist()
        box = tuple(
            slice(max(side.start - margin, 0), min(side.stop + margin, length))
            for side, margin, length in zip(outline.box, margins, scan.volume_shape, strict=True)
        )
        self._values = scan.block(box)[0].astype(np.float32)
        self._inside = outline.within(box)
        core = np.quantile(self._values[self._inside], 0.75)
        # From 0 for a solid lesion to 1 for pure ground glass.
        self.faintness = float(np.clip((_SOLID_CORE - core) / (_SOLID_CORE - _FAINTEST_CORE), 0, 1))
        self.has_metal = bool(self._values.max() >= _METAL)

    @property
    def is_vessel(self) -> bool:
        """A vessel's outline is long, and the vessel goes on beyond it. A nodule ends."""
        places = np.argwhere(self._inside) * self._spacing
        covariance = np.cov(places.T, bias=True) + np.diag(self._spacing**2 / 12)
        short, middle, long = np.sqrt(5 * np.linalg.eigvalsh(covariance))
        if long < _ELONGATED * middle:
            return False
        distance = ndimage.distance_transform_edt(~self._inside, self._spacing)
        shell = (distance > _SHELL[0]) & (distance <= _SHELL[1])
        # What goes on is the tissue that is joined to the lesion, and at least half as dense.
        tissue = self._values.clip(-1000, _SOFT_TISSUE)
        smooth = ndimage.gaussian_filter(tissue, _BLUR / self._spacing)
        dense = smooth > (_LUNG + np.quantile(smooth[self._inside], 0.9)) / 2
        pieces, _ = ndimage.label(dense & (distance <= _SHELL[1]), _TOUCHING)
        beyond = np.count_nonzero(np.isin(pieces, pieces[self._inside & dense]) & shell)
        section = beyond * self._spacing.prod() / (_SHELL[1] - _SHELL[0])
        return bool(section > _CONTINUES * np.pi * short * middle and beyond < _WALL * shell.sum())
