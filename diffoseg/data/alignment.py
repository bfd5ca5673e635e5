"""Putting a mask on its image's grid. Pixels are turned, padded and cut, never resampled."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from diffoseg.io.geometry import Grid
from diffoseg.utils.boxes import intersection, relative, whole_box
from diffoseg.utils.errors import DiffosegError

# How far, in pixels, a corner may lie off the image's grid. Headers round their numbers.
_TOLERANCE = 0.1
# Directions and spacings that were rounded differ by this share, which adds up across an image.
_ROUNDING = 2e-3
_EXPORT = "Export it on the image's grid."


def align(
    values: np.ndarray,
    grid: Grid,
    target: Grid,
    path: Path,
    *,
    mode: str,
    may_pad: bool = True,
    warnings: list[DiffosegError] | None = None,
) -> np.ndarray:
    """Move (C, i, j, k) `values` from `grid` to `target`.

    Args:
        mode: The `data.align` setting.
        may_pad: Whether `values` may cover only a part of `target`, or reach past it.
        warnings: Is told where marked pixels are cut off.
    """
    if grid is target:
        return values
    warnings = [] if warnings is None else warnings
    try:
        return _align(values, grid, target, path, mode, may_pad, warnings)
    except DiffosegError:
        # A mask that was drawn on this very image carries the grid that its program gave the image.
        for reading in target.readings:
            with suppress(DiffosegError):
                placed = _align(values, grid, reading, path, mode, may_pad, warnings)
                return placed if reading.slices is None else placed[..., reading.slices]
        raise


def _align(
    values: np.ndarray,
    grid: Grid,
    target: Grid,
    path: Path,
    mode: str,
    may_pad: bool,
    warnings: list[DiffosegError],
) -> np.ndarray:
    if mode == "index" or not (grid.placed and (target.placed or _turned_copy(grid, target))):
        if grid.shape != target.shape:
            raise _size_error(grid, target, path)
        if mode != "index":
            _refuse_unknown_axes(grid, target, path)
        return values
    mapping = _index_mapping(grid, target)
    steps = np.rint(mapping[:, :3]).astype(int)
    offset = np.rint(mapping[:, 3]).astype(int)
    last = np.array(grid.shape) - 1
    drift = np.abs(mapping[:, :3] - steps) @ last + np.abs(mapping[:, 3] - offset)
    allowed = allowed_drift(mapping[:, :3], target)
    if drift.max() > allowed or not np.array_equal(steps @ steps.T, np.eye(3)):
        raise _placement_error(grid, target, path)
    axes = np.abs(steps).argmax(axis=1)
    turned = values.transpose(0, *(axes + 1))[:, *(slice(None, None, s) for s in steps.sum(axis=1))]
    start = np.minimum(offset, offset + steps @ last)
    if turned.shape[1:] == target.shape and not start.any():
        return turned
    if turned.shape[1:] == target.shape and not (may_pad and mode == "pad"):
        raise _placement_error(grid, target, path)
    if not may_pad:
        raise _size_error(grid, target, path)
    if mode != "pad" and np.array_equal(steps, np.eye(3)) and not offset.any():
        # The image's header over other pixels is more often a wrong file than a crop.
        hint = " If it does start at the image's first corner, pass --set data.align=pad."
        raise _size_error(grid, target, path, hint)
    cuts: list[DiffosegError] = []
    pasted = _pasted(turned, start, target, path, cuts)
    covers = start.max() <= 0 and (start + turned.shape[1:] >= target.shape).all()
    if cuts and mode != "pad" and not covers:
        # What neither covers the image nor lies in it is more often a wrong file than a crop.
        hint = " If its outline does reach past the image, pass --set data.align=pad."
        raise _size_error(grid, target, path, hint)
    warnings += cuts
    return pasted


def _pasted(
    values: np.ndarray, start: np.ndarray, target: Grid, path: Path, warnings: list[DiffosegError]
) -> np.ndarray:
    box = tuple(map(slice, start.tolist(), (start + values.shape[1:]).tolist()))
    shared = intersection(box, whole_box(target.shape)) or whole_box((0, 0, 0))
    inside = values[:, *relative(shared, box)]
    if inside.shape != values.shape and np.count_nonzero(inside) < np.count_nonzero(values):
        if not inside.any():
            raise outside_error("its outline", path)
        warnings.append(cut_at_edge("its outline", path))
    padded = np.zeros((len(values), *target.shape[::-1]), values.dtype).transpose(0, 3, 2, 1)
    padded[:, *shared] = inside
    return padded


def allowed_drift(steps: np.ndarray, target: Grid) -> float:
    """How far, in pixels, a mask's pixel may lie from the image's. It is always under a half.

    Args:
        steps: (3, n), the step in `target` for a step along each of the mask's axes.
    """
    whole = np.rint(steps)
    errors = np.abs(steps - whole)
    if (target.spacing @ errors > _ROUNDING * (target.spacing @ np.abs(whole))).any():
        return _TOLERANCE
    return min(_TOLERANCE + (errors @ (target.shape @ np.abs(whole))).max(), 0.49)


class CutAtEdge(DiffosegError):
    """The warning that a part of an outline lies outside the image."""


def cut_at_edge(what: str, path: Path) -> DiffosegError:
    cause = f"{what} reaches past the image, and is cut at its edge."
    return CutAtEdge(cause, "Its volume is of the part inside.", path)


def outside_error(what: str, path: Path) -> DiffosegError:
    cause = f"lies outside the image: no slice shows any part of {what}."
    return DiffosegError(cause, "Give the whole scan that it was drawn on.", path)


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


def _refuse_unknown_axes(grid: Grid, target: Grid, path: Path) -> None:
    """ITK saves a picture's columns along a NIfTI's first axis, and nibabel along its second."""
    picture, other = (grid, target) if grid.picture else (target, grid)
    if not picture.picture or other.header is None or grid.shape[0] != grid.shape[1]:
        return
    if not (other.placed and (np.diag(other.affine)[:2] > 0).all()):  # As ITK leaves it.
        raise DiffosegError(
            "pairs a square picture with a NIfTI file, so swapped axes would not show.",
            "Save both in one format. If the picture's columns are the NIfTI's first axis, pass "
            "--set data.align=index.",
            path,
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
