"""A grid for structure sets and SEGs whose scan is not given."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diffoseg.data.blank_image import corners, covering
from diffoseg.data.structures import rtstruct, seg
from diffoseg.io.dicom_identity import identify
from diffoseg.io.geometry import Grid
from diffoseg.utils.errors import DiffosegError

# Positions may be rounded to a tenth of a millimetre.
_SAME_PLANE_MM = 0.11
# The share of a step by which a plane may be off.
_OFF = 0.2
# A longer gap within a structure is no thick slice, but the space between two objects.
_THICKEST_MM = 10.1
# Pixels of 1 mm, whose centres miss the round numbers that contours often have.
_AXIAL = Grid((1, 1, 1), np.eye(4) + np.outer([0.27, 0.27, 0, 0], [0, 0, 0, 1]))
_ADD_SCAN = "Add the series that it was drawn on."


class _Drawn(NamedTuple):
    """A structure, or all of a SEG. `heights` are those of its planes, rising."""

    path: Path
    points: np.ndarray
    heights: np.ndarray
    wanted: bool


def own_grid(files: Mapping[Path, Collection[str | None]]) -> Grid:
    """A SEG's own pixels, or else axial ones, on the planes that most files are drawn on.

    Args:
        files: The structures that are read from each.
    """
    frames = {path: seg.frame_grids(path) for path in files if identify(path).outlines == "SEG"}
    grid = next((own[0] for own in frames.values() if own), _AXIAL)
    normal = grid.affine[:3, 2] / grid.spacing[2]
    drawn = [
        _drawn(path, [*map(corners, own)], normal, True) for path, own in frames.items() if own
    ]
    drawn += [
        _drawn(path, contours, normal, name in names)
        for path, names in files.items()
        for name, contours in (() if path in frames else rtstruct.named_contours(path))
        if contours
    ]
    steps = {path: _usual_step([each for each in drawn if each.path == path]) for path in files}
    if not (known := [step for step in steps.values() if step]):
        cause = "has under two planes, and no scan to give their thickness."
        raise DiffosegError(cause, _ADD_SCAN, next(iter(files)))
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


def _drawn(path: Path, outlines: Sequence[np.ndarray], normal: np.ndarray, wanted: bool) -> _Drawn:
    if wanted and max(np.ptp(points @ normal) for points in outlines) > _SAME_PLANE_MM:
        raise DiffosegError("has tilted planes, and no scan to read them on.", _ADD_SCAN, path)
    heights = _distinct(np.array([points[0] @ normal for points in outlines]))
    return _Drawn(path, np.concatenate(outlines), heights, wanted)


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
