"""PNG, TIFF, JPEG and BMP: pixels with no position in space."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image, ImageSequence

from diffoseg.data.formats.raster import Raster, bare_raster, check_size, decoding
from diffoseg.errors import DiffosegError

# Pillow knows formats that start other programs, so it is told which to try.
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF")
MAX_PICTURE_PIXELS = 2**26


def read_picture(path: Path) -> Raster:
    with decoding(path, "a picture"), _open(path) as picture:
        palette = None
        if picture.mode == "P":
            palette = np.zeros((256, 3), np.uint8)
            listed = np.reshape(picture.getpalette() or [], (-1, 3))
            palette[: len(listed)] = listed
        pixels = np.array(picture.convert("RGB") if picture.mode == "CMYK" else picture)
    if pixels.ndim == 2 and palette is None:
        return bare_raster(pixels[None], picture=True)
    raster = bare_raster(np.atleast_3d(pixels).transpose(2, 0, 1), picture=True)
    return replace(raster, colour=palette is None, palette=palette)


def _open(path: Path) -> Image.Image:
    too_large = DiffosegError(
        f"is too large: the limit for a picture is {MAX_PICTURE_PIXELS:,} pixels.",
        "Crop it, or save it as TIFF or NIfTI.",
        path,
    )
    try:
        picture = Image.open(path, formats=_FORMATS)
    except Image.DecompressionBombError:
        raise too_large from None
    if picture.width * picture.height > MAX_PICTURE_PIXELS:
        picture.close()
        raise too_large
    return picture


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
            with _open(path) as picture:
                pixels = np.stack([np.array(frame) for frame in ImageSequence.Iterator(picture)])
        pixels = pixels.reshape(shape)
        palette = None if page.colormap is None else (page.colormap.T >> 8).astype(np.uint8)
        colour = page.photometric == tifffile.PHOTOMETRIC.RGB or page.compression == 7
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
