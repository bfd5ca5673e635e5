"""Which noise levels sampling visits and training draws."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

_COSINE_OFFSET = 0.008
_HIGHEST_SAMPLED = 0.8
_HIGHEST_TRAINED = 0.95
_LEVEL_RATIO = 2.0


class Schedule(Protocol):
    def levels(self, steps: int) -> list[float]:
        """The rising levels at which the sampler calls the denoiser."""

    def training_levels(self, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Neighbouring levels a < b for each uniform number in `uniforms`."""


@dataclass(frozen=True)
class GeometricSchedule:
    """Levels evenly spaced in log(a), because a region of n pixels is decided near 1 / sqrt(n).

    Sampling starts at `first`, if that is above the lowest level of training.
    """

    lowest: float
    first: float = 0

    def levels(self, steps: int) -> list[float]:
        start = max(self.lowest, self.first)
        span = _HIGHEST_SAMPLED / start
        return [start * span ** (step / max(steps - 1, 1)) for step in range(steps)]

    def training_levels(self, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        a = self.lowest * (_HIGHEST_TRAINED / self.lowest) ** uniforms
        return a, (a * _LEVEL_RATIO).clamp_max(1)


def lowest_level(disputed_size: int) -> float:
    """A level at which the starting noise cannot yet decide a region of this many pixels."""
    return min(0.25 / math.sqrt(max(disputed_size, 1)), 0.03)


def default_steps(lowest: float) -> int:
    """Enough geometric levels to keep neighbours within a fixed ratio."""
    return 1 + math.ceil(math.log(_HIGHEST_SAMPLED / lowest, _LEVEL_RATIO))


@dataclass(frozen=True)
class CosineSchedule:
    """a(t) = f(t) / f(0), with f(t) = cos^2((t + s) / (1 + s) * pi / 2) and t from 0 to 1."""

    training_steps: int

    def levels(self, steps: int) -> list[float]:
        return cosine_level(torch.arange(steps, 0, -1, dtype=torch.float64) / steps).tolist()

    def training_levels(self, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        step = (uniforms * self.training_steps).floor()
        return (
            cosine_level((step + 1) / self.training_steps),
            cosine_level(step / self.training_steps),
        )


_START = math.cos(_COSINE_OFFSET / (1 + _COSINE_OFFSET) * math.pi / 2)


def cosine_level(time: Tensor) -> Tensor:
    angle = (time + _COSINE_OFFSET) / (1 + _COSINE_OFFSET) * math.pi / 2
    return (angle.cos() / _START).square().clamp_max(1)


def cosine_time(alpha_bar: Tensor) -> Tensor:
    """The inverse of `cosine_level`."""
    angle = (alpha_bar.sqrt() * _START).acos()
    return angle * 2 / math.pi * (1 + _COSINE_OFFSET) - _COSINE_OFFSET
