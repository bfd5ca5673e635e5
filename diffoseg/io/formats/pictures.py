"""PNG, TIFF, JPEG, BMP and GIF: pixels with no position in space."""

import io
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageSequence
from PIL.PngImagePlugin import PngInfo

from diffoseg.io.raster import Format, Raster, bare_raster, check_size, decoding, turned
from diffoseg.utils.errors import DiffosegError

# Pillow knows formats that start other programs, so it is told which to try.
_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF")
MAX_PICTURE_PIXELS = 2**26
_TINY_BYTES = 128


def _read_picture(path: Path) -> Raster:
    with decoding(path, "a picture"), path.open("rb") as file:
        start = file.read(_TINY_BYTES)
        if len(start) < _TINY_BYTES:
            pixels, palette, orientation = _decode_tiny(start)
            pixels = pixels.copy()
        else:
            pixels, palette, orientation = _decode(file)
    raster = bare_raster(np.atleast_3d(pixels).transpose(2, 0, 1), picture=True)
    return replace(raster, colour=pixels.ndim == 3, palette=palette, orientation=orientation)


@lru_cache(maxsize=4)
def _decode_tiny(content: bytes) -> tuple[np.ndarray, np.ndarray | None, int]:
    """Empty masks are all the same few bytes, and over a third of LIDC's files."""
    return _decode(io.BytesIO(content))


def _decode(file: BinaryIO) -> tuple[np.ndarray, np.ndarray | None, int]:
    with _open(file) as picture:
        palette = None
        if picture.mode == "P":
            palette = np.zeros((256, 3), np.uint8)
            listed = np.reshape(picture.getpalette() or [], (-1, 3))
            palette[: len(listed)] = listed
        if picture.format == "GIF":
            if getattr(picture, "is_animated", False):
                raise ValueError("it has several frames: save a stack as TIFF")
            # GIF writers deal the palette out afresh, so only an inverting one says anything.
            if palette is not None and not (palette[0] == 255).all():
                return np.array(picture.convert("RGBA")), None, 1
        pixels = np.array(picture.convert("RGB") if picture.mode == "CMYK" else picture)
        orientation = (
            picture.getexif().get(ExifTags.Base.Orientation) if "exif" in picture.info else 1
        )
        return pixels, palette, _valid(orientation)


def _valid(orientation: object) -> int:
    return int(orientation) if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _open(file: BinaryIO | Path) -> Image.Image:
    with suppress(Image.DecompressionBombError):
        try:
            picture = Image.open(file, formats=_PILLOW_FORMATS)
        except Image.UnidentifiedImageError:
            raise ValueError("no PNG, JPEG, BMP, GIF or TIFF header") from None
        if picture.width * picture.height <= MAX_PICTURE_PIXELS:
            return picture
        picture.close()
    cause = f"is too large: the limit for a picture is {MAX_PICTURE_PIXELS:,} pixels."
    raise DiffosegError(cause, "Crop it, or save it as NIfTI.")


def _read_tiff(path: Path) -> Raster:
    """Pages are slices, unless the file calls them channels."""
    import tifffile

    with decoding(path, "TIFF"), tifffile.TiffFile(path) as file:
        series, page, kinds = file.series[0], file.pages.first, tifffile.PHOTOMETRIC
        shape, axes = tuple(series.shape), series.axes
        if len(file.series) > 1 and all(each.shape == shape for each in file.series):
            shape, axes = (len(file.series), *shape), "Z" + axes  # Saved page by page.
        check_size(shape, path)
        white_is_zero = page.photometric == kinds.MINISWHITE
        orientation = _valid(page.tags.valueof("Orientation"))
        if page.compression in tifffile.TIFF.DECOMPRESSORS:
            pixels = series.asarray() if shape == series.shape else file.asarray(key=slice(None))
        else:  # tifffile needs a large extra package for LZW and JPEG.
            with _open(path) as picture:
                pixels = np.stack([np.array(frame) for frame in ImageSequence.Iterator(picture)])
                # Pillow gives what a viewer shows, and tifffile what is stored. 6 and 8 undo
                # each other, and every other orientation undoes itself.
                pixels = turned(pixels, {6: 8, 8: 6}.get(orientation, orientation), 1, 2)
                pixels = ~pixels if white_is_zero and picture.mode in ("1", "L") else pixels
        pixels = pixels.reshape(shape)
        palette = None if page.colormap is None else (page.colormap.T >> 8).astype(np.uint8)
        has_alpha = page.samplesperpixel == 2 and any(page.extrasamples)
        colour = has_alpha or page.photometric in (kinds.RGB, kinds.YCBCR)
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
    return replace(
        raster, colour=colour, palette=palette, white_is_zero=white_is_zero, orientation=orientation
    )


def write_png(path: Path, pixels: np.ndarray, description: str = "") -> None:
    texts = PngInfo()
    if description:
        texts.add_text("Description", description)
    picture = Image.fromarray(np.ascontiguousarray(pixels))
    picture.save(path, format="PNG", compress_level=1, pnginfo=texts)


def write_tiff(path: Path, pixels: np.ndarray, description: str = "") -> None:
    """Write (C, slice, row, column), leaving out the first two axes where they have length one."""
    import tifffile

    axes = "C" * (pixels.shape[0] > 1) + "Z" * (pixels.shape[1] > 1) + "YX"
    tifffile.imwrite(
        path,
        pixels.reshape([pixels.shape["CZYX".index(axis)] for axis in axes]),
        photometric="minisblack",
        metadata={"axes": axes},
        software=description or None,
        compression="zlib",
        compressionargs={"level": 1},
    )


FORMATS = [
    Format("picture", (".png", ".jpg", ".jpeg", ".bmp", ".gif"), _read_picture),
    Format("TIFF", (".tif", ".tiff"), _read_tiff),
]
