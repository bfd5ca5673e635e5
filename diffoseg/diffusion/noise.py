"""The randomness that a network samples with. Each image has its own, however it is batched."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from typing import Self

import numpy as np
import torch
from torch import Tensor

from diffoseg.diffusion.clicks import obeying
from diffoseg.diffusion.scheduler import CategoricalScheduler
from diffoseg.utils.boxes import Box, box_shape, intersection, relative, whole_box
from diffoseg.utils.devices import sent
from diffoseg.utils.rng import seed_of, seeded

# By number of spatial axes: the side of the blocks of a field that are seeded apart.
_BLOCK = {2: 32, 3: 12}
# In standard deviations of the smoothing kernel.
_REACH = 4
_STEPS_AT_ONCE = 16


class OneImageOnlyError(Exception):
    """A batch was asked for one image's noise. The inferer then samples its images one by one."""


@dataclass(frozen=True)
class NoiseSource:
    """Decides the noise of some `samples`, by their numbers, in one `box` of an image.

    All boxes of an image have its `key`, so those of one shape share their noise. That holds the
    slices of a sample together, even if the network ignores the rater quantiles.
    """

    key: object
    samples: Sequence[int]
    box: Box


@dataclass(frozen=True)
class SamplingNoise:
    """The randomness of N samples of each of B images.

    A method that draws with `rater_quantiles`, `normal` and `smooth_normal` gets whole batches.
    `quantiles` and `generator` are those of one image, so a method that uses either gets its
    images one by one, after they were encoded together.

    Attributes:
        rater_quantiles: (B, N) uniform numbers: a sample is tight at 0 and generous at 1. It keeps
            its own in every slice and tile.
        stratified: The samples should cover the range evenly. Their rater quantiles then do.
        level_sets: The samples' votes are to estimate probabilities. So a network may leave out
            its fields and its denoiser, which would only blur those.
        scheduler, alpha_bars: What a reverse chain steps with, and its rising noise levels.
        clicks: (B, *S) classes that are known, and -1 elsewhere. The inferer has the samples obey
            them in the end, and a method does better to heed them sooner, through `obeyed`.
    """

    rater_quantiles: Tensor
    sources: Sequence[NoiseSource]
    stratified: bool = False
    level_sets: bool = False
    scheduler: CategoricalScheduler | None = None
    alpha_bars: Sequence[float] = ()
    clicks: np.ndarray | None = None

    @classmethod
    def median(cls, images: Tensor) -> Self:
        """For one typical mask of each of (B, C, *S) images."""
        source = NoiseSource(0, [0], whole_box(images.shape[2:]))
        return cls(images.new_full((images.shape[0], 1), 0.5), [source], True, True)

    @property
    def count(self) -> int:
        """N."""
        return len(self.sources[0].samples)

    @property
    def device(self) -> torch.device:
        return self.rater_quantiles.device

    @property
    def quantiles(self) -> Tensor:
        """(N,): the rater quantiles of the one image."""
        self.require_one_image()
        return self.rater_quantiles[0]

    @property
    def generator(self) -> torch.Generator:
        """The one image's seeded generator."""
        self.require_one_image()
        return self._generators[0]

    def require_one_image(self) -> None:
        if len(self.sources) > 1:
            raise OneImageOnlyError

    def of_image(self, row: int) -> Self:
        own = slice(row, row + 1)
        quantiles, clicks = self.rater_quantiles[own], self.clicks
        clicks = None if clicks is None else clicks[own]
        return replace(self, rater_quantiles=quantiles, sources=self.sources[own], clicks=clicks)

    def clicked(self) -> list[tuple[int, np.ndarray]]:
        """The images that have clicks, each by its place in the batch."""
        each = () if self.clicks is None else self.clicks
        return [(image, own) for image, own in enumerate(each) if own.max() >= 0]

    def obeyed(self, logits: Tensor, rows: Tensor | None = None) -> Tensor:
        """(B * N, K, *S) logits, or some `rows` of those, bent so that they obey the clicks."""
        if not (clicked := self.clicked()):
            return logits
        logits = logits.float().clone()
        images = (torch.arange(len(logits)) if rows is None else rows.cpu()) // self.count
        for image, clicks in clicked:
            if len(own := (images == image).nonzero()[:, 0]):
                logits[own] = obeying(logits[own], clicks)
        return logits

    def normal(self, *shape: int) -> Tensor:
        """(B, N, *shape) standard normal numbers, and other ones at each call.

        Stratified samples form a Latin hypercube: each axis has every quantile once.
        """
        size = (self.rater_quantiles.shape[0], self.count, *shape)
        if self.stratified and self.count == 1:
            return self.rater_quantiles.new_zeros(size)
        drawn = torch.stack(
            [torch.randn(size[1:], generator=own, device=own.device) for own in self._generators]
        )
        if self.stratified:
            drawn = torch.special.ndtri((drawn.argsort(1) + 0.5) / self.count)
        return drawn.to(self.device)

    def smooth_normal(self, sigma: float) -> Tensor:
        """(B, N, *S) standard normal fields: white noise under a Gaussian of `sigma` pixels.

        A value depends on its sample and its place alone, so tiles agree where they overlap.
        """
        # Noise on a grid of that step is as good as on every pixel, at a fraction of the cost.
        starts = np.array([[side.start for side in source.box] for source in self.sources])
        firsts, sides = (starts / sigma).astype(int) - _REACH, box_shape(self.sources[0].box)
        counts = [int(side / sigma) + 2 * _REACH + 2 for side in sides]
        knots = [
            _white_noise(source, tuple(map(slice, first.tolist(), (first + counts).tolist())))
            for source, first in zip(self.sources, firsts, strict=True)
        ]
        fields = sent(torch.from_numpy(np.stack(knots)), self.device)
        for start, first, side, count in zip(starts.T, firsts.T, sides, counts, strict=True):
            places = (start[:, None, None] + np.arange(side)) / sigma
            distances = places - (first[:, None, None] + np.arange(count)[:, None])
            kernel = np.exp(-0.5 * distances**2) * (np.abs(distances) < _REACH)
            kernel = (kernel / np.linalg.norm(kernel, axis=1, keepdims=True)).astype(np.float32)
            fields = fields.movedim(2, -1)
            smoothed = fields.flatten(1, -2) @ sent(torch.from_numpy(kernel), self.device)
            fields = smoothed.view(*fields.shape[:-1], side)
        return fields

    def smooth_gumbel(self, sigma: float, count: int) -> Tensor:
        """(B * N, count, *S) smooth fields, independent of each other and of `smooth_normal`'s."""
        fields = []
        for number in range(count):
            sources = [replace(own, key=(own.key, "class", number)) for own in self.sources]
            fields.append(replace(self, sources=sources).smooth_normal(sigma).flatten(0, 1))
        return -(-torch.special.log_ndtr(torch.stack(fields, 1))).clamp_min(1e-7).log()

    def uniforms(self, rows: Tensor | None = None) -> Iterator[Tensor]:
        """(B * N, *S) numbers for each step of a chain, or some `rows` of those.

        They are made on the host, from 16 bits each. That is several times quicker than PyTorch's
        generator, and the same on every device.
        """
        kept = slice(None) if rows is None else rows.cpu().numpy()
        steps = min(len(self.alpha_bars), _STEPS_AT_ONCE)
        size = (self.count, steps, *box_shape(self.sources[0].box))
        streams = [np.random.SFC64(seed_of(s.key, "noise", s.samples[0])) for s in self.sources]
        while True:
            words = np.concatenate([_words(stream, size) for stream in streams])[kept]
            for step in sent(torch.from_numpy(words), self.device).unbind(1):
                yield step.float().add_(2**15 + 0.5).div_(2**16)

    @cached_property
    def _generators(self) -> list[torch.Generator]:
        # A large image's samples come in several calls, which must not repeat each other.
        return [
            seeded(source.key, "noise", *filter(None, source.samples[:1]), device=self.device)
            for source in self.sources
        ]


def _words(stream: np.random.SFC64, shape: tuple[int, ...]) -> np.ndarray:
    count = math.prod(shape)
    return stream.random_raw(-(-count // 4)).view(np.int16)[:count].reshape(shape)


def _white_noise(source: NoiseSource, box: Box) -> np.ndarray:
    side = _BLOCK[len(box)]
    values = np.empty((len(source.samples), *box_shape(box)), np.float32)
    for corner in product(*(range(s.start // side * side, s.stop, side) for s in box)):
        block = tuple(slice(start, start + side) for start in corner)
        shared = intersection(block, box) or ()
        drawn = _block(repr(source.key), tuple(source.samples), corner)
        values[:, *relative(shared, box)] = drawn[:, *relative(shared, block)]
    return values


@lru_cache(maxsize=256)
def _block(key: str, samples: tuple[int, ...], corner: tuple[int, ...]) -> np.ndarray:
    shape = (_BLOCK[len(corner)],) * len(corner)
    streams = (np.random.default_rng(seed_of(key, "field", sample, corner)) for sample in samples)
    return np.stack([stream.standard_normal(shape, np.float32) for stream in streams])
