"""Input channels that tell the network where in the image each pixel lies."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from diffoseg.transforms.base import Keys, TensorTransform
from diffoseg.utils.settings import checked_arguments

Position = Literal["none", "centre", "axes"]

_CENTRE_REACH = 12


def position_channels(position: Position, spatial_dims: int) -> int:
    return {"none": 0, "centre": 1, "axes": spatial_dims}[position]


def pixel_indices(size: Sequence[int], device: torch.device | None = None) -> Tensor:
    """(axes, *size)."""
    axes = [torch.arange(length, dtype=torch.float32, device=device) for length in size]
    return torch.stack(torch.meshgrid(axes, indexing="ij"))


def position_maps(offsets: Tensor, lengths: Tensor, position: Position) -> Tensor:
    """(B, channels, *S), from each pixel's (B, axes, *S) offsets from its image's centre.

    Args:
        lengths: (B, axes), the images' sizes.
    """
    if position == "none":
        return offsets[:, :0]
    if position == "axes":
        return 4 * offsets / lengths.view(*lengths.shape, *[1] * lengths.shape[1])
    # Fading out makes any distance look alike, so the image may have any size.
    return 2 * torch.exp(-torch.hypot(offsets[:, -2:-1], offsets[:, -1:]) / _CENTRE_REACH)


def _image_maps(size: tuple[int, ...], position: Position) -> Tensor:
    lengths = torch.tensor([size])
    offsets = pixel_indices(size) - ((lengths - 1) / 2).view(1, -1, *[1] * len(size))
    return position_maps(offsets, lengths, position)[0]


# A data set's slices mostly share a size. A volume's maps are too large to keep.
_slice_maps = lru_cache(maxsize=1)(_image_maps)


class AddPositiond(TensorTransform):
    """Append the closeness to the image's "centre", or a coordinate for each of its "axes".

    Example:
        >>> import torch
        >>> from diffoseg.transforms import AddPositiond
        >>> AddPositiond("image", "axes", 2)({"image": torch.zeros(1, 8, 8)})["image"].shape
        torch.Size([3, 8, 8])
    """

    @checked_arguments
    def __init__(
        self, keys: Keys, position: Position, spatial_dims: Annotated[int, Field(ge=2, le=3)]
    ) -> None:
        super().__init__(keys)
        self.position, self.spatial_dims = position, spatial_dims

    def apply(self, values: Tensor, meta: dict[str, Any]) -> Tensor:
        size = tuple(values.shape[-self.spatial_dims :])
        maps = (_slice_maps if len(size) == 2 else _image_maps)(size, self.position)
        if values.ndim > maps.ndim:
            maps = maps.unsqueeze(1).expand(-1, values.shape[1], -1, -1)
        if values.is_cpu and not values.requires_grad:  # NumPy is quicker at it for one slice.
            return torch.from_numpy(np.concatenate([values.float().numpy(), maps.numpy()]))
        return torch.cat([values.float(), maps.to(values.device)])
