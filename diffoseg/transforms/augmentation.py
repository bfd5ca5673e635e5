"""Augmentation of a whole batch on its device, with a different draw for each image."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from diffoseg.config import AugmentSettings, derived
from diffoseg.networks.layers import over_space
from diffoseg.utils.rng import uniform


def augment(
    inputs: Tensor,
    raters: Tensor,
    settings: AugmentSettings,
    *,
    image_channels: int,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """Move inputs (B, C, *S) and masks (B, M, *S) alike in plane, then vary the intensities.

    Channels after `image_channels` hold positions. They move with the image and get no noise.
    """
    grid = _moved_grid(inputs, settings, generator)
    inputs = _warp(inputs, grid, "bilinear")
    raters = _warp(raters.float(), grid, "nearest").to(torch.int8)
    image = inputs[:, :image_channels]
    if contrast := derived(settings.contrast):
        gain, offset = contrast * (2 * uniform((2, *image.shape[:2]), generator, image.device) - 1)
        image.mul_(1 + over_space(gain, image)).add_(over_space(offset, image))
    if settings.noise:
        noise = torch.randn(image.shape, generator=generator, device=generator.device)
        image.add_(noise.to(image.device), alpha=settings.noise)
    return inputs, raters


def _moved_grid(inputs: Tensor, settings: AugmentSettings, generator: torch.Generator) -> Tensor:
    count, (rows, columns) = len(inputs), inputs.shape[-2:]
    turn, tilt, zoom, flip_x, flip_y = uniform((5, count), generator, inputs.device)
    angle = (2 * tilt - 1) * math.radians(derived(settings.rotation))
    if derived(settings.turns):
        # A quarter turn of an oblong patch would fill it with mirrored copies.
        ways = 4 if rows == columns else 2
        angle = angle + (turn * ways).floor() * 2 * math.pi / ways
    scale = 1 + (2 * zoom - 1) * derived(settings.zoom)
    flip_chance = 0.5 if derived(settings.flips) else 0
    x, y = (torch.where(flip < flip_chance, -scale, scale) for flip in (flip_x, flip_y))
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    aspect = rows / columns
    matrix = torch.stack([x * cos, -y * sin * aspect, zero, x * sin / aspect, y * cos, zero], 1)
    size = [count, 1, rows, columns]
    return functional.affine_grid(matrix.view(count, 2, 3), size, align_corners=False)


def _warp(maps: Tensor, grid: Tensor, mode: str) -> Tensor:
    planes = maps.flatten(1, -3)
    moved = functional.grid_sample(planes, grid, mode, "reflection", align_corners=False)
    return moved.view(maps.shape)
