"""From what a caller passes as images to one MetaTensor for each."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from diffoseg.consensus.target import checked_classes
from diffoseg.data.items import PHYSICAL, placed
from diffoseg.io.geometry import Geometry
from diffoseg.transforms.resampling import spacing_of
from diffoseg.utils.errors import DiffosegError


def each_image(images: Any, spacing: Sequence[float] | None) -> Iterator[MetaTensor]:
    """Without `spacing`, images that diffoseg has read give their own."""
    batch = as_array(images)
    if batch.ndim not in (4, 5) or batch.size == 0:
        raise DiffosegError(
            f"images has the shape {batch.shape}.",
            "Pass (batch, channels, rows, columns). For volumes, put slices before rows.",
        )
    dims = batch.ndim - 2
    if spacing is not None and (np.shape(spacing) != (dims,) or not min(spacing) > 0):
        raise DiffosegError(f"spacing is {spacing}.", "Give one positive size per spatial axis.")
    for index, image in enumerate(batch):
        own = _own_spacing(images, index, dims) if spacing is None else tuple(map(float, spacing))
        geometry = Geometry(own or (1.0,) * dims, physical=own is not None)
        yield placed(np.array(image, np.float32, order="C"), geometry)


def _own_spacing(images: Any, index: int, dims: int) -> tuple[float, ...] | None:
    if not ((isinstance(images, MetaTensor) and images.is_batch) or len(images) == 1):
        return None  # A stack of MetaTensors keeps only the first one's place.
    meta = getattr(images[index], "meta", {})
    whole = len(meta.get("spatial_shape", ())) == dims
    return spacing_of(meta["affine"], dims) if whole and meta.get(PHYSICAL) else None


def given_masks(given: Any, shape: tuple[int, ...], num_classes: int) -> Tensor:
    """The (B, *S) classes that someone drew, checked."""
    masks = torch.from_numpy(np.array(as_array(given)))
    if masks.shape != shape:
        raise DiffosegError(
            f"given has the shape {tuple(masks.shape)}.", f"Pass one mask per image: {shape}."
        )
    classes = checked_classes(masks.unsqueeze(1), num_classes)[:, 0].to(torch.int8)
    if classes.min() < 0:
        raise DiffosegError("a given mask is -1, which means not read.", "Give a real one.")
    return classes


def as_array(images: Any) -> np.ndarray:
    if isinstance(images, Tensor):
        plain = images.as_subclass(Tensor).detach().cpu()
        return (plain.float() if plain.is_floating_point() else plain).numpy()
    array = np.asarray(images)
    if array.dtype.kind not in "buif":
        raise DiffosegError(
            f"images is a {type(images).__name__} that does not hold real numbers.",
            "Pass a tensor or an array. For files, use diffoseg.predict.",
        )
    return array
