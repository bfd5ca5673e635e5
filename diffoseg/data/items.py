"""A case as MONAI's MetaTensors, which know their place in space."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from diffoseg.data.case import Case
from diffoseg.data.masks import MAX_CLASSES
from diffoseg.io.geometry import LPS_TO_RAS, Geometry
from diffoseg.utils.errors import DiffosegError

# Keys of `meta` beside MONAI's own.
PHYSICAL = "in_millimetres"
CENTRED_CROP = "centred_crop"
SOURCE = "source_path"

# In millimetres for each pixel.
_NUDGE = 1e-7


def placed(values: np.ndarray, geometry: Geometry, **meta: Any) -> MetaTensor:
    """(C, *S) with the affine from its indices to RAS. In 2-D, the slice normal comes third."""
    affine = LPS_TO_RAS @ geometry.affine
    if values.ndim == 3:
        affine = affine[:, [1, 2, 0, 3]]
        # MONAI inverts a slice's x-y part, which is singular if it is coronal or sagittal.
        if abs(affine[0, 0] * affine[1, 1] - affine[0, 1] * affine[1, 0]) < _NUDGE**2:
            affine[:2, :2] += _NUDGE * np.array([[1, 1], [1, -1]])
    meta |= {
        "affine": torch.from_numpy(affine.copy()),
        "original_affine": affine,
        "spatial_shape": np.array(values.shape[1:]),
        "original_channel_dim": 0,
        PHYSICAL: geometry.physical,
    }
    blank = _blank(values.ndim)
    return with_meta(torch.as_tensor(values), {**blank.meta, **meta}, blank)


@cache
def _blank(ndim: int) -> MetaTensor:
    return MetaTensor(torch.empty((1,) * ndim))


def with_meta(values: Tensor, meta: dict[str, Any], like: MetaTensor) -> MetaTensor:
    """With the history of `like`, which has as many axes. MetaTensor's constructor is slower."""
    tensor = values.as_subclass(MetaTensor).copy_meta_from(like, copy_attr=False)
    tensor.meta, tensor.applied_operations = meta, list(like.applied_operations)
    tensor.clear_pending_operations()
    return tensor


def image_item(case: Case) -> dict[str, Any]:
    """The "image", "id" and "patient" of `case`."""
    image = placed(case.image.astype(np.float32), case.geometry, **_about(case))
    return {"image": image, "id": case.id, "patient": case.patient}


def case_item(
    case: Case, raters: Sequence[str] | None = None, labels: Sequence[int] | None = None
) -> dict[str, Any]:
    """The same with "raters", stacked in the order of `raters` as positions in `labels`."""
    raters = raters or list(case.masks)
    if case.masks.keys().isdisjoint(raters):
        raise DiffosegError(
            f"has masks by {list(case.masks)}, and none by {list(raters)}.",
            "Give the raters' names as the data has them.",
            case.path,
        )
    top = max(int(mask.max()) for mask in case.masks.values())
    stacked = case.stack(raters, labels or range(min(top, MAX_CLASSES) + 1))
    return image_item(case) | {"raters": placed(stacked, case.geometry, **_about(case))}


def _about(case: Case) -> dict[str, Any]:
    # SaveImage names its files by this. Real names, such as image.nii.gz, repeat across cases.
    name = f"{case.id}.nii.gz"
    return {"filename_or_obj": name, SOURCE: str(case.path), CENTRED_CROP: case.centred_crop}
