"""Writing results on the grid, and in the orientation, that the input file had."""

from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from diffoseg.io.formats.nifti import write_nifti
from diffoseg.io.formats.pictures import write_png, write_tiff
from diffoseg.io.geometry import Geometry
from diffoseg.io.model_made import header_mark
from diffoseg.utils.files import atomic


def write_mask(
    stem: Path, mask: np.ndarray, geometry: Geometry, *, model_made: bool = False
) -> Path:
    """Write (*S) label values as `.nii.gz`, or for a picture `.png` (`.tif` for a stack).

    Args:
        model_made: Say in the header that no person drew it, so that it never passes for a rater's.
    """
    labels = np.asarray(mask)
    description = header_mark(labels) if model_made else ""
    dtype = np.uint8 if labels.max() < 256 else np.uint16
    if labels.ndim == 2 and geometry.file_grid(labels.shape).picture:
        path = stem.with_name(f"{stem.name}.png")
        with atomic(path) as scratch:
            write_png(scratch, labels.astype(dtype, copy=False), description)
        return path
    return _write(stem, labels[None], geometry, dtype, description)


def write_map(stem: Path, values: np.ndarray, geometry: Geometry) -> Path:
    """Write (*S) or (K, *S) as float32 `.nii.gz` with K last, or for a picture `.tif`."""
    array = np.asarray(values)
    channels = array[None] if array.ndim == len(geometry.spacing) else array
    return _write(stem, channels, geometry, np.float32)


def write_volume(
    stem: Path, channels: np.ndarray, geometry: Geometry, dtype: DTypeLike, description: str = ""
) -> Path:
    """Write (C, *S) as `.nii.gz`, whatever the input's format was."""
    grid = geometry.file_grid(channels.shape[1:])
    values = geometry.to_file(channels)
    if values.shape[1:] != grid.shape:
        raise ValueError(f"an array of {channels.shape[1:]} does not fill a grid of {grid.shape}")
    path = stem.with_name(f"{stem.name}.nii.gz")
    with atomic(path) as scratch:
        write_nifti(scratch, values, grid, dtype, description)
    return path


def _write(
    stem: Path, channels: np.ndarray, geometry: Geometry, dtype: DTypeLike, description: str = ""
) -> Path:
    if not geometry.file_grid(channels.shape[1:]).picture:
        return write_volume(stem, channels, geometry, dtype, description)
    path = stem.with_name(f"{stem.name}.tif")
    pages = geometry.to_file(channels).transpose(0, 3, 2, 1)
    with atomic(path) as scratch:
        write_tiff(scratch, pages.astype(dtype, copy=False), description)
    return path
