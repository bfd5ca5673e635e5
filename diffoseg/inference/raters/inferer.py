"""One image before the model, to be drawn as the panel, a trained or adapted rater, or a blend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from diffoseg.bundle.spec import ModelSpec
from diffoseg.inference.batches import Prepared
from diffoseg.inference.raters.blending import blend_masks, blend_samples
from diffoseg.inference.raters.correction import RaterCorrection
from diffoseg.inference.raters.misses import Outline, with_misses
from diffoseg.inference.raters.prompt import Prompt
from diffoseg.inferers.diffusion import Request, draw
from diffoseg.inferers.representative import pool_size, representatives
from diffoseg.metrics.fusion import best_expected_dice
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.utils.rng import seeded, uniform

# Prompts, with positive weights that sum to 1.
Mix = Sequence[tuple[Prompt, float]]

_SEGMENT_SAMPLES = 16
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class RaterInferer:
    """`key` decides all randomness. Every rater shares it, so their samples correspond."""

    network: MultiRaterNetwork
    spec: ModelSpec
    prepared: Prepared
    levels: Sequence[float]
    key: object

    def samples(self, mix: Mix, count: int, *, spread: bool) -> Tensor:
        """(N, *own_shape), drawn independently or spread evenly."""
        prompts, weights = zip(*mix, strict=True)
        each = [self._samples(prompt, count, spread) for prompt in prompts]
        if len(each) == 1:
            return each[0]
        if spread:
            uniforms = (0.5 + _GOLDEN * torch.arange(count)) % 1
        else:
            uniforms = uniform((count,), seeded(self.key, "blend"), each[0].device)
        return blend_samples(each, weights, uniforms, self.spec.num_classes)

    def requested(self, mix: Mix, count: int, *, representative: bool) -> Tensor:
        """(N, *own_shape): independent draws, or a set that stands for a larger, even spread."""
        if not representative:
            return self.samples(mix, count, spread=False)
        size = pool_size(count, math.prod(self.prepared.own_shape), self.network.pool_times)
        pool = self.samples(mix, size, spread=True)
        if size == count:
            return pool
        return pool[representatives(pool.numpy(), count, self.spec.num_classes)]

    def best(self, mix: Mix) -> Tensor:
        """(*own_shape): a rater's mask with the best expected Dice, or a blend of those."""
        prompts, weights = zip(*mix, strict=True)
        each = [self._best(prompt) for prompt in prompts]
        if len(each) == 1:
            return each[0]
        return blend_masks(each, weights, self.spec.num_classes)

    def outline(self, start: int | None, shape: tuple[int, ...]) -> Outline:
        samples = self._draw(start, _SEGMENT_SAMPLES, shape, spread=True)
        return Outline.of(samples, self.spec.num_classes)

    def _samples(self, prompt: Prompt, count: int, spread: bool) -> Tensor:
        shape = self._grid_for(prompt)

        def spares() -> Tensor:
            other = replace(self, key=(self.key, "spares"))
            return other._draw(prompt.start, max(count, _SEGMENT_SAMPLES), shape, spread=spread)

        samples = self._draw(prompt.start, count, shape, spread=spread)
        if prompt.misses:
            generator = seeded(self.key, "misses")
            samples = with_misses(samples, prompt.misses, spares, generator, spread=spread)
        return self._finished(samples, prompt.correction)

    def _best(self, prompt: Prompt) -> Tensor:
        if prompt == Prompt(prompt.start):
            samples = self._samples(prompt, _SEGMENT_SAMPLES, spread=True).numpy()
            return torch.from_numpy(best_expected_dice(samples, self.spec.num_classes))
        mask = self.outline(prompt.start, self._grid_for(prompt)).best(prompt.misses)
        return self._finished(mask.unsqueeze(0), prompt.correction)[0]

    def _grid_for(self, prompt: Prompt) -> tuple[int, ...]:
        """A habit works on the model's grid, and then moves the mask to the image's own."""
        plain = prompt.correction == RaterCorrection()
        return self.prepared.own_shape if plain else tuple(self.prepared.image.shape[1:])

    def _finished(self, masks: Tensor, correction: RaterCorrection) -> Tensor:
        if correction == RaterCorrection():
            return masks
        # NumPy's zeros take no memory until written, and most of a volume never is.
        finished = torch.from_numpy(np.zeros((len(masks), *self.prepared.own_shape), np.uint8))
        for mask, target in zip(masks, finished, strict=True):
            correction.paint(target, mask, self.prepared.image, self.spec)
        return finished

    def _draw(
        self, start: int | None, count: int, shape: tuple[int, ...], *, spread: bool
    ) -> Tensor:
        given = self.prepared.given
        prompt = None if start is None else torch.eye(len(self.spec.fingerprint.raters))[start]
        if given is not None and start is not None and given.reference_rater[start]:
            # The network has never drawn a rater from that rater's own mask.
            given = replace(given, reference_rater=torch.zeros_like(given.reference_rater))
        request = Request(count, prompt, self.levels, self.key, spread, given)
        return draw(self.network, self.spec, self.prepared.image, shape, request)
