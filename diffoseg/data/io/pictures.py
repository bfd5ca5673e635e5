"""PNG, TIFF, JPEG and BMP: pixels with no position in space."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
import tifffile
from PIL import Image, ImageSequence

from diffoseg.data.io.raster import Raster, bare_raster, check_size, decoding
from diffoseg.utils.errors import DiffosegError

# Pillow knows formats that start other programs, so it is told which to try.
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF")
MAX_PICTURE_PIXELS = 2**26
_TINY_BYTES = 128
_COLOUR_TIFF = (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)


def read_picture(path: Path) -> Raster:
    with decoding(path, "a picture"), _within_limit(path), path.open("rb") as file:
        start = file.read(_TINY_BYTES)
        if len(start) < _TINY_BYTES:
            pixels, palette = _decode_tiny(start)
            pixels = pixels.copy()
        else:
            pixels, palette = _decode(file)
    if pixels.ndim == 2 and palette is None:
        return bare_raster(pixels[None], picture=True)
    raster = bare_raster(np.atleast_3d(pixels).transpose(2, 0, 1), picture=True)
    return replace(raster, colour=palette is None, palette=palette)


@lru_cache(maxsize=4)
def _decode_tiny(content: bytes) -> tuple[np.ndarray, np.ndarray | None]:
    """Empty masks are all the same few bytes, and over a third of LIDC's files."""
    return _decode(io.BytesIO(content))


def _decode(file: BinaryIO) -> tuple[np.ndarray, np.ndarray | None]:
    with _open(file) as picture:
        palette = None
        if picture.mode == "P":
            palette = np.zeros((256, 3), np.uint8)
            listed = np.reshape(picture.getpalette() or [], (-1, 3))
            palette[: len(listed)] = listed
        return np.array(picture.convert("RGB") if picture.mode == "CMYK" else picture), palette


def _open(file: BinaryIO | Path) -> Image.Image:
    try:
        picture = Image.open(file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError("no PNG, JPEG, BMP or TIFF header") from None
    if picture.width * picture.height > MAX_PICTURE_PIXELS:
        picture.close()
        raise Image.DecompressionBombError
    return picture


@contextmanager
def _within_limit(path: Path) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise DiffosegError(
            f"is too large: the limit for a picture is {MAX_PICTURE_PIXELS:,} pixels.",
            "Crop it, or save it as NIfTI.",
            path,
        ) from None


def read_tiff(path: Path) -> Raster:
    """Pages are slices, unless the file calls them channels."""
    with decoding(path, "TIFF"), tifffile.TiffFile(path) as file:
        series, page = file.series[0], file.pages.first
        shape, axes = tuple(series.shape), series.axes
        if len(file.series) > 1 and all(each.shape == shape for each in file.series):
            shape, axes = (len(file.series), *shape), "Z" + axes  # Saved page by page.
        check_size(shape, path)
        if page.compression in tifffile.TIFF.DECOMPRESSORS:
            pixels = series.asarray() if shape == series.shape else file.asarray(key=slice(None))
        else:  # tifffile needs a large extra package for LZW and JPEG.
            with _within_limit(path), _open(path) as picture:
                pixels = np.stack([np.array(frame) for frame in ImageSequence.Iterator(picture)])
        pixels = pixels.reshape(shape)
        palette = None if page.colormap is None else (page.colormap.T >> 8).astype(np.uint8)
        has_alpha = page.samplesperpixel == 2 and any(page.extrasamples)
        colour = has_alpha or page.photometric in _COLOUR_TIFF
    channels = [index for index, axis in enumerate(axes) if axis in "CS"]
    space = [index for index, axis in enumerate(axes) if axis not in "CS"]
    sides = [shape[index] for index in space if shape[index] > 1 or axes[index] in "YX"]
    if len(sides) > 3:
        raise DiffosegError(
            f"has the axes {axes}, more than three of space and one of channels.",
            "Save one time point per case.",
            path,
        )
    raster = bare_raster(pixels.transpose(*channels, *space).reshape(-1, *sides), picture=True)
    return replace(raster, colour=colour, palette=palette)


def write_png(path: Path, pixels: np.ndarray) -> None:
    Image.fromarray(np.ascontiguousarray(pixels)).save(path, format="PNG", compress_level=1)


def write_tiff(path: Path, pixels: np.ndarray) -> None:
    """Write (C, slice, row, column), leaving out the first two axes where they have length one."""
    axes = "C" * (pixels.shape[0] > 1) + "Z" * (pixels.shape[1] > 1) + "YX"
    tifffile.imwrite(
        path,
        pixels.reshape([pixels.shape["CZYX".index(axis)] for axis in axes]),
        photometric="minisblack",
        metadata={"axes": axes},
        compression="zlib",
        compressionargs={"level": 1},
    )
