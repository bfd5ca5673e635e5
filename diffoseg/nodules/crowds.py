"""Nodules that touch, or nearly do, told apart by the scan's densities alone."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage
from skimage.segmentation import watershed

from diffoseg.nodules.sections import Lesion
from diffoseg.transforms.lesion_crops import Crops, within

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
    def at(cls, crops: Crops, click: np.ndarray, outlined: Lesion | None) -> Self | None:
        """None unless the click is in a nodule with a neighbour that may have misled the model."""
        room, rim = _ROOM / crops.spacing, _RIM / crops.spacing
        if outlined is None:
            low, high = click - 2 * room, click + 2 * room
        else:
            low, high = outlined.pixels.min(0) - rim, outlined.pixels.max(0) + rim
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
        return cls(
            blobs.middles[own - 1] + corner,
            np.argwhere(blobs.with_rims(near)) + corner,
            float(np.median(grey[grey <= edges[0]])),
        )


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


def _holds(lesion: Lesion, voxel: np.ndarray) -> bool:
    return bool((lesion.pixels == voxel).all(1).any())
