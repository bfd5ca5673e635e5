"""Turning a mask file, however it was saved, into integer labels on its image's grid."""

import math
from pathlib import Path

import numpy as np

from diffoseg.data.alignment import align
from diffoseg.data.background import background_value, is_inverting, swapped, uninverted
from diffoseg.data.blank_image import refuse_cuts
from diffoseg.data.case import Case
from diffoseg.data.legends import (
    Legend,
    colour_labels,
    has_segments,
    palette_labels,
    segment_labels,
)
from diffoseg.data.options import MAX_LABEL, DataOptions
from diffoseg.data.structures.interpolation import interpolated_labels
from diffoseg.io import read_raster
from diffoseg.io.exif import as_shown
from diffoseg.io.geometry import Geometry
from diffoseg.io.raster import ANALYZE, Raster
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some, warn_of

MAX_CLASSES = 127
_NEAR_INTEGER = 0.01


def read_mask(path: Path, like: Case, options: DataOptions | None = None) -> np.ndarray:
    """Read any mask file as (*S) label values on the grid of `like`."""
    options = options or DataOptions()
    raster = read_raster(path)
    raster = raster if options.exif is False else as_shown(raster)
    warnings: list[DiffosegError] = []
    mask, _ = place_mask(raster, like.geometry, like.image.shape[1:], path, options, warnings)
    refuse_cuts(like, warnings)
    warn_of(warnings)
    # Where 255 is one class among several, a sample that holds only that class is not binary.
    if mask.max() == 1 and raster.values.max() == 255 and not raster.colour:
        in_use = {label for each in like.masks.values() for label in labels_in(each)}
        if 255 in in_use and 1 not in in_use:
            return mask * np.uint8(255)
    return mask


def place_mask(
    raster: Raster,
    geometry: Geometry,
    shape: tuple[int, ...],
    path: Path,
    options: DataOptions,
    warnings: list[DiffosegError],
) -> tuple[np.ndarray, Legend]:
    """The labels of `raster` as an array of `shape`, and the names that the file gives them."""
    labels, legend = mask_view(raster, geometry, shape, path, options, warnings)
    return np.ascontiguousarray(labels), legend


def mask_view(
    raster: Raster,
    geometry: Geometry,
    shape: tuple[int, ...],
    path: Path,
    options: DataOptions,
    warnings: list[DiffosegError],
) -> tuple[np.ndarray, Legend]:
    """As `place_mask`, but in the file's order in memory, which spares a copy."""
    is_slicers = any(tag.startswith("Segment") for tag in raster.tags)
    if is_slicers and not raster.values.any():  # Slicer saves one voxel, at no place in particular.
        return np.zeros(shape, np.uint8), {}
    target = geometry.file_grid(shape)
    values, legend = _one_channel(raster, path, options, warnings)
    background: float = 0
    # A mask that is cropped to its lesion has no telling border.
    if not (is_slicers or legend) and values.dtype.kind in "iuf":
        if values.size >= math.prod(target.shape):
            background = background_value(values, path, options, warnings)
        elif isinstance(options.background, int):
            background = options.background
    if options.threshold is None:
        labels = _integer_labels(swapped(values, background), path, None)
    else:
        labels = _integer_labels(values, path, options.threshold)
        labels = 1 - labels if background and background >= options.threshold else labels
    if ANALYZE in raster.tags and target.placed and options.align != "index":
        cause = "is Analyze 7.5, which has no orientation, so its place on the image is not known."
        fix = "Look at an overlay for swapped left and right, then pass --set data.align=index."
        raise DiffosegError(cause, fix, path)
    mode = "pad" if has_segments(raster) and options.align == "space" else options.align
    placed = align(labels[None], raster.grid, target, path, mode=mode, warnings=warnings)
    turned = geometry.from_file(placed)[0]
    return interpolated_labels(turned, geometry, raster.tags, path, warnings), legend


def labels_in(mask: np.ndarray) -> list[int]:
    """The labels other than 0, rising."""
    top = int(mask.max())
    return [1] * top if top <= 1 else np.unique(mask[mask > 0]).tolist()


def _one_channel(
    raster: Raster, path: Path, options: DataOptions, warnings: list[DiffosegError]
) -> tuple[np.ndarray, Legend]:
    if has_segments(raster):
        return segment_labels(raster, path, options, warnings)
    if is_inverting(raster) and not any(name.startswith("#") for name in options.legend):
        return uninverted(raster, path, options, warnings), {}
    if raster.palette is not None:
        return palette_labels(raster.values[0], raster.palette, path, options)
    if raster.colour:
        return colour_labels(raster.values, path, options)
    if len(raster.values) > 1 and not (raster.values == raster.values[0]).all():
        raise DiffosegError(
            f"has {len(raster.values)} channels, but a mask has one.",
            "Save one label per pixel, and one file per rater.",
            path,
        )
    is_black_and_white = raster.values.dtype == bool and raster.grid.picture
    return raster.values[0] * np.uint8(255) if is_black_and_white else raster.values[0], {}


def _integer_labels(values: np.ndarray, path: Path, threshold: float | None) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise DiffosegError(f"holds {values.dtype} values.", "Save integer labels.", path)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise DiffosegError("holds NaN or infinite values.", "Save background as 0.", path)
    if threshold is not None:
        # A file that is already 0 and 1 would vanish under a threshold meant for 0 to 255.
        return (values >= (min(threshold, 1) if values.max() <= 1 else threshold)).astype(np.uint8)
    if values.dtype.kind == "f":
        values = _rounded(values, path)
    low, top = (0 if values.dtype.kind in "bu" else values.min()), int(values.max())
    if low < 0 or top > MAX_LABEL:
        raise DiffosegError(
            f"holds values from {int(low)} to {top}, but labels run from 0 to {MAX_LABEL}.",
            "Save background as 0. If this is an image, name it with --set data.image=NAME.",
            path,
        )
    if top in (255, 65535):
        full = values == top
        if np.count_nonzero(full) == np.count_nonzero(values):
            return full.view(np.uint8)
    labels = values.astype(np.uint8 if top < 256 else np.uint16, copy=False)
    if top > 1:
        _refuse_grey(labels, path)
    return labels


def _rounded(values: np.ndarray, path: Path) -> np.ndarray:
    rounded = np.rint(values)
    # By slice, to spare two more copies of a large volume.
    for exact, whole in zip(values.T, rounded.T, strict=True):
        off = np.abs(exact - whole) > _NEAR_INTEGER
        if off.any():
            raise DiffosegError(
                f"holds fractions such as {exact[off][0]:.3g}, so it is probabilities or an "
                "interpolated mask, not integer labels.",
                "Save integer labels, resampling by nearest neighbour, or cut it with "
                "--set data.threshold=0.5.",
                path,
            )
    return rounded


def _refuse_grey(labels: np.ndarray, path: Path) -> None:
    found = labels_in(labels)
    if len(found) >= MAX_CLASSES or _looks_blurred(labels, found):
        raise DiffosegError(
            f"holds {len(found)} grey levels ({some(found, 5)}), so it is blurred, "
            "JPEG-compressed or not a mask.",
            f"Export it without smoothing, or cut it with --set data.threshold={found[-1] / 2:g}. "
            "If it is an image, name it with --set data.image=NAME.",
            path,
        )


def _looks_blurred(labels: np.ndarray, found: list[int]) -> bool:
    """Classes fill areas. The greys of a blur are strewn thinly along edges."""
    if len(found) < 3 or found[-1] < 32:
        return False
    solid = np.ones(labels.shape, bool)
    for axis in np.argsort(labels.shape)[-2:]:
        solid &= labels == np.roll(labels, 1, axis)
        solid &= labels == np.roll(labels, -1, axis)
    sizes = np.bincount(labels[labels > 0], minlength=found[-1] + 1)[found]
    cores = np.bincount(labels[solid & (labels > 0)], minlength=found[-1] + 1)[found]
    return bool(np.mean(cores < 0.05 * sizes) > 0.5)
