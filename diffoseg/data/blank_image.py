"""The grid of a case that has masks and no image."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from diffoseg.data.alignment import CutAtEdge
from diffoseg.data.case import Case
from diffoseg.data.options import DataOptions
from diffoseg.data.structures.slicer import SUFFIX
from diffoseg.io import file_kind, read_grid, read_raster
from diffoseg.io.exif import as_shown
from diffoseg.io.geometry import Grid, standard_geometry
from diffoseg.io.raster import check_size
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all

# Around a grid that is made up, so that a candidate's or a model's larger outline fits.
_MARGIN_MM = 30


def blank_case(masks: Sequence[Path], options: DataOptions) -> Case:
    """A case with no masks yet, on a grid that holds them all."""
    grids: dict[Path, Grid] = {}
    problems: list[DiffosegError] = []
    for path in masks:
        with collect(problems):
            grids[path] = _grid_of(path, options)
    raise_all(problems)
    largest = max(grids, key=lambda path: (math.prod(grids[path].shape), grids[path].physical))
    grid = grids[largest]
    # A mask of the same size in another place has a wrong header, unless Slicer cropped it.
    crops = [
        each
        for path, each in grids.items()
        if each.placed
        and max(each.shape) > 1  # Slicer saves an empty one as a voxel anywhere.
        and (sorted(each.shape) != sorted(grid.shape) or path.name.lower().endswith(SUFFIX))
    ]
    if crops and grid.placed and options.align != "index":
        points = np.concatenate([corners(each) for each in (grid, *crops)])
        if covering(grid, points, 0).shape != grid.shape:
            grid = covering(grid, points)
    return case_on(grid, largest)


def case_on(grid: Grid, path: Path) -> Case:
    """Its blank image takes no memory."""
    check_size(grid.shape, path)
    geometry = standard_geometry(grid)
    image = geometry.from_file(np.broadcast_to(np.uint8(0), (1, *grid.shape)))
    return Case("", "", image, {}, geometry, path.parent, has_image=False)


def _grid_of(path: Path, options: DataOptions) -> Grid:
    if file_kind(path) in ("picture", "TIFF") and options.exif is not False:
        return as_shown(read_raster(path)).grid
    return read_grid(path)


def corners(grid: Grid) -> np.ndarray:
    """(8, 3) LPS positions."""
    indices = np.array(list(product(*((0, side - 1) for side in grid.shape))))
    return indices @ grid.affine[:3, :3].T + grid.affine[:3, 3]


def covering(grid: Grid, points: np.ndarray, margin: float = _MARGIN_MM) -> Grid:
    """The voxels of `grid`, carried on to hold (n, 3) LPS points. One slice stays one."""
    indices = np.linalg.solve(grid.affine[:3, :3], (points - grid.affine[:3, 3]).T)
    low, high = np.rint(indices.min(1)), np.rint(indices.max(1))
    extra = np.ceil(margin / grid.spacing) * (high > low)
    affine = grid.affine.copy()
    affine[:, 3] = grid.affine @ [*(low - extra), 1]
    shape = tuple(int(side) for side in high - low + 1 + 2 * extra)
    return replace(grid, shape=shape, affine=affine, header=None, readings=())


def refuse_cuts(case: Case, warnings: Sequence[DiffosegError]) -> None:
    """With no image, there is no edge at which an outline could rightly be cut."""
    cause = "reaches past the other masks' grid, and the case has no image to give a larger one."
    fix = "Add the image, or save all masks on one grid."
    cuts = [each for each in warnings if isinstance(each, CutAtEdge) and not case.has_image]
    raise_all([DiffosegError(cause, fix, each.path) for each in cuts])
