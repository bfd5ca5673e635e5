"""The grid of a case that has masks and no image."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path

import numpy as np

from diffoseg.data.case import Case
from diffoseg.data.options import DataOptions
from diffoseg.io import file_kind, read_grid, read_raster
from diffoseg.io.geometry import Grid, standard_geometry
from diffoseg.io.raster import as_shown, check_size
from diffoseg.io.structures import dicom_kind, is_slicers
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all

# Around a grid that is made up, so that a candidate's or a model's larger outline fits.
_MARGIN_MM = 30
# Positions may be rounded to a tenth of a millimetre.
_SAME_PLANE_MM = 0.11
# The share of a step by which a plane may be off.
_OFF = 0.2
# A longer gap within a structure is no thick slice, but the space between two objects.
_THICKEST_MM = 10.1
# Pixels of 1 mm, whose centres miss the round numbers that contours often have.
_AXIAL = Grid((1, 1, 1), np.eye(4) + np.outer([0.27, 0.27, 0, 0], [0, 0, 0, 1]))
_ADD_SCAN = "Add the series that it was drawn on."


def blank_case(masks: Sequence[Path], options: DataOptions) -> Case:
    """A case with no masks yet, on a grid that holds them all."""
    grids: dict[Path, Grid] = {}
    problems: list[DiffosegError] = []
    for path in masks:
        with collect(problems):
            may_turn = file_kind(path) in ("picture", "TIFF") and options.exif is not False
            grids[path] = as_shown(read_raster(path)).grid if may_turn else read_grid(path)
    raise_all(problems)
    largest = max(grids, key=lambda path: (math.prod(grids[path].shape), grids[path].physical))
    grid = grids[largest]
    # A mask of the same size in another place has a wrong header, unless Slicer cropped it.
    crops = [
        each
        for path, each in grids.items()
        if each.placed
        and max(each.shape) > 1  # Slicer saves an empty one as a voxel anywhere.
        and (sorted(each.shape) != sorted(grid.shape) or is_slicers(path))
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


class _Drawn:
    """A structure, or all of a SEG. `heights` are those of its planes, rising."""

    def __init__(
        self, path: Path, planes: Sequence[np.ndarray], normal: np.ndarray, wanted: bool
    ) -> None:
        if wanted and max(np.ptp(points @ normal) for points in planes) > _SAME_PLANE_MM:
            raise DiffosegError("has tilted planes, and no scan to read them on.", _ADD_SCAN, path)
        self.path, self.points, self.wanted = path, np.concatenate(planes), wanted
        self.heights = _distinct(np.array([points[0] @ normal for points in planes]))


def own_grid(named: Mapping[Path, Collection[str | None]]) -> Grid:
    """A SEG's own pixels, or else axial ones, on the planes that most files are drawn on."""
    from diffoseg.io import rtstruct, seg

    frames = {path: seg.frame_grids(path) for path in named if dicom_kind(path) == "SEG"}
    grid = next((own[0] for own in frames.values() if own), _AXIAL)
    normal = grid.affine[:3, 2] / grid.spacing[2]
    drawn = [
        _Drawn(path, [*map(corners, own)], normal, True) for path, own in frames.items() if own
    ]
    drawn += [
        _Drawn(path, contours, normal, name in names)
        for path, names in named.items()
        for name, contours in (() if path in frames else rtstruct.named_contours(path))
        if contours
    ]
    steps = {path: _usual_step([each for each in drawn if each.path == path]) for path in named}
    if not (known := [step for step in steps.values() if step and step < _THICKEST_MM]):
        cause = (
            "has under two planes that are near each other, and no scan to give their thickness."
        )
        raise DiffosegError(cause, _ADD_SCAN, next(iter(named)))
    step = float(np.quantile(known, 0.5, method="higher"))
    wanted = [each for each in drawn if each.wanted] or drawn
    usual = [each for each in wanted if abs((steps[each.path] or step) / step - 1) < _OFF]
    step, first = _fitted(usual or wanted, step)
    # A SEG leaves out empty frames, and says itself how thick they are.
    if not (frames and abs(grid.spacing[2] / step - 1) < _OFF):
        _refuse_uneven(wanted, drawn, step, first)
    affine = grid.affine.copy()
    affine[:3, 2] = normal * step
    affine[:3, 3] += normal * (first - affine[:3, 3] @ normal)
    return covering(replace(grid, affine=affine), np.concatenate([each.points for each in wanted]))


def _distinct(heights: np.ndarray) -> np.ndarray:
    rising = np.sort(heights)
    return rising[np.diff(rising, prepend=-np.inf) > _SAME_PLANE_MM]


def _usual_step(structures: Sequence[_Drawn]) -> float | None:
    steps = np.concatenate([[], *(np.diff(each.heights) for each in structures)])
    if not steps.size:
        return None
    return float(steps[np.abs(steps / np.quantile(steps, 0.5, method="lower") - 1) < _OFF].mean())


def _fitted(structures: Sequence[_Drawn], step: float) -> tuple[float, float]:
    """The step and the height of one plane, from all planes, whose positions are rounded."""
    heights = _distinct(np.concatenate([each.heights for each in structures]))
    counts = np.diff(heights, prepend=heights[0]) / step
    if len(heights) < 2 or (np.abs(counts - np.rint(counts)) > _OFF).any():
        return step, max(structures, key=lambda each: len(each.heights)).heights[0]
    slope, first = np.polyfit(np.rint(counts).cumsum(), heights, 1)
    return round(slope, 6), first


def _refuse_uneven(
    wanted: Sequence[_Drawn], drawn: Sequence[_Drawn], step: float, first: float
) -> None:
    """Where nothing is drawn between two outlines, the slices there may be thicker."""
    places = (np.concatenate([each.heights for each in drawn]) - first) / step
    known = set(np.rint(places[np.abs(places - np.rint(places)) < _OFF]).tolist())
    for each in wanted:
        own = np.rint((each.heights - first) / step).astype(int).tolist()
        for low, high in pairwise(own):
            is_near = (high - low) * step < _THICKEST_MM
            if is_near and not known.issuperset(range(low + 1, high)):
                cause = "has unevenly spaced planes, and no scan to give their thickness."
                raise DiffosegError(cause, _ADD_SCAN, each.path)
