"""Layers for two or three spatial axes."""

from typing import Any, TypeVar, cast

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


class ConvNormReLU(nn.Sequential):
    def __init__(self, dims: int, inputs: int, outputs: int, stride: int = 1) -> None:
        layer = conv(dims, inputs, outputs, bias=False, stride=stride)
        super().__init__(layer, Norm[Norm.BATCH, dims](outputs), nn.ReLU(inplace=True))

    def forward(self, maps: Tensor) -> Tensor:
        layer, norm, _ = cast(Any, self)
        if norm.training or not _sampling():
            return super().forward(maps)
        # Folding the normalisation into the kernel spares a copy of the maps.
        scale = (norm.running_var + norm.eps).rsqrt_().mul_(norm.weight)
        kernel = layer.weight * scale.view(-1, *[1] * (maps.ndim - 1))
        bias = norm.bias.addcmul(norm.running_mean, scale, value=-1)
        convolve = functional.conv2d if maps.ndim == 4 else functional.conv3d
        return convolve(maps, kernel, bias, layer.stride, layer.padding, layer.dilation).relu_()


def padded(maps: Tensor, multiple: int, mode: str, *, two_blocks: bool = False) -> Tensor:
    """(B, C, *S) with sides that are multiples, and with `two_blocks` at least twice that."""
    # Arithmetic without branches, so that an export holds for any size.
    amounts = []
    for side in maps.shape[:1:-1]:
        blocks = (side + multiple - 1) // multiple
        if two_blocks:  # Not 1 // blocks, which ONNX Runtime rewrites as if it were exact.
            blocks = blocks + 2 // (blocks + 1)
        amounts += [0, blocks * multiple - side]
    return functional.pad(maps, amounts, mode)


def zeroed(module: Module) -> Module:
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


def halve(maps: Tensor) -> Tensor:
    if maps.ndim == 4 or not (maps.is_cpu and _sampling()):
        return (functional.avg_pool2d if maps.ndim == 4 else functional.avg_pool3d)(maps, 2)
    # PyTorch's 3-D pooling takes five times as long.
    for axis in (2, 3, 4):
        before = (slice(None),) * axis
        maps = maps[*before, :-1:2] + maps[*before, 1::2]
    return maps.div_(8)


def resize(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Linear interpolation of (B, C, *S) maps."""
    mode = "bilinear" if maps.ndim == 4 else "trilinear"
    return functional.interpolate(maps, size, mode=mode)


def _sampling() -> bool:
    """Exports and `torch.compile` get the plain layers."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return torch.is_inference_mode_enabled()


def pointwise(layer: Any, maps: Tensor) -> Tensor:
    """`layer(maps)` for a 1 x 1 convolution to few channels, as a quicker product of matrices."""
    kernel = layer.weight.flatten(1).expand(maps.shape[0], -1, -1)
    mixed = layer.bias.unsqueeze(1).baddbmm(kernel, maps.flatten(2))
    # After `unflatten`, the ONNX exporter of PyTorch 2.4 no longer knows the number of axes.
    return mixed.view(*mixed.shape[:2], *maps.shape[2:])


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
