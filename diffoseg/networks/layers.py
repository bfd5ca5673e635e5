"""Layers for two or three spatial axes."""

from functools import cache
from typing import Any, TypeVar

import torch
from monai.networks.layers import Conv, Norm
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.utils.devices import in_fast_layout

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
    mode = "bilinear" if maps.ndim == 4 else "trilinear"
    if _sampling_on_cpu(maps) and maps.shape[1] == 1:
        # PyTorch takes one channel for channels-last, which is then twice as slow.
        return functional.interpolate(maps.transpose(0, 1), size, mode=mode).transpose(0, 1)
    return functional.interpolate(maps, size, mode=mode)


def narrow_conv(layer: Any, maps: Tensor) -> Tensor:
    """`layer(maps)`. A CPU takes as long for one output channel as for 16, unless it is asked to
    filter each input channel apart."""
    if not (_sampling_on_cpu(maps) and maps.ndim == 4 and layer.out_channels == 1):
        return layer(maps)
    channels, kernels = layer.in_channels, layer.weight.transpose(0, 1)
    each = functional.conv2d(maps, kernels, padding=layer.padding, groups=channels)
    return functional.linear(each.movedim(1, -1), _ones(channels), layer.bias).movedim(-1, 1)


@cache
def _ones(channels: int) -> Tensor:
    return torch.ones(1, channels)


def _sampling_on_cpu(maps: Tensor) -> bool:
    return maps.is_cpu and torch.is_inference_mode_enabled() and not torch.jit.is_tracing()


def for_each_sample(maps: Tensor, count: int, rows: Tensor | None = None) -> Tensor:
    """(B, C, *S) -> (B * count, C, *S), or only some `rows` of that."""
    return in_fast_layout(maps.repeat_interleave(count, 0) if rows is None else maps[rows // count])


def over_space(vectors: Tensor, like: Tensor) -> Tensor:
    """(B, C) -> (B, C, 1, ...), to broadcast against maps."""
    return vectors.view(*vectors.shape, *[1] * (like.ndim - 2))


def pool_where(maps: Tensor, weight: Tensor) -> Tensor:
    """sum(weight * maps) / (sum(weight) + 1) over space: (B, C, *S), (B, 1, *S) -> (B, C).

    Unlike a plain mean, this does not change with the amount of background around the lesion.
    """
    weight = weight.flatten(2)
    # A product of matrices makes no map of the full size, forwards or backwards.
    pooled = (weight.to(maps.dtype) @ maps.flatten(2).transpose(1, 2))[:, 0]
    return pooled / (weight.sum(2) + 1)
