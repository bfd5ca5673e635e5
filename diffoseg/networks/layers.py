"""Layers for two or three spatial axes."""

from typing import Any, TypeVar

from monai.networks.layers import Conv, Norm
from torch import Tensor, nn
from torch.nn import functional

Module = TypeVar("Module", bound=nn.Module)


def conv(dims: int, inputs: int, outputs: int, size: int = 3, **options: Any) -> nn.Module:
    """A convolution that keeps the size, or divides it by its stride."""
    padding = options.get("dilation", 1) * ((size - 1) // 2)
    return Conv[Conv.CONV, dims](inputs, outputs, size, padding=padding, **options)


def conv_norm_relu(
    dims: int, inputs: int, outputs: int, size: int = 3, **options: Any
) -> nn.Module:
    return nn.Sequential(
        conv(dims, inputs, outputs, size, bias=False, **options),
        Norm[Norm.BATCH, dims](outputs),
        nn.ReLU(inplace=True),
    )


def zeroed(module: Module) -> Module:
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


def halve(maps: Tensor) -> Tensor:
    return (functional.avg_pool2d if maps.ndim == 4 else functional.avg_pool3d)(maps, 2)


def resize(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Linear interpolation of (B, C, *S) maps."""
    return functional.interpolate(maps, size, mode="bilinear" if maps.ndim == 4 else "trilinear")


def over_space(vectors: Tensor, like: Tensor) -> Tensor:
    """(B, C) -> (B, C, 1, ...), to broadcast against maps."""
    return vectors.view(*vectors.shape, *[1] * (like.ndim - 2))


def pool_where(maps: Tensor, weight: Tensor) -> Tensor:
    """sum(weight * maps) / (sum(weight) + 1) over space: (B, C, *S), (B, 1, *S) -> (B, C).

    Unlike a plain mean, this does not change with the amount of background around the lesion.
    """
    space = tuple(range(2, maps.ndim))
    return (maps * weight).sum(space) / (weight.sum(space) + 1)
