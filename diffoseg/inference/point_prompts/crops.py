"""Cutting crops from a scan as the training crops were cut, and putting masks back."""

from collections.abc import Sequence

import numpy as np

from diffoseg.bundle.spec import ModelSpec
from diffoseg.data.case import Case
from diffoseg.transforms.intensity import on_lidc_scale
from diffoseg.transforms.resampling import Box
from diffoseg.utils.errors import DiffosegError

Centre = tuple[int, int]

# In millimetres: what LIDC's scans have, and what a scan outside that is brought to.
_LIDC_PIXELS, _USUAL_PIXEL = (0.45, 1.0), 0.7
_THINNEST_SLICE, _USUAL_SLICE = 0.59, 1.25
_SQUARE = 1.05
# In Hounsfield units. Scanners fill the corners outside their field of view with -1500 or less.
_AIR, _PADDING_BELOW, _DENSEST_LUNG = -1024, -1400, -400
_LEAST_AIR = 0.01


class Crops:
    """A scan on the working grid: its own axes, and its own voxels unless LIDC has none like them.

    The grid does not depend on the point, so that two clicks on one nodule see the same pixels.

    Attributes:
        spacing: Millimetres per working (slice, row, column).
        slices: How many working slices the scan has.
    """

    def __init__(self, scan: Case, spec: ModelSpec) -> None:
        self._image = scan.image if scan.image.ndim == 4 else scan.image[:, None]
        self._lidc = spec.fingerprint.lidc
        self._size = np.array(spec.fingerprint.largest_shape[-2:])
        own = np.linalg.norm(scan.geometry.affine[:3, :3], axis=0)
        if self._lidc:
            _check_hounsfield(scan)
        self.spacing = _like_lidc(own) if self._lidc else own
        self._ratios = self.spacing / own
        self.slices = int(np.ceil(self._image.shape[1] / self._ratios[0]))

    def working_index(self, index: np.ndarray) -> np.ndarray:
        return (index + 0.5) / self._ratios - 0.5

    def corner(self, centre: Centre) -> np.ndarray:
        """The working (row, column) of a crop's first pixel."""
        return centre - self._size // 2

    def cut(self, slices: range, centre: Centre) -> np.ndarray:
        """(C, slices, rows, columns) on the training files' scale. The scan's edge repeats."""
        starts, sizes = (slices.start, *self.corner(centre)), (len(slices), *self._size)
        box, weights = zip(
            *(
                _interpolation((start + np.arange(size) + 0.5) * ratio - 0.5, ratio, length)
                for start, size, ratio, length in zip(
                    starts, sizes, self._ratios, self._image.shape[1:], strict=True
                )
            ),
            strict=True,
        )
        block = self._image[:, *box].astype(np.float32)
        if not self._lidc:
            return _resampled(block, weights)
        # Padding would become the crop's black, and squeeze the lung into a few greys.
        block[block < _PADDING_BELOW] = _AIR
        return np.floor(on_lidc_scale(np.rint(_resampled(block, weights))) + 0.5)

    def cut_mask(self, mask: np.ndarray, slices: range, centre: Centre) -> np.ndarray:
        """The same box of a (slice, row, column) mask, by nearest voxel and empty outside."""
        starts, sizes = (slices.start, *self.corner(centre)), (len(slices), *self._size)
        for axis, (start, size, ratio) in enumerate(zip(starts, sizes, self._ratios, strict=True)):
            voxels = np.floor((start + np.arange(size) + 0.5) * ratio).astype(int)
            outside = (voxels < 0) | (voxels >= mask.shape[axis])
            mask = mask.take(voxels, axis, mode="clip")
            mask.swapaxes(0, axis)[outside] = 0
        return mask

    def on_scan(self, masks: np.ndarray, start: Sequence[int]) -> tuple[Box, np.ndarray]:
        """Working (N, *S) classes that begin at `start` -> a box of the scan, and them in it."""
        padded = np.pad(masks, [(0, 0), (1, 1), (1, 1), (1, 1)])
        box, used, weights = [], [], []
        for first, size, ratio, length in zip(
            start, masks.shape[1:], self._ratios, self._image.shape[1:], strict=True
        ):
            low = int(np.clip(np.floor(first * ratio), 0, length - 1))
            high = int(np.clip(np.ceil((first + size) * ratio), low + 1, length))
            places = (np.arange(low, high) + 0.5) / ratio + 0.5 - first
            part, matrix = _interpolation(places, 1 / ratio, size + 2)
            box.append(slice(low, high))
            used.append(part)
            weights.append(matrix)
        placed = np.zeros((len(masks), *(len(matrix) for matrix in weights)), np.uint8)
        for label in range(1, masks.max() + 1):
            placed[_resampled(padded[:, *used] == label, weights) >= 0.5] = label
        return tuple(box), placed


def _like_lidc(spacing: np.ndarray) -> np.ndarray:
    step, plane = spacing[0], spacing[1:]
    low, high = _LIDC_PIXELS
    familiar = low <= plane.min() and plane.max() <= min(high, _SQUARE * plane.min()) + 1e-4
    # Very thin slices are noisier than any that the model has seen, so neighbours are averaged.
    merged = step * round(_USUAL_SLICE / step) if step < _THINNEST_SLICE else step
    return np.array([merged, *(plane if familiar else [_USUAL_PIXEL] * 2)])


def _interpolation(places: np.ndarray, width: float, length: int) -> tuple[slice, np.ndarray]:
    """Part of an axis, and the matrix that reads it at `places`, averaging over `width`."""
    places, width = np.clip(places, 0, length - 1), max(width, 1)
    first = max(int(np.floor(places[0] - width)) + 1, 0)
    stop = min(int(np.ceil(places[-1] + width)), length)
    weights = np.maximum(1 - np.abs(places[:, None] - np.arange(first, stop)) / width, 0)
    return slice(first, stop), (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _resampled(values: np.ndarray, weights: Sequence[np.ndarray]) -> np.ndarray:
    for matrix in weights:
        values = np.tensordot(values, matrix, (1, 1))
    return values


def _check_hounsfield(scan: Case) -> None:
    """Each crop is rescaled, which would hide that a scan is MR, a mask, or already windowed."""
    values = scan.image.flat[:: 1 + 2 * (scan.image.size // 200_000)]
    values = values[values >= _PADDING_BELOW]
    if np.count_nonzero(values < _DENSEST_LUNG) <= _LEAST_AIR * len(values):
        raise DiffosegError(
            f"is not a CT of the lung in Hounsfield units: its values run from "
            f"{scan.image.min():.4g} to {scan.image.max():.4g}, and hardly any are those of "
            f"air or lung ({_AIR} to {_DENSEST_LUNG}).",
            "Give the original DICOM series, or export it without windowing or normalising.",
            scan.path,
        )
