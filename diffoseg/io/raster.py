"""What every file format is read into, and the checks that all of them share."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diffoseg.io.geometry import Grid, bare_grid
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import Problems

_CHUNK = 2**18
# Eight times a CT of 512 x 512 x 1000.
MAX_VALUES = 2**31
# The tag of a file in Analyze 7.5, which does not say how its axes lie.
ANALYZE = "Analyze"
# After swapping rows and columns, which 5 to 8 do: whether the rows and the columns are reversed.
_REVERSED = {2: (0, 1), 3: (1, 1), 4: (1, 0), 5: (0, 0), 6: (0, 1), 7: (1, 1), 8: (1, 0)}


@dataclass(frozen=True)
class Raster:
    """A file's pixels on its own grid.

    Attributes:
        values: (C, i, j, k).
        colour: The channels are grey or RGB, perhaps followed by alpha.
        palette: (n, 3) colours, where `values` are positions in it.
        tags: The header's text fields.
        white_is_zero: Viewers show `values` inverted.
        orientation: The EXIF orientation, from 1 to 8, which has not been applied.
        warnings: What the user should know about how the file was read.
    """

    values: np.ndarray
    grid: Grid
    colour: bool = False
    palette: np.ndarray | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    white_is_zero: bool = False
    orientation: int = 1
    warnings: tuple[DiffosegError, ...] = ()


class Format(NamedTuple):
    """`read_grid` needs only the header. Without it, a file is read whole to learn its grid."""

    name: str
    suffixes: tuple[str, ...]
    read: Callable[..., Raster]
    read_grid: Callable[[Path], Grid] | None = None


def bare_raster(
    values: np.ndarray, spacing: tuple[float, ...] | None = None, *, picture: bool = False
) -> Raster:
    """The raster of a (C, [slice,] row, column) array that has no position in space."""
    grid = bare_grid(values.shape[1:], spacing, picture=picture)
    volume = values[:, None] if values.ndim == 3 else values
    return Raster(volume.transpose(0, 3, 2, 1), grid)


def check_size(shape: Sequence[int], path: Path | None = None) -> None:
    """Refuse an image from its header, before any memory is set aside for it."""
    size = " x ".join(str(side) for side in shape)
    if min(shape, default=0) < 1:
        raise DiffosegError(f"holds no pixels (its size is {size}).", "Export it again.", path)
    if math.prod(int(side) for side in shape) > MAX_VALUES:
        raise DiffosegError(
            f"is too large: {size} is over the limit of {MAX_VALUES:,} values.",
            "Crop it or resample it.",
            path,
        )


def checked_affine(affine: np.ndarray, path: Path) -> np.ndarray:
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise DiffosegError(
            "its header has no usable spacing or direction.",
            "Export it again with its geometry.",
            path,
        )
    return affine


@contextmanager
def about(path: Path, warnings: list[DiffosegError] | None = None) -> Iterator[None]:
    """Name `path` in the errors and new `warnings` that name no file. `decoding` does so too."""
    known = len(warnings or ())
    try:
        yield
    except DiffosegError as error:
        raise _about(error, path) from error.__cause__
    if warnings:
        warnings[known:] = [_about(each, path) for each in warnings[known:]]


def _about(error: DiffosegError, path: Path) -> DiffosegError:
    is_whole = error.path is not None or isinstance(error, Problems)
    return error if is_whole else type(error)(error.cause, error.fix, path)


@contextmanager
def decoding(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a library raises on a damaged file into an error that names the file."""
    try:
        yield
    except DiffosegError as error:
        raise _about(error, path) from error.__cause__
    except FileNotFoundError as error:
        raise DiffosegError("no such file.", "Restore it, or correct its path.", path) from error
    except PermissionError as error:
        raise DiffosegError("may not be read.", "Check its permissions.", path) from error
    except MemoryError as error:
        raise DiffosegError("does not fit in memory.", "Crop it or resample it.", path) from error
    except Exception as error:
        detail = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        raise DiffosegError(
            f"is truncated, damaged or not {kind} ({detail[:160]}).",
            "Copy, download or export it again.",
            path,
        ) from error


def read_into(array: np.ndarray, stream: BufferedIOBase) -> None:
    # In pieces, since gzip would otherwise hold a second copy of the volume.
    buffer = array.view(np.uint8)
    for start in range(0, len(buffer), _CHUNK):
        piece = buffer[start : start + _CHUNK]
        if stream.readinto(piece.data) < len(piece):
            raise EOFError("the pixels end early")
    stream.read(1)  # Reaching the end makes gzip verify its checksum.


def turned(pixels: np.ndarray, orientation: int, rows: int, columns: int) -> np.ndarray:
    """`rows` and `columns` are axes of `pixels`."""
    if orientation > 4:
        pixels = pixels.swapaxes(rows, columns)
    reverse = zip((rows, columns), _REVERSED.get(orientation, (0, 0)), strict=True)
    return np.flip(pixels, tuple(axis for axis, is_reversed in reverse if is_reversed))


def as_shown(raster: Raster) -> Raster:
    if raster.orientation == 1:
        return raster
    pages = turned(raster.values.transpose(0, 3, 2, 1), raster.orientation, 2, 3)
    shown = bare_raster(pages[:, 0] if raster.grid.ndim == 2 else pages, picture=True)
    return replace(raster, values=shown.values, grid=shown.grid, orientation=1)
