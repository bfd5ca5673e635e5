"""Which value of a mask file is background. The mask's border is the evidence."""

from pathlib import Path

import numpy as np

from diffoseg.data.options import DataOptions
from diffoseg.io.raster import Raster
from diffoseg.utils.errors import DiffosegError

_WHITE = (255, 65535)
# The shares of the border from which a value counts as filling it, and as covering most of it.
_FILLS, _MOST = 0.9, 0.75


def border_of(values: np.ndarray) -> np.ndarray:
    """The edge pixels of every slice."""
    axes = sorted(range(values.ndim), key=values.shape.__getitem__)[-2:]
    edges = (values[(slice(None),) * axis + (end,)] for axis in axes for end in (0, -1))
    return np.concatenate([edge.ravel() for edge in edges])


def is_inverting(raster: Raster) -> bool:
    """Whether viewers show 0 as white and the highest value as black, as ImageJ does by default."""
    if raster.palette is None:
        return raster.white_is_zero and raster.values.dtype.kind in "bu"
    if not (raster.palette[0] == 255).all():
        return False
    used = np.unique(raster.values).astype(int)
    is_ramp = (raster.palette[:256] == np.arange(255, -1, -1)[: len(raster.palette), None]).all()
    return bool(is_ramp or (len(used[used > 0]) <= 1 and not raster.palette[used[used > 0]].any()))


def uninverted(
    raster: Raster, path: Path, options: DataOptions, warnings: list[DiffosegError]
) -> np.ndarray:
    """Either the stored values or those shown: some programs mean the one and some the other."""
    stored = raster.values[0]
    if raster.palette is not None:
        shown = raster.palette[stored.astype(int), 0]
        stored = 255 - shown
    else:
        stored = stored * np.uint8(255) if stored.dtype == bool else stored
        shown = ~stored
    if isinstance(options.background, int):
        return shown
    border = border_of(stored)
    if np.mean(border == 0) >= _MOST:
        return stored
    white = np.iinfo(stored.dtype).max
    fix = f"Pass --set data.background=0 if black is background, or {white} if white is."
    cause = "shows 0 as white"
    if np.mean(border == white) < _MOST:
        cause += ", and neither black nor white fills its border, so either may be the lesion."
        raise DiffosegError(cause, fix, path)
    if options.background is None:
        cause += ", but black fills its border, so black is read as background."
        warnings.append(DiffosegError(cause, fix, path))
    return shown


def background_value(
    values: np.ndarray, path: Path, options: DataOptions, warnings: list[DiffosegError]
) -> float:
    """The value that is background in a mask that covers its whole image."""
    if options.background == 0:
        return 0
    border, given = border_of(values), options.background
    if options.threshold is None:
        border = np.rint(border) if border.dtype.kind == "f" else border
    if not (border.any() or isinstance(given, int)):
        return 0
    found, counts = np.unique(border, return_counts=True)
    usual, share = found[counts.argmax()].item(), counts.max() / len(border)
    if given == "border":
        return usual
    if options.threshold is not None:  # JPEG leaves no one value along the border.
        share = np.mean((border >= options.threshold) == (usual >= options.threshold))
    if usual != (given or 0) and share >= (_MOST if usual in _WHITE else _FILLS):
        fix = (
            "If that is the background, pass --set data.background=border, which lets each file's "
            f"border decide, or data.background={usual:g} if all masks are so. "
            + ("If not, ignore this." if given else "If not, pass --set data.background=0.")
        )
        if options.threshold is not None and usual < options.threshold:
            return given or 0
        if given is None and values.min() < values.max():
            shade = "is white" if usual in _WHITE else f"has {usual:g}"
            raise DiffosegError(f"{shade} along its border, and something else inside.", fix, path)
        warnings.append(
            DiffosegError(f"has {usual:g} along its border, read as a structure.", fix, path)
        )
    return given or 0


def swapped(values: np.ndarray, background: float) -> np.ndarray:
    """`background` as 0, and 0 as `background`."""
    if not background:
        return values
    result = values.astype(np.result_type(values, np.min_scalar_type(background)))
    result[values == background], result[values == 0] = 0, background
    return result
