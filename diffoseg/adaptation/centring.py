"""A rater's outline on a whole scan, as the crop that a centred model takes."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from diffoseg.bundle.spec import ModelSpec
from diffoseg.data.case import Case
from diffoseg.data.geometry import Geometry
from diffoseg.inference.point_prompts.crops import Crops
from diffoseg.transforms.loading import exceeds
from diffoseg.utils.errors import DiffosegError


def centred_on_outline(case: Case, rater: str, spec: ModelSpec) -> Case:
    """The slices of the largest outline, cut as `--at` cuts them. A crop is left as it is."""
    if spec.dims != 2 or not (spec.largest_crop and exceeds(case.image.shape, spec.largest_crop)):
        return case
    mask = case.masks[rater].reshape(-1, *case.image.shape[-2:])
    pieces, count = ndimage.label(mask, np.ones((3, 3, 3)))
    if not count:
        raise DiffosegError(
            f"the mask by {rater!r} is empty, so nothing says where in this scan to look.",
            "Remove the case, or give a crop centred on what the rater passed over.",
            case.path,
        )
    largest = pieces == np.bincount(pieces[pieces > 0]).argmax()
    crops = Crops(case, spec.fingerprint)
    voxels = crops.working_index(np.argwhere(largest))
    first, last = np.clip(np.rint(np.sort(voxels[:, 0])[[0, -1]]), 0, crops.slices - 1).astype(int)
    slices, centre = range(first, last + 1), (int(voxels[:, 1].mean()), int(voxels[:, 2].mean()))
    return replace(
        case,
        image=crops.cut(slices, centre),
        masks={rater: crops.cut_mask(mask * largest, slices, centre)},
        geometry=Geometry(tuple(crops.spacing.tolist()), case.geometry.physical),
        centred_crop=False,
    )
