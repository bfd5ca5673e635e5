"""A rater's outline on a whole scan, as the crop that a centred model takes."""

from diffoseg.bundle.spec import ModelSpec
from diffoseg.data.case import Case
from diffoseg.transforms.lesion_crops import Crops, crop_around, lesions_in
from diffoseg.transforms.loading import exceeds
from diffoseg.utils.errors import DiffosegError


def centred_on_outline(case: Case, rater: str, spec: ModelSpec) -> Case:
    """The slices of the largest outline, cut as `--at` cuts them. A crop is left as it is."""
    if spec.dims != 2 or not (spec.largest_crop and exceeds(case.image.shape, spec.largest_crop)):
        return case
    largest = max(lesions_in(case.masks[rater]), key=lambda lesion: lesion.size, default=None)
    if largest is None:
        raise DiffosegError(
            f"the mask by {rater!r} is empty, so nothing says where in this scan to look.",
            "Remove the case, or give a crop centred on what the rater passed over.",
            case.path,
        )
    return crop_around(case.with_raters({rater: rater}), largest, Crops(case, spec.fingerprint))
