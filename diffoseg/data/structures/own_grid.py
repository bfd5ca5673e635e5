"""A grid for structure sets and SEGs whose scan is not given."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from diffoseg.data.blank_image import corners, covering
from diffoseg.data.geometry import Grid
from diffoseg.data.identifiers import patient_key
from diffoseg.data.io.dicom_identity import identify
from diffoseg.data.structures import rtstruct, seg
from diffoseg.utils.errors import DiffosegError

_SAME_PLANE_MM = 0.05
# Pixels of 1 mm, whose centres miss the round numbers that contours often have.
_AXIAL = Grid((1, 1, 1), np.eye(4) + np.outer([0.27, 0.27, 0, 0], [0, 0, 0, 1]))
_ADD_SCAN = "Add the series that it was drawn on."


def own_grid(files: Sequence[Path]) -> Grid:
    """A SEG's own pixels, or else axial ones, on the planes that are drawn on."""
    frames = [(path, grid) for path in files if _is_seg(path) for grid in seg.frame_grids(path)]
    grid = frames[0][1] if frames else _AXIAL
    outlines = [(path, corners(each)) for path, each in frames]
    outlines += [(path, c) for path in files if not _is_seg(path) for c in rtstruct.contours(path)]
    normal = grid.affine[:3, 2] / grid.spacing[2]
    for path, points in outlines:
        if np.ptp(points @ normal) > _SAME_PLANE_MM:
            raise DiffosegError("has tilted planes, and no scan to read them on.", _ADD_SCAN, path)
    heights = np.sort([points[0] @ normal for _, points in outlines])
    steps = np.diff(heights)
    if not (steps := steps[steps > _SAME_PLANE_MM]).size:
        cause = "has under two planes, and no scan to give their thickness."
        raise DiffosegError(cause, _ADD_SCAN, files[0])
    span = heights[-1] - heights[0]
    affine = grid.affine.copy()
    affine[:3, 2] = normal * span / np.rint(steps / steps.min()).sum()
    affine[:3, 3] += normal * (heights[0] - affine[:3, 3] @ normal)
    return covering(replace(grid, affine=affine), np.concatenate([own for _, own in outlines]))


def check_alike(files: Sequence[Path], frames: Sequence[frozenset[str]]) -> None:
    """With no scan to compare with, they must fit each other."""
    patients = {patient_key(identify(path).patient): path for path in files}
    spaces = {frame: path for path, own in zip(files, frames, strict=False) for frame in own}
    for what, found, fix in (
        ("of another patient", patients, "Give each patient a case."),
        (
            "in another frame of reference",
            spaces,
            "Add the scans, or pass --set data.frame=ignore.",
        ),
    ):
        if len(paths := [path for key, path in found.items() if key]) > 1:
            raise DiffosegError(f"is {what} than {paths[0]}.", fix, paths[1])


def _is_seg(path: Path) -> bool:
    return identify(path).outlines == "SEG"
