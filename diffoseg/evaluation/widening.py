"""Room for a prediction in a case whose only grid is that of the raters' cropped masks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from diffoseg.data.alignment import align
from diffoseg.data.blank_image import blank_case
from diffoseg.data.case import Case
from diffoseg.data.options import DataOptions
from diffoseg.data.structures.files import dicom_kind, is_slicers
from diffoseg.data.structures.regions import Region
from diffoseg.utils.errors import DiffosegError


def widened(case: Case, own: Sequence[Path], saved: Sequence[Path], options: DataOptions) -> Case:
    """`case`, on a grid that also holds the `saved` masks, which would otherwise be cut to fit.

    Args:
        own: The files that the case was read from.
    """
    saved = [path for path in saved if not case.has_image and not dicom_kind(path)]
    if not saved or options.align == "index":
        return case
    wide, shape = blank_case([*own, *saved], options), case.image.shape[1:]
    if math.prod(wide.image.shape) <= math.prod(shape):
        return case
    grid, target = case.geometry.file_grid(shape), wide.geometry.file_grid(wide.image.shape[1:])
    mode = "pad" if all(map(is_slicers, own)) else options.align

    def moved(mask: np.ndarray) -> np.ndarray:
        placed = align(case.geometry.to_file(mask[None]), grid, target, case.path, mode=mode)
        return np.ascontiguousarray(wide.geometry.from_file(placed)[0])

    larger = replace(case, image=wide.image, geometry=wide.geometry)
    try:
        if not case.structures:
            return replace(larger, masks={rater: moved(mask) for rater, mask in case.masks.items()})
        drawn = {
            rater: {name: Region.of(moved(region.whole(shape))) for name, region in regions.items()}
            for rater, regions in case.structures.items()
        }
    except DiffosegError:
        return case  # The grids do not fit, which reading the prediction reports.
    return larger.with_structures(drawn, case.structure_names)
