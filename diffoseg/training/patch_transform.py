"""Running the user's transform on each patch of a batch, repeatably."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from monai.data import MetaTensor
from monai.transforms import Compose, Randomizable
from torch import Tensor

from diffoseg.bundle.pipeline import transformed
from diffoseg.utils.errors import DiffosegError, unwrapped
from diffoseg.utils.labels import MISSING
from diffoseg.utils.rng import all_global_seeds, seeded

_CONTRACT = (
    'A transform takes one patch as {"image": (C, *S), "raters": (M, *S)}, and returns both with '
    "their channels as they were and one size for every patch."
)


def transform_name(transform: object) -> str:
    """Enough to notice that a resumed run was given another transform."""
    if isinstance(transform, Compose):
        return "+".join(map(transform_name, transform.transforms))
    return getattr(transform, "__name__", type(transform).__name__)


def transform_patches(
    batch: dict[str, Tensor], transform: Callable[[Any], Any], key: tuple, size_multiple: int
) -> dict[str, Tensor]:
    """The new "image" and "raters", and an "affine" from each new pixel to its old place."""
    images, raters = batch["image"].float(), batch["raters"]
    missing = raters.flatten(2)[:, :, 0] == MISSING
    largest = int(raters.max())
    with all_global_seeds(*key, "transform", also=Randomizable.R):
        if isinstance(transform, Randomizable):
            transform.set_random_state(seeded(*key, "transform").initial_seed() % 2**32)
        items = [_one(transform, *patch) for patch in zip(images, raters, strict=True)]
    size = items[0]["image"].shape[1:]
    for item in items:
        shapes = (tuple(item["image"].shape), tuple(item["raters"].shape))
        if (
            shapes != ((images.shape[1], *size), (raters.shape[1], *size))
            or len(size) != images.ndim - 2
        ):
            raise DiffosegError(
                f"the transform turned an image of {tuple(images.shape[1:])} into {shapes[0]}, and "
                f"masks of {tuple(raters.shape[1:])} into {shapes[1]}.",
                _CONTRACT,
            )
    if any(side % size_multiple for side in size):
        cause = f"the transform gives patches of {tuple(size)}."
        raise DiffosegError(cause, f"Make each side a multiple of {size_multiple}.")
    new_images, new_raters = (
        torch.stack([item[name].as_subclass(Tensor).float() for item in items])
        for name in ("image", "raters")
    )
    # Padding and rotation put zeros around a missing rater's mask.
    new_raters[missing] = MISSING
    read = new_raters[~missing]
    if (read - read.round().clamp(0, max(largest, 0))).abs().gt(1e-3).any():
        raise DiffosegError(
            'the transform left values in "raters" that are not class indices.',
            'Move masks with mode="nearest", and change the intensities of "image" alone.',
        )
    return {
        "image": new_images,
        "raters": new_raters.round().to(torch.int8),
        "affine": torch.stack([_affine(item, len(size)) for item in items]),
    }


def _one(transform: Callable[[Any], Any], image: Tensor, masks: Tensor) -> dict[str, Tensor]:
    try:
        result = transformed(transform, {"image": MetaTensor(image), "raters": MetaTensor(masks)})
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        first = unwrapped(error)
        cause = f"the transform failed on a patch ({type(first).__name__}: {first})."
        raise DiffosegError(cause, _CONTRACT) from error
    # MONAI's random crops return a list, even of one.
    item = result[0] if isinstance(result, list) and len(result) == 1 else result
    if not (isinstance(item, Mapping) and {"image", "raters"} <= item.keys()):
        got = list(item) if isinstance(item, Mapping) else f"a {type(item).__name__}"
        raise DiffosegError(f"the transform returned {got}.", _CONTRACT)
    return {
        name: item[name] if isinstance(item[name], Tensor) else torch.tensor(item[name].copy())
        for name in ("image", "raters")
    }


def _affine(item: Mapping[str, Tensor], dims: int) -> Tensor:
    """(axes, axes + 1). MONAI's spatial transforms keep it up to date."""
    affine = getattr(item["image"], "affine", torch.eye(4))
    return affine[:dims, [*range(dims), -1]].float()
