"""Putting a mask on its image's grid. Pixels are turned and padded, never resampled."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from diffoseg.data.geometry import Grid
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError

# How far, in pixels, a corner may lie off the image's grid. Headers round their numbers.
_TOLERANCE = 0.1
_EXPORT = "Export it on the image's grid."


def align(
    values: np.ndarray, grid: Grid, target: Grid, path: Path, *, mode: str, may_pad: bool = True
) -> np.ndarray:
    """Move (C, i, j, k) `values` from `grid` to `target`.

    Args:
        mode: The `data.align` setting.
        may_pad: Whether `values` may cover only a part of `target`.
    """
    if grid is target:
        return values
    try:
        return _align(values, grid, target, path, mode, may_pad)
    except DiffosegError:
        # A mask that was drawn on this very image carries the grid that its program gave the image.
        for reading in target.readings:
            with suppress(DiffosegError):
                placed = _align(values, grid, reading, path, mode, may_pad)
                return placed if reading.slices is None else placed[..., reading.slices]
        raise


def _align(
    values: np.ndarray, grid: Grid, target: Grid, path: Path, mode: str, may_pad: bool
) -> np.ndarray:
    if mode == "index" or not (grid.placed and (target.placed or _turned_copy(grid, target))):
        if grid.shape != target.shape:
            raise _size_error(grid, target, path)
        nifti = grid.header is not None or target.header is not None
        if nifti and grid.picture != target.picture and grid.shape[0] == grid.shape[1]:
            _warn_of_unchecked_axes()
        return values
    mapping = _index_mapping(grid, target)
    steps = np.rint(mapping[:, :3]).astype(int)
    offset = np.rint(mapping[:, 3]).astype(int)
    last = np.array(grid.shape) - 1
    drift = np.abs(mapping[:, :3] - steps) @ last + np.abs(mapping[:, 3] - offset)
    if drift.max() > _TOLERANCE or not np.array_equal(steps @ steps.T, np.eye(3)):
        raise _placement_error(grid, target, path)
    axes = np.abs(steps).argmax(axis=1)
    turned = values.transpose(0, *(axes + 1))[:, *(slice(None, None, s) for s in steps.sum(axis=1))]
    start = np.minimum(offset, offset + steps @ last)
    stop = start + turned.shape[1:]
    if turned.shape[1:] == target.shape:
        if start.any():
            raise _placement_error(grid, target, path)
        return turned
    if not may_pad or start.min() < 0 or (stop > target.shape).any():
        raise _size_error(grid, target, path)
    if mode != "pad" and np.array_equal(steps, np.eye(3)) and not offset.any():
        # The image's header over other pixels is more often a wrong file than a crop.
        hint = " If it is a crop from the image's first corner, pass --set data.align=pad."
        raise _size_error(grid, target, path, hint)
    padded = np.zeros((len(values), *target.shape[::-1]), values.dtype).transpose(0, 3, 2, 1)
    padded[:, *map(slice, start, stop)] = turned
    return padded


def _turned_copy(grid: Grid, target: Grid) -> bool:
    """Whether `grid` covers a file with no position exactly, along other axes than that file's.

    That is how MONAI saves an array that was read from such a file.
    """
    mapping = _index_mapping(grid, target)
    corners = mapping @ np.array([[0, 0, 0, 1], [*np.subtract(grid.shape, 1), 1]]).T
    ends = np.column_stack([np.zeros(3), np.subtract(target.shape, 1)])
    steps = np.rint(mapping[:, :3])
    return bool(
        np.allclose(mapping[:, :3], steps, atol=1e-4)
        and np.array_equal(steps @ steps.T, np.eye(3))
        and not np.array_equal(steps[:2], np.eye(3)[:2])
        and np.allclose(np.sort(corners, 1), ends, atol=_TOLERANCE)
    )


@cache
def _warn_of_unchecked_axes() -> None:
    log.warning(
        "A square picture is paired with a NIfTI file, so swapped axes would not show. The "
        "picture's columns are taken as the NIfTI's first axis, as ITK does. If both were saved "
        "from one NumPy array, transpose one, or use one format."
    )


def _index_mapping(grid: Grid, target: Grid) -> np.ndarray:
    """(3, 4), from an index in `grid` to one in `target`."""
    mapping = np.linalg.solve(target.affine, grid.affine)[:3]
    if grid.shape.count(1) == 1:
        # One slice has no step of its own, so formats disagree about its thickness.
        flat = grid.shape.index(1)
        mapping[:, flat] = np.cross(*np.delete(mapping[:, :3], flat, axis=1).T)
        if 2 in (grid.ndim, target.ndim) and target.shape[2] == 1:
            mapping[2, 3] = 0
    return mapping


def _size_error(grid: Grid, target: Grid, path: Path, hint: str = "") -> DiffosegError:
    cause = f"is {grid.size_text()} but the image is {target.size_text()}"
    if sorted(grid.shape) == sorted(target.shape):
        return DiffosegError(
            f"{cause}, so its axes look swapped.", "Transpose it to the image's axis order.", path
        )
    return DiffosegError(f"{cause}.", _EXPORT + hint, path)


def _placement_error(grid: Grid, target: Grid, path: Path) -> DiffosegError:
    def text(numbers: np.ndarray) -> str:
        return "(" + ", ".join(f"{number + 0.0:.6g}" for number in numbers) + ")"

    if not np.allclose(np.sort(grid.spacing), np.sort(target.spacing), rtol=1e-4):
        detail = f"spacing {text(grid.spacing)} against {text(target.spacing)}"
    elif not np.allclose(grid.affine[:3, 3], target.affine[:3, 3], atol=1e-3):
        detail = f"origin {text(grid.affine[:3, 3])} against {text(target.affine[:3, 3])}"
    else:
        detail = "its axes point in other directions"
    if grid.shape == target.shape:
        hint = " If only its header is wrong, pass --set data.align=index."
    else:
        detail, hint = f"size {grid.size_text()} against {target.size_text()}, {detail}", ""
    return DiffosegError(f"is not on the image's grid: {detail}.", _EXPORT + hint, path)
