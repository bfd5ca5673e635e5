"""The noise level at each timestep. Timestep 0 has the least noise, and T - 1 the most."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

TIMESTEPS = 250
LARGEST_LOWEST_LEVEL = 0.03

_COSINE_OFFSET = 0.008
_COSINE_START = math.cos(_COSINE_OFFSET / (1 + _COSINE_OFFSET) * math.pi / 2)
_HIGHEST_SAMPLED = 0.8
_HIGHEST_TRAINED = 0.95
_LEVEL_RATIO = 2.0


@dataclass(frozen=True)
class GeometricSchedule:
    """Evenly spaced in log(alpha_bar), because a region of n pixels is decided near 1 / sqrt(n).

    Timesteps need not be whole. Sampling starts at `first`, if that is above `lowest`.
    """

    length: int
    lowest: float
    first: float = 0

    @property
    def _log_step(self) -> float:
        return math.log(self.lowest / _HIGHEST_TRAINED) / (self.length - 1)

    def alpha_bar(self, timesteps: Tensor) -> Tensor:
        return _HIGHEST_TRAINED * (self._log_step * timesteps).exp()

    def timesteps_at(self, alpha_bar: Tensor) -> Tensor:
        return (alpha_bar / _HIGHEST_TRAINED).log() / self._log_step

    def previous_alpha_bar(self, timesteps: Tensor) -> Tensor:
        return (self.alpha_bar(timesteps) * _LEVEL_RATIO).clamp_max(1)

    def training_timesteps(self, uniforms: Tensor) -> Tensor:
        return (1 - uniforms) * (self.length - 1)

    def sampling_timesteps(self, steps: int) -> Tensor:
        ends = torch.tensor([max(self.lowest, self.first), _HIGHEST_SAMPLED], dtype=torch.float64)
        first, last = self.timesteps_at(ends).tolist()
        return torch.linspace(first, last, steps, dtype=torch.float64)


def lowest_level(disputed_size: int) -> float:
    """An alpha_bar at which the starting noise cannot yet decide a region of this many pixels."""
    return min(0.25 / math.sqrt(max(disputed_size, 1)), LARGEST_LOWEST_LEVEL)


def default_steps(lowest: float) -> int:
    """Enough geometric steps to keep neighbouring noise levels within a fixed ratio."""
    return 1 + math.ceil(math.log(_HIGHEST_SAMPLED / lowest, _LEVEL_RATIO))


@dataclass(frozen=True)
class CosineSchedule:
    """alpha_bar(t) = f((t + 1) / T) / f(0), with f(u) = cos^2((u + s) / (1 + s) * pi / 2)."""

    length: int

    def alpha_bar(self, timesteps: Tensor) -> Tensor:
        time = (timesteps + 1) / self.length
        angle = (time + _COSINE_OFFSET) / (1 + _COSINE_OFFSET) * math.pi / 2
        return (angle.cos() / _COSINE_START).square().clamp_max(1)

    def timesteps_at(self, alpha_bar: Tensor) -> Tensor:
        angle = (alpha_bar.sqrt() * _COSINE_START).acos()
        return self.length * (angle * 2 / math.pi * (1 + _COSINE_OFFSET) - _COSINE_OFFSET) - 1

    def previous_alpha_bar(self, timesteps: Tensor) -> Tensor:
        return self.alpha_bar(timesteps - 1)

    def training_timesteps(self, uniforms: Tensor) -> Tensor:
        return (uniforms * self.length).long()

    def sampling_timesteps(self, steps: int) -> Tensor:
        return torch.arange(steps, 0, -1, dtype=torch.float64) * self.length / steps - 1
