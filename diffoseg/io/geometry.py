"""Where an array lies in physical space, and the one orientation that cases are held in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

# A thicker axis counts as the slice axis from this ratio to the next thickest.
_CLEARLY_COARSER = 1.5
# For slices across x, y and z: the LPS axis and sign of (slice, row, column), as viewers show them.
_STANDARD_VIEWS = (
    ((0, 1), (2, -1), (1, 1)),
    ((1, 1), (2, -1), (0, 1)),
    ((2, 1), (1, 1), (0, 1)),
)
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True, eq=False)
class Series:
    """The DICOM slices behind a grid, in its order.

    Attributes:
        files, frames: Each slice's file, and its place in that file.
        positions: (n, 3), of each slice's first pixel.
        shown: Where the slices are unevenly spaced, the one that each slice of the grid shows.
    """

    files: tuple[Path, ...]
    frames: tuple[int, ...]
    positions: np.ndarray
    frame_of_reference: str
    shown: tuple[int, ...] | None


@dataclass(frozen=True, eq=False)
class Grid:
    """A file's own grid, always with three axes (i, j, k). In a picture, i is the column.

    Attributes:
        affine: (4, 4), from (i, j, k) to LPS.
        ndim: The number of spatial axes that the file declares.
        physical: Lengths are millimetres.
        placed: The file gives an origin and directions.
        picture: The file is PNG, TIFF or the like.
        header: The header of a NIfTI file, whose placement results repeat exactly.
        readings: The grids that other programs, such as ITK, take the same file to have.
        slices: In such a reading, which of its slices lies at each slice of the true grid.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    ndim: int = 3
    physical: bool = True
    placed: bool = True
    picture: bool = False
    header: Any = None
    readings: tuple["Grid", ...] = ()
    slices: tuple[int, ...] | None = None
    series: Series | None = None

    @property
    def spacing(self) -> np.ndarray:
        """Under gantry tilt, the distance between slices is less than the step between them."""
        return np.abs(np.diag(np.linalg.qr(self.affine[:3, :3], mode="r")))

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(self.affine[:3, 0], self.affine[:3, 1])
        return normal / np.linalg.norm(normal)

    def slice_edges(self, axis: int) -> np.ndarray:
        """The fractional indices where each slice begins, and where the last one ends.

        In an uneven series, the slices that show a real one share out its real thickness.
        """
        even = np.arange(self.shape[axis] + 1) - 0.5
        if axis != 2 or not (self.series and self.series.shown):
            return even
        offsets = self.series.positions - self.affine[:3, 3]
        real, starts = np.unique(self.series.shown, return_index=True)
        heights = np.linalg.solve(self.affine[:3, :3], offsets.T)[2][real]
        beyond = np.pad(heights, 1, "reflect", reflect_type="odd")
        return np.interp(even + 0.5, [*starts, self.shape[2]], (beyond[:-1] + beyond[1:]) / 2)

    def size_text(self) -> str:
        return " x ".join(str(size) for size in self.shape[: self.ndim])


@lru_cache(maxsize=64)
def bare_grid(
    shape: tuple[int, ...], spacing: tuple[float, ...] | None = None, *, picture: bool = False
) -> Grid:
    """The grid of an array with no position. Both tuples are in ([slice,] row, column) order."""
    steps = (*reversed(spacing or ()), 1.0, 1.0, 1.0)[:3]
    return Grid(
        shape=(*reversed(shape), 1)[:3],
        affine=np.diag([*steps, 1.0]),
        ndim=len(shape),
        physical=spacing is not None,
        placed=False,
        picture=picture,
    )


@dataclass(frozen=True)
class Geometry:
    """How a case's arrays relate to its file.

    Attributes:
        spacing: Size of a pixel along each array axis: millimetres if `physical`, else 1.
        grid: The file's grid. None for an array that came from no file.
        axes: The file axis behind each of (slice, row, column).
        flipped: Whether each of (slice, row, column) runs against its file axis.
    """

    spacing: tuple[float, ...]
    physical: bool = False
    grid: Grid | None = field(default=None, compare=False, repr=False)
    axes: tuple[int, ...] = (2, 1, 0)
    flipped: tuple[bool, ...] = (False, False, False)

    def from_file(self, values: np.ndarray) -> np.ndarray:
        """A view of (C, i, j, k) as (C, *S)."""
        turned = values.transpose(0, *(axis + 1 for axis in self.axes))[self._flips]
        return turned[:, 0] if len(self.spacing) == 2 else turned

    def to_file(self, values: np.ndarray) -> np.ndarray:
        """A view of (C, *S) as (C, i, j, k)."""
        volume = values[:, None] if len(self.spacing) == 2 else values
        return volume[self._flips].transpose(0, *(self.axes.index(axis) + 1 for axis in range(3)))

    def file_grid(self, shape: Sequence[int]) -> Grid:
        """The file's grid, or a bare one for arrays of `shape` where there was no file."""
        return self.grid or bare_grid(tuple(shape), self.spacing if self.physical else None)

    @property
    def affine(self) -> np.ndarray:
        """(4, 4), from (slice, row, column) to LPS. A 2-D case is slice 0."""
        grid = self.file_grid((1,) * len(self.spacing))
        to_file = np.zeros((4, 4))
        to_file[3, 3] = 1
        for position, (axis, flipped) in enumerate(zip(self.axes, self.flipped, strict=True)):
            to_file[axis, position] = -1 if flipped else 1
            to_file[axis, 3] = grid.shape[axis] - 1 if flipped else 0
        return grid.affine @ to_file

    @property
    def is_placed_volume(self) -> bool:
        """Whether it has three axes, in millimetres, whose directions in the patient are known."""
        return len(self.spacing) == 3 and self.physical and bool(self.grid and self.grid.placed)

    def slice_edges(self) -> tuple[int, np.ndarray]:
        """Of a volume: which array axis runs across the file's slices, and their edges along it."""
        axis = self.axes.index(2)
        edges = self.file_grid(()).slice_edges(2)
        return axis, len(edges) - 2 - edges[::-1] if self.flipped[axis] else edges

    def in_space(self, indices: np.ndarray) -> np.ndarray:
        """(n, 3) fractional (slice, row, column) as LPS points."""
        affine = self.affine
        return indices @ affine[:3, :3].T + affine[:3, 3]

    def index_at(self, point: Sequence[float]) -> np.ndarray:
        """The fractional (slice, row, column) of an LPS point."""
        return np.linalg.solve(self.affine, [*point, 1.0])[:3]

    @property
    def _flips(self) -> tuple[slice, ...]:
        return (slice(None), *(slice(None, None, -1 if flip else 1) for flip in self.flipped))


@lru_cache(maxsize=64)
def standard_geometry(grid: Grid) -> Geometry:
    """The geometry that shows `grid` in the standard orientation."""
    spacing = grid.spacing
    cosines = grid.affine[:3, :3] / spacing
    along = max(permutations(range(3)), key=lambda order: np.abs(cosines[range(3), order]).sum())
    view = _STANDARD_VIEWS[along.index(_slice_axis(grid, head_foot=along[2]))]
    axes = tuple(along[world] for world, _ in view)
    flipped = tuple(bool(cosines[world, along[world]] * sign < 0) for world, sign in view)
    kept = axes[1:] if grid.shape[axes[0]] == 1 else axes
    steps = tuple(round(float(spacing[axis]), 6) if grid.physical else 1.0 for axis in kept)
    return Geometry(steps, grid.physical, grid, axes, flipped)


def _slice_axis(grid: Grid, head_foot: int) -> int:
    if 1 in grid.shape:
        return max(axis for axis in range(3) if grid.shape[axis] == 1)
    spacing = grid.spacing
    _, second, coarsest = np.argsort(spacing)
    # The slack keeps an exact ratio from depending on how a format rounds.
    clear = spacing[coarsest] >= (_CLEARLY_COARSER - 1e-4) * spacing[second]
    return int(coarsest) if clear else head_foot
