"""Moving between an image's own grid and the model's. A 2-D model leaves the slice axis alone."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform, SpatialResample
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from diffoseg.data.items import PHYSICAL, SOURCE, with_meta
from diffoseg.transforms.preprocessing import Keys, TensorTransform
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.labels import MISSING
from diffoseg.utils.resampling import resample
from diffoseg.utils.settings import checked_arguments

# Resampling blurs a little, which a smaller change of size would not repay.
_SAME_SIZE = 0.05
# In pixels.
_SAME_PLACE = 1e-3
# The ratio of pixel sizes beyond which an image is unlike the training data.
_FAR_SPACING = 3
# Resampling may always enlarge an image to the first count of pixels, and never past the second.
_ALWAYS_PIXELS, _MOST_PIXELS = 2**23, 2**29
_MOST_GROWTH = 32


class Resampled(TensorTransform):
    """Bring an image to `size`, or else to `spacing`, along as many last axes as that has.

    Args:
        assumed_spacing: The pixel size of an image that states none in millimetres.
        physical: Whether `spacing` is in millimetres. If not, every image has `assumed_spacing`.

    Example:
        >>> import torch
        >>> from diffoseg.transforms import Resampled
        >>> Resampled("image", size=(4, 4))({"image": torch.zeros(1, 3, 8, 8)})["image"].shape
        torch.Size([1, 3, 4, 4])
    """

    @checked_arguments
    def __init__(
        self,
        keys: Keys,
        *,
        spacing: tuple[PositiveFloat, ...] | None = None,
        size: tuple[PositiveInt, ...] | None = None,
        assumed_spacing: tuple[PositiveFloat, ...] | None = None,
        physical: bool = True,
    ) -> None:
        super().__init__(keys)
        self.spacing, self.size, self.physical = spacing, size, physical
        self.assumed_spacing = assumed_spacing or spacing

    def shape_for(self, shape: Sequence[int], spacing: Sequence[float] | None) -> tuple[int, ...]:
        """The shape that an image gets. `spacing` is in millimetres, if it is known."""
        if self.size is not None:
            return (*shape[: -len(self.size)], *self.size)
        if self.spacing is None or self.assumed_spacing is None:
            return tuple(shape)
        dims = len(self.spacing)
        pixel = spacing[-dims:] if spacing is not None and self.physical else self.assumed_spacing
        zooms = [have / want for have, want in zip(pixel, self.spacing, strict=True)]
        return tuple(shape[:-dims]) + tuple(
            size if abs(zoom - 1) < _SAME_SIZE else max(round(size * zoom), 1)
            for size, zoom in zip(shape[-dims:], zooms, strict=True)
        )

    def apply(self, values: Tensor, meta: dict[str, Any]) -> Tensor:
        own = values.shape[1:]
        spacing = spacing_of(meta["affine"], len(own)) if meta.get(PHYSICAL, True) else None
        shape = self.shape_for(own, spacing)
        if self.size is None and self.spacing is not None:
            self._check_spacing(spacing, own, shape, meta.get(SOURCE))
        if shape == own and values.dtype == torch.float32:
            return values
        meta["affine"] = torch.tensor(resized_affine(meta["affine"], own, shape))
        return resample(values, shape)

    def _check_spacing(
        self, spacing: Sequence[float] | None, own: Sequence[int], shape: Sequence[int], path: Any
    ) -> None:
        dims = len(self.spacing or ())
        usual = (self.assumed_spacing or ())[-dims:]
        pixel = spacing[-dims:] if spacing is not None and self.physical else usual
        cause = (
            f"its pixels measure {_sizes(pixel)} mm, and the training data's {_sizes(usual)} mm."
        )
        fix = "Check the spacing and its unit in the image's header."
        before, after = math.prod(own), math.prod(shape)
        if after > max(before, _ALWAYS_PIXELS, min(_MOST_GROWTH * before, _MOST_PIXELS)):
            cause += f" Resampling would make it {_sizes(shape)} pixels, which is over the limit."
            raise DiffosegError(cause, f"{fix} If it is right, crop the image.", path)
        if any(max(a / b, b / a) > _FAR_SPACING for a, b in zip(pixel, usual, strict=True)):
            log.warning(f"{path or 'An image'}: {cause} Its masks may be wrong or empty. {fix}")


def _sizes(values: Sequence[float]) -> str:
    return " x ".join(f"{value:g}" for value in values)


class RestoreGridd(MapTransform):
    """Put (N, *S) masks back on the grid that `LoadCased` read their image on.

    A mask that is no MetaTensor is taken to cover the preprocessed image at `image_key`.

    Example:
        >>> import torch
        >>> from diffoseg.transforms import RestoreGridd
        >>> item = diffoseg.data.MultiRaterDataset("diffoseg-demo/phantoms")[0]
        >>> RestoreGridd()(item | {"pred": torch.ones(5, 16, 16)})["pred"].shape
        torch.Size([5, 32, 32])
    """

    @checked_arguments
    def __init__(self, keys: Keys = "pred", image_key: str = "image") -> None:
        super().__init__(keys)
        self.image_key = image_key

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item = dict(data)
        for key in self.key_iterator(item):
            masks, meta = item[key], dict(getattr(item[key], "meta", {}))
            if "spatial_shape" not in meta:
                masks, image = torch.as_tensor(masks), item.get(self.image_key)
                if image is None or "spatial_shape" not in getattr(image, "meta", {}):
                    cause = f"neither the masks nor {self.image_key!r} say what grid the image had."
                    raise DiffosegError(cause, "Keep the preprocessed image in the dictionary.")
                affine = resized_affine(image.affine, image.shape[1:], masks.shape[1:])
                meta = image.meta | {"affine": affine}
            masks, shape = masks.as_subclass(Tensor), original_shape(meta)
            if masks.ndim != 1 + len(shape):
                cause = f"{key} is {tuple(masks.shape)}, but its image was {shape}."
                raise DiffosegError(cause, "Pass one image's masks, as (samples, *spatial).")
            if not covers_original(meta, masks.shape[1:]):
                mapping = np.linalg.solve(np.asarray(meta["affine"]), meta["original_affine"])
                turn = SpatialResample(mode="nearest", padding_mode="zeros")
                moved = turn(MetaTensor(masks), torch.as_tensor(mapping), shape)
                masks = moved.as_subclass(Tensor).to(masks.dtype)
            meta["affine"] = torch.as_tensor(meta["original_affine"])
            masks = resample_masks(masks, shape)
            like = item[key] if isinstance(item[key], MetaTensor) else MetaTensor(masks)
            item[key] = with_meta(masks, meta, like)
            item[key].applied_operations = []
        return item


def spacing_of(affine: Any, dims: int) -> tuple[float, ...]:
    return tuple(np.linalg.norm(np.asarray(affine)[:-1, :dims], axis=0).round(6).tolist())


def resized_affine(affine: Any, shape: Sequence[int], new_shape: Sequence[int]) -> np.ndarray:
    """For the same field of view in `new_shape` pixels."""
    change = np.eye(len(affine))
    for axis, (old, new) in enumerate(zip(shape, new_shape, strict=True)):
        change[axis, axis], change[axis, -1] = old / new, (old / new - 1) / 2
    return np.asarray(affine) @ change


def original_shape(meta: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(np.asarray(meta["spatial_shape"]).tolist())


def covers_original(meta: Mapping[str, Any], shape: Sequence[int]) -> bool:
    """Whether an array of `shape` has the axes and field of view that its file was read with."""
    expected = resized_affine(meta["original_affine"], meta["spatial_shape"], shape)
    drift = np.abs(np.asarray(meta["affine"]) - expected)[:3]
    return bool(drift.max() <= _SAME_PLACE * np.abs(expected[:3, :3]).max())


def resample_masks(masks: Tensor, shape: Sequence[int]) -> Tensor:
    """(M, *S) -> (M, *shape): each new pixel takes the class that covers most of it."""
    if masks.shape[1:] == tuple(shape):
        return masks
    resampled = masks.new_zeros(len(masks), *shape)
    for mask, result in zip(masks, resampled, strict=True):
        if int(mask.flatten()[0]) == MISSING:
            result.fill_(MISSING)
            continue
        best = torch.zeros(result.shape, device=masks.device)
        for label in range(int(mask.max()) + 1):
            cover = resample(mask == label, shape)
            # Rounding must not decide a tie, which goes to the lower class.
            result[cover > best + 1e-6] = label
            best = best.maximum(cover)
    return resampled
