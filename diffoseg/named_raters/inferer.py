"""The inferer for one image, as the panel, a trained or adapted rater, or a blend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from diffoseg.inference.prepared import PreparedImage
from diffoseg.inferers import CategoricalDiffusionInferer
from diffoseg.inferers.diffusion import KeyForEach
from diffoseg.inferers.representative import pool_size, representative_set
from diffoseg.metrics.fusion import best_expected_dice
from diffoseg.named_raters.blending import blend_masks, blend_samples
from diffoseg.named_raters.correction import RaterCorrection, WorkingGrid
from diffoseg.named_raters.misses import Outline, with_misses
from diffoseg.named_raters.prompt import Prompt
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.utils.rng import seeded, uniform

# Prompts, with positive weights that sum to 1.
Blend = Sequence[tuple[Prompt, float]]

_SEGMENT_SAMPLES = 16
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class RaterInferer:
    """Every rater shares the randomness, so their samples correspond."""

    inferer: CategoricalDiffusionInferer
    network: MultiRaterNetwork
    grid: WorkingGrid
    image: PreparedImage
    seed: object

    @property
    def key(self) -> object:
        return _key(self.seed, self.image.identity)

    def samples(self, blend: Blend, count: int, stratified: bool = False) -> Tensor:
        """(N, *output_size), drawn independently or spread evenly."""
        prompts, weights = zip(*blend, strict=True)
        each = [self._samples(prompt, count, stratified) for prompt in prompts]
        if len(each) == 1:
            return each[0]
        if stratified:
            uniforms = (0.5 + _GOLDEN * torch.arange(count)) % 1
        else:
            uniforms = uniform((count,), seeded(self.key, "blend"), each[0].device)
        return blend_samples(each, weights, uniforms, self.grid.num_classes)

    def representatives(self, blend: Blend, count: int) -> Tensor:
        size = pool_size(count, math.prod(self.image.output_size), self.network.pool_factor)
        return representative_set(self.samples(blend, size, True), count, self.network)

    def best(self, blend: Blend) -> Tensor:
        """(*output_size): a rater's mask with the best expected Dice, or a blend of those."""
        prompts, weights = zip(*blend, strict=True)
        each = [self._best(prompt) for prompt in prompts]
        return each[0] if len(each) == 1 else blend_masks(each, weights, self.grid.num_classes)

    def outline(self, start: int | None, size: tuple[int, ...]) -> Outline:
        return Outline.of(self.spread(start, size), self.grid.num_classes)

    def spread(
        self, start: int | None, size: tuple[int, ...], count: int = _SEGMENT_SAMPLES
    ) -> Tensor:
        """Masks whose votes estimate the probabilities. Noise would only blur those."""
        options = self.network.options
        plain = options.local or options.field_rho < 1 or self.inferer._batched
        exact = self.inferer.replace(_level_sets=plain)
        return replace(self, inferer=exact)._draw(start, count, size, True)

    def _samples(self, prompt: Prompt, count: int, stratified: bool) -> Tensor:
        size = self._size_for(prompt)

        def spares() -> Tensor:
            alone = replace(self.image, identity=("spares",), batch=None)
            other = replace(self, image=alone, seed=self.key)
            return other._draw(prompt.start, max(count, _SEGMENT_SAMPLES), size, stratified)

        samples = self._draw(prompt.start, count, size, stratified)
        if prompt.misses:
            generator = seeded(self.key, "misses")
            samples = with_misses(samples, prompt.misses, spares, generator, stratified=stratified)
        return self._corrected(samples, prompt.correction)

    def _best(self, prompt: Prompt) -> Tensor:
        if prompt == Prompt(prompt.start):
            samples = self.spread(prompt.start, self.image.output_size).numpy()
            return torch.from_numpy(best_expected_dice(samples, self.grid.num_classes))
        mask = self.outline(prompt.start, self._size_for(prompt)).best(prompt.misses)
        return self._corrected(mask.unsqueeze(0), prompt.correction)[0]

    def _size_for(self, prompt: Prompt) -> tuple[int, ...]:
        """A correction works on the model's grid, and then moves the mask to the image's own."""
        plain = prompt.correction == RaterCorrection()
        return self.image.output_size if plain else tuple(self.image.inputs.shape[1:])

    def _corrected(self, masks: Tensor, correction: RaterCorrection) -> Tensor:
        if correction == RaterCorrection():
            return masks
        # NumPy's zeros take no memory until written, and most of a volume never is.
        corrected = torch.from_numpy(np.zeros((len(masks), *self.image.output_size), np.uint8))
        for mask, target in zip(masks, corrected, strict=True):
            correction.paint(target, mask, self.image.inputs[: self.grid.channels], self.grid)
        return corrected

    def _draw(
        self, start: int | None, count: int, size: tuple[int, ...], stratified: bool
    ) -> Tensor:
        reference = self.image.reference
        if reference is not None and start is not None and reference.rater[start]:
            # The network has never drawn a rater from that rater's own mask.
            reference = replace(reference, rater=torch.zeros_like(reference.rater))
        inferer = self.inferer.replace(num_samples=count, representative=False)

        def draw(inputs: Tensor, key: object) -> Tensor:
            rater = None if start is None else torch.eye(self.network.options.num_raters)[start]
            options: dict = {"output_size": size, "stratified": stratified, "reference": reference}
            return inferer(inputs, self.network, rater, key=key, **options)

        # An inferer of the user's own may change the images, or expect them one at a time.
        own_inferer = type(inferer) is not CategoricalDiffusionInferer
        if self.image.batch is None or reference is not None or own_inferer:
            return draw(self.image.inputs[None], self.key)[0]
        batch, index = self.image.batch
        inferer._cache = batch.cache
        request = (start, count, size, stratified, self.seed, inferer.steps, inferer._level_sets)
        keys = (_key(self.seed, identity) for identity in batch.identities)
        return batch.masks(index, request, lambda: draw(batch.inputs, KeyForEach(keys)))


def _key(seed: object, identity: tuple[object, ...]) -> object:
    return (seed, *identity) if identity else seed
