"""Putting masks and contours on their image's grid: turned, padded and cut, never resampled."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from diffoseg.io.geometry import Geometry, Grid
from diffoseg.io.interpolation import interpolated
from diffoseg.io.regions import Region, union
from diffoseg.utils.boxes import Box, intersection, relative, whole_box
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, some

# How far, in pixels, a corner may lie off the image's grid. Headers round their numbers.
_TOLERANCE = 0.1
# Directions and spacings that were rounded differ by this share, which adds up across an image.
_ROUNDING = 2e-3
_EXPORT = "Export it on the image's grid."
# As a share of the slice step.
_OFF_SLICE = 0.25
# Planes up to this share of a step apart are finer than the slices, and not shifted against them.
_FINER = 0.75
# Heights this close are one plane's.
_SAME_PLANE_MM = 0.02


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
    errors: list[DiffosegError] = []
    # A mask that was drawn on this very image carries the grid that its program gave the image.
    for reading in (target, *target.readings):
        with collect(errors):
            placed, is_cut = _align(values, grid, reading, path, mode, may_pad)
            if is_cut and warnings is not None:
                warnings.append(_cut_at_edge("its outline", path))
            return placed if reading.slices is None else placed[..., reading.slices]
    raise errors[0]


def _align(
    values: np.ndarray, grid: Grid, target: Grid, path: Path, mode: str, may_pad: bool
) -> tuple[np.ndarray, bool]:
    """Also says whether marked pixels were cut off."""
    if mode == "index" or not (grid.placed and (target.placed or _turned_copy(grid, target))):
        if grid.shape != target.shape:
            raise _size_error(grid, target, path)
        if mode != "index":
            _refuse_unknown_axes(grid, target, path)
        return values, False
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
        return turned, False
    if turned.shape[1:] == target.shape and not (may_pad and mode == "pad"):
        raise _placement_error(grid, target, path)
    if not may_pad:
        raise _size_error(grid, target, path)
    if mode != "pad" and np.array_equal(steps, np.eye(3)) and not offset.any():
        # The image's header over other pixels is more often a wrong file than a crop.
        hint = " If it does start at the image's first corner, pass --set data.align=pad."
        raise _size_error(grid, target, path, hint)
    inside, box, is_cut = _within(turned, start, target.shape)
    if is_cut and not inside.any():
        raise _outside_error("its outline", path)
    covers = start.max() <= 0 and (start + turned.shape[1:] >= target.shape).all()
    if is_cut and mode != "pad" and not covers:
        # What neither covers the image nor lies in it is more often a wrong file than a crop.
        hint = " If its outline does reach past the image, pass --set data.align=pad."
        raise _size_error(grid, target, path, hint)
    padded = np.zeros((len(values), *target.shape[::-1]), values.dtype).transpose(0, 3, 2, 1)
    padded[:, *box] = inside
    return padded, is_cut


def _within(
    values: np.ndarray, start: np.ndarray, shape: Sequence[int]
) -> tuple[np.ndarray, Box, bool]:
    """The part of `values`, laid at `start`, inside `shape`; its box; and whether any is lost."""
    box = tuple(map(slice, start.tolist(), (start + values.shape[-len(shape) :]).tolist()))
    shared = intersection(box, whole_box(shape)) or whole_box([0] * len(shape))
    inside = values[*whole_box(values.shape[: -len(shape)]), *relative(shared, box)]
    is_cut = inside.shape != values.shape and np.count_nonzero(inside) < np.count_nonzero(values)
    return inside, shared, bool(is_cut)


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


def _cut_at_edge(what: str, path: Path) -> DiffosegError:
    cause = f"{what} reaches past the image, and is cut at its edge."
    return CutAtEdge(cause, "Its volume is of the part inside.", path)


def _outside_error(what: str, path: Path) -> DiffosegError:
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


class Planes:
    """An image's slices, for the structures of the file at `path`."""

    def __init__(self, geometry: Geometry, path: Path, warnings: list[DiffosegError]) -> None:
        if geometry.grid is None or not geometry.grid.placed:
            raise DiffosegError(
                "places its structures in space, but the image has no position.",
                "Give the DICOM series that it was drawn on.",
                path,
            )
        self.geometry, self.grid, self.path = geometry, geometry.grid, path
        self.to_index = np.linalg.inv(self.grid.affine)[:3]
        self._series = self.grid.series
        self.warnings = warnings
        self._cut: list[str] = []

    def index(self, points: np.ndarray) -> np.ndarray:
        """(n, 3) LPS millimetres as fractional (i, j, k)."""
        return points @ self.to_index[:, :3].T + self.to_index[:, 3]

    def by_slice(
        self, name: str, outlines: Sequence[np.ndarray], axis: int
    ) -> dict[int, list[int]]:
        """For each slice across `axis`, which of a structure's flat outlines it shows.

        Args:
            outlines: (n, 3) fractional indices. Those past the first or last slice are left out.
        """
        shown = np.arange(self.grid.shape[axis])
        real = shown.astype(float)
        if self._series and self._series.shown and axis == 2:
            real, shown = self.index(self._series.positions)[:, 2], np.array(self._series.shown)
        gaps = np.diff(real) if len(real) > 1 else np.array([2.0])
        steps = np.minimum([gaps[0], *gaps], [*gaps, gaps[-1]])[: len(real)]
        lows, highs = (
            np.array([end(each[:, axis]) for each in outlines]) for end in (np.min, np.max)
        )
        heights = (lows + highs) / 2
        nearest = np.searchsorted((real[:-1] + real[1:]) / 2, heights)
        allowed = _OFF_SLICE * steps[nearest]
        past = (highs < real[0] - allowed) | (lows > real[-1] + allowed)
        tilted = highs - lows > 2 * allowed
        astray = ~past & (tilted | (np.abs(heights - real[nearest]) > allowed))
        kept, within = ~past, _SAME_PLANE_MM / self.grid.spacing[axis]
        if astray.any():
            apart = np.diff(np.sort(heights))
            apart, is_flat = apart[apart > within], (highs - lows).max() <= within
            fine = float(np.median(apart)) if is_flat and len(apart) > 1 else np.inf
            if fine > _FINER * steps[nearest[astray]].min():
                first = int(astray.argmax())
                raise self._astray(name, outlines[first], axis, real[nearest[first]])
            kept = _closest(heights - real[nearest], nearest, fine / 2, within)
        if past.any():
            self.cut(name)
        found: dict[int, list[int]] = defaultdict(list)
        for index in np.flatnonzero(kept).tolist():
            if nearest[index] not in shown:
                raise DiffosegError(
                    f"the structure {name!r} lies on a slice too thin for the image's even grid.",
                    "Resample the series to even steps in the planning system, then export it.",
                    self.path,
                )
            for at in np.flatnonzero(shown == nearest[index]).tolist():
                found[at].append(index)
        return found

    def _astray(self, name: str, outline: np.ndarray, axis: int, nearest: float) -> DiffosegError:
        x, y, z = self.grid.affine[:3] @ [*outline.mean(0), 1]
        off = np.abs(outline[:, axis] - nearest).max() * self.grid.spacing[axis]
        return DiffosegError(
            f"the structure {name!r} has a plane at ({x:.1f}, {y:.1f}, {z:.1f}) that belongs "
            f"to no slice: it lies {off:.2f} mm off the nearest.",
            "Give the whole series that it was drawn on, or leave it out with data.structures.",
            self.path,
        )

    def cut(self, name: str) -> None:
        """Note that a structure reaches past the image."""
        if name not in self._cut:
            self._cut.append(name)
            self.warnings.append(_cut_at_edge(f"the structure {name!r}", self.path))

    def region(self, name: str, plane: np.ndarray, start: np.ndarray, axis: int, at: int) -> Region:
        """Of `plane`, which starts at `start` along the two other axes."""
        inside, shared, is_cut = _within(plane, start, np.delete(self.grid.shape, axis).tolist())
        if is_cut:
            self.cut(name)
        corner = np.insert([side.start for side in shared], axis, at).tolist()
        return Region.from_file(np.expand_dims(inside, axis), corner, self.geometry)

    def structures(
        self, drawn: Iterable[tuple[str, Iterable[Region], bool]]
    ) -> list[tuple[str, Region]]:
        """From each one's name, its planes, and whether diffoseg drew it and meant its gaps."""
        found = []
        for name, planes, is_own in drawn:
            region, what = union(planes, len(self.geometry.spacing)), f"the structure {name!r}"
            if not is_own:
                region = interpolated(region, self.geometry, what, self.path, self.warnings)
            found.append((name, region))
        # A couch may lie beside the scan. If all structures do, it is the wrong scan.
        if self._cut and not any(region.inside.size for _, region in found):
            raise _outside_error(some([repr(name) for name in self._cut]), self.path)
        return found


def _closest(offsets: np.ndarray, slices: np.ndarray, reach: float, within: float) -> np.ndarray:
    """Which outlines are on the plane closest to their slice, if that is within `reach`."""
    kept = np.zeros(len(offsets), bool)
    for own in (slices == each for each in np.unique(slices)):
        # The nudge settles a slice that is half-way in the same way, however it was rounded.
        best = offsets[own][np.abs(offsets[own] + within).argmin()]
        if abs(best) <= reach + within:
            kept |= own & (np.abs(offsets - best) <= within)
    return kept
