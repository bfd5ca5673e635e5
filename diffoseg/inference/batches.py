"""From what a caller passes to prepared images, and from masks back to a batch."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffoseg.bundle.pipeline import prepare_image
from diffoseg.bundle.spec import ModelSpec
from diffoseg.consensus.target import checked_classes
from diffoseg.inferers.diffusion import Given
from diffoseg.transforms.resampling import resample_masks
from diffoseg.utils.errors import DiffosegError


@dataclass(frozen=True)
class Prepared:
    """A normalised image on the working grid. `repeat` counts its earlier copies in the batch."""

    image: Tensor
    own_shape: tuple[int, ...]
    repeat: int = 0
    given: Given | None = None


def prepare_batch(
    images: Any, spacing: Sequence[float] | None, spec: ModelSpec
) -> Iterator[Prepared]:
    batch = as_array(images)
    if batch.ndim not in (4, 5) or batch.size == 0:
        raise DiffosegError(
            f"images has the shape {batch.shape}.",
            "Pass (batch, channels, rows, columns). For volumes, put slices before rows.",
        )
    if spacing is not None and (np.shape(spacing) != (batch.ndim - 2,) or not min(spacing) > 0):
        raise DiffosegError(f"spacing is {spacing}.", "Give one positive size per spatial axis.")
    copies: Counter[bytes] = Counter()
    for image in batch:
        prepared = prepare_image(image, spacing, spec)
        seen = digest(prepared)
        yield Prepared(prepared, image.shape[1:], copies[seen])
        copies[seen] += 1


def with_given(
    batch: Iterable[Prepared], given: Any, reference_rater: Tensor, num_classes: int
) -> Iterator[Prepared]:
    """`batch`, each image with its mask from the (B, *S) classes `given`."""
    batch, masks = list(batch), torch.from_numpy(np.array(as_array(given)))
    if masks.shape != (wanted := (len(batch), *batch[0].own_shape)):
        raise DiffosegError(
            f"given has the shape {tuple(masks.shape)}.", f"Pass one mask per image: {wanted}."
        )
    for prepared, mask in zip(batch, masks, strict=True):
        classes = checked_classes(mask[None, None], num_classes)[0].to(torch.int8)
        if classes.min() < 0:
            raise DiffosegError("a given mask is -1, which means not read.", "Give a real one.")
        classes = resample_masks(classes, prepared.image.shape[1:], num_classes)
        yield replace(prepared, given=Given(classes[0], reference_rater))


def as_array(images: Any) -> np.ndarray:
    if isinstance(images, Tensor):
        plain = images.detach().cpu().as_subclass(Tensor)
        return (plain.float() if plain.is_floating_point() else plain).numpy()
    array = np.asarray(images)
    if array.dtype.kind not in "buif":
        raise DiffosegError(
            f"images is a {type(images).__name__} that does not hold real numbers.",
            "Pass a tensor or an array. For files, use diffoseg.predict.",
        )
    return array


def batched(masks: list[Tensor], images: Any) -> Tensor:
    stacked = masks[0].unsqueeze(0) if len(masks) == 1 else torch.stack(masks)
    return stacked.to(images.device) if isinstance(images, Tensor) else stacked


def digest(image: Tensor) -> bytes:
    return hashlib.blake2b(image.contiguous().numpy().data, digest_size=16).digest()
