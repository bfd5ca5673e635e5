"""The grid of a case that has masks and no image."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from diffoseg.data.case import Case
from diffoseg.data.geometry import Grid, standard_geometry
from diffoseg.data.io import file_kind, read_grid, read_raster
from diffoseg.data.io.exif import as_shown
from diffoseg.data.io.raster import check_size
from diffoseg.data.options import DataOptions
from diffoseg.data.structures.slicer import SUFFIX
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all


def blank_case(masks: Sequence[Path], options: DataOptions) -> Case:
    """A case with no masks yet, on the largest of their grids. Its image takes no memory."""
    grids: dict[Path, Grid] = {}
    problems: list[DiffosegError] = []
    for path in masks:
        with collect(problems):
            grids[path] = _grid_of(path, options)
    raise_all(problems)
    if not grids:
        raise DiffosegError("a case has neither an image nor a mask.", "Check data.raters.")
    largest = max(grids, key=lambda path: (math.prod(grids[path].shape), grids[path].physical))
    crops = [grid for path, grid in grids.items() if path.name.lower().endswith(SUFFIX)]
    grid = grids[largest]
    if len(crops) == len(grids) and options.align != "index":
        # Slicer crops each file to what is drawn, and saves an empty one as a voxel anywhere.
        grid = _covering(grid, [crop for crop in crops if max(crop.shape) > 1])
        check_size(grid.shape, largest)
    geometry = standard_geometry(grid)
    image = geometry.from_file(np.broadcast_to(np.uint8(0), (1, *grid.shape)))
    return Case("", "", image, {}, geometry, largest.parent, has_image=False)


def _grid_of(path: Path, options: DataOptions) -> Grid:
    if file_kind(path) in ("picture", "TIFF") and options.exif is not False:
        return as_shown(read_raster(path)).grid
    return read_grid(path)


def _covering(grid: Grid, others: Sequence[Grid]) -> Grid:
    corners = [
        np.linalg.solve(grid.affine, each.affine @ [*corner, 1])[:3]
        for each in (grid, *others)
        for corner in product(*((0, side - 1) for side in each.shape))
    ]
    low, high = np.rint(np.min(corners, 0)), np.rint(np.max(corners, 0))
    affine = grid.affine.copy()
    affine[:, 3] = grid.affine @ [*low, 1]
    return replace(grid, shape=tuple(int(side) for side in high - low + 1), affine=affine)
