"""Room for a prediction in a case whose only grid is the box around the raters' outlines."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from diffoseg.data.case import Case
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.blank_image import case_on, corners, covering
from diffoseg.io import read_grid
from diffoseg.io.alignment import align
from diffoseg.io.regions import Region
from diffoseg.io.structures import dicom_kind, is_slicers


def widened(case: Case, own: Sequence[Path], saved: Sequence[Path], options: DataOptions) -> Case:
    """`case`, on a grid that also holds the `saved` masks.

    Args:
        own: The files that the case was read from.
    """
    if case.has_image or options.align == "index":
        return case
    is_cropped = all(is_slicers(path) or dicom_kind(path) for path in own)
    if not (is_cropped and (points := [each for path in saved for each in _extent(path)])):
        return case
    shape = case.image.shape[1:]
    grid = case.geometry.file_grid(shape)
    target = covering(grid, np.concatenate([corners(grid), *points]), margin=0)
    if target.shape == grid.shape:
        return case
    wide = case_on(target, saved[0])

    def moved(mask: np.ndarray) -> np.ndarray:
        placed = align(case.geometry.to_file(mask[None]), grid, target, case.path, mode="pad")
        return np.ascontiguousarray(wide.geometry.from_file(placed)[0])

    larger = replace(case, image=wide.image, geometry=wide.geometry)
    if not case.structures:
        return replace(larger, masks={rater: moved(mask) for rater, mask in case.masks.items()})
    drawn = {
        rater: {name: Region.of(moved(region.whole(shape))) for name, region in regions.items()}
        for rater, regions in case.structures.items()
    }
    return larger.with_structures(drawn, case.structure_names)


def _extent(path: Path) -> Iterator[np.ndarray]:
    """(n, 3) points in space that enclose all that the file marks."""
    if kind := dicom_kind(path):
        from diffoseg.io import rtstruct, seg

        is_seg = kind == "SEG"
        yield from map(corners, seg.frame_grids(path)) if is_seg else rtstruct.contours(path)
    # Slicer saves an empty segmentation as one voxel, at no place in particular.
    elif (grid := read_grid(path)).placed and max(grid.shape) > 1:
        yield corners(grid)
