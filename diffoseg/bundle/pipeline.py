"""Checking an image against a model, and bringing it to the model's scale and grid."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from diffoseg.bundle.spec import ModelSpec
from diffoseg.data.case import Case
from diffoseg.transforms.intensity import check_intensities, normalise, on_lidc_scale
from diffoseg.transforms.resampling import resample_image, working_shape
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath


def prepare_image(
    image: np.ndarray,
    spacing: Sequence[float] | None,
    spec: ModelSpec,
    path: StrPath | None = None,
) -> Tensor:
    """(C, *S) as stored -> (C, *S') float32. Training and sampling both go through here."""
    channels = spec.fingerprint.channels
    if len(image) != channels:
        raise DiffosegError(
            f"the image has {len(image)} channel(s), but the model takes {channels}.",
            "Give it the channels that it was trained on, in the same order.",
            path,
        )
    if image.ndim - 1 < spec.dims:
        raise DiffosegError(
            "the image is 2-D, but the model is 3-D.", "Give it a volume, or use a 2-D model.", path
        )
    check_intensities(image, spec, path)
    shape = working_shape(image.shape[1:], spacing, spec)
    return resample_image(normalise(image, spec.config.input), shape)


def exceeds_crop(case: Case, spec: ModelSpec) -> bool:
    plane, crop = case.image.shape[-2:], spec.fingerprint.largest_shape[-2:]
    return spec.config.input.position == "centre" and bool(np.greater(plane, crop).any())


def prepare_case(case: Case, spec: ModelSpec) -> Tensor:
    facts = spec.fingerprint
    plane, crop = case.image.shape[-2:], facts.largest_shape[-2:]
    if exceeds_crop(case, spec):
        raise DiffosegError(
            f"the image is {plane[0]} x {plane[1]} in plane, but the model was trained on "
            f"{crop[0]} x {crop[1]} crops and outlines only the lesion at their centre.",
            "Point at the lesion with `diffoseg predict --at X,Y,Z`, in LPS millimetres, "
            "or give it a crop of at most that size, centred on the lesion.",
            case.path,
        )
    image = on_lidc_scale(case.image) if facts.lidc and case.lidc_crop else case.image
    spacing = case.geometry.spacing if case.geometry.physical else None
    return prepare_image(image, spacing, spec, case.path)
