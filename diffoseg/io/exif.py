"""The EXIF orientation, by which viewers turn or mirror a stored picture."""

from dataclasses import replace

import numpy as np

from diffoseg.io.raster import Raster, bare_raster

TAG = 274
# After swapping rows and columns, which 5 to 8 do: whether the rows and the columns are reversed.
_REVERSED = {2: (0, 1), 3: (1, 1), 4: (1, 0), 5: (0, 0), 6: (0, 1), 7: (1, 1), 8: (1, 0)}


def valid(orientation: object) -> int:
    return int(orientation) if isinstance(orientation, int) and orientation in _REVERSED else 1


def turn(pixels: np.ndarray, orientation: int, rows: int, columns: int) -> np.ndarray:
    """`rows` and `columns` are axes of `pixels`."""
    if orientation > 4:
        pixels = pixels.swapaxes(rows, columns)
    reverse = zip((rows, columns), _REVERSED.get(orientation, (0, 0)), strict=True)
    return np.flip(pixels, tuple(axis for axis, is_reversed in reverse if is_reversed))


def inverse(orientation: int) -> int:
    return {6: 8, 8: 6}.get(orientation, orientation)


def as_shown(raster: Raster) -> Raster:
    if raster.orientation == 1:
        return raster
    pages = turn(raster.values.transpose(0, 3, 2, 1), raster.orientation, 2, 3)
    turned = bare_raster(pages[:, 0] if raster.grid.ndim == 2 else pages, picture=True)
    return replace(raster, values=turned.values, grid=turned.grid, orientation=1)
