"""Drawing the samples of many windows, with as few calls of the network as its kind allows."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffoseg.diffusion.scheduler import CategoricalScheduler
from diffoseg.inferers.chain import chain_from_uniforms, deterministic_chain, reverse_chain
from diffoseg.inferers.windows import Windows
from diffoseg.networks.base import MultiRaterNetwork, SamplingNoise
from diffoseg.networks.fast.local import LocalFastNetwork
from diffoseg.networks.fast.network import FastNetwork
from diffoseg.utils.devices import batch_factor, sent
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.local_noise import LocalNoise, smooth_normals
from diffoseg.utils.rng import random_words, seeded


@dataclass(frozen=True)
class Group:
    """The numbers of one image's samples that share a prompt, with the latent quantile of each.

    Attributes:
        key: Decides all their other randomness.
    """

    samples: np.ndarray
    quantiles: np.ndarray
    prompt: np.ndarray | None
    key: object


@dataclass(frozen=True)
class Drawn:
    """(R, K, *S) probabilities, each of one window and sample. A sample left out is empty."""

    windows: np.ndarray
    samples: np.ndarray
    probabilities: Tensor


def groups_of(
    network: MultiRaterNetwork,
    key: object,
    prompt: np.ndarray | None,
    count: int,
    *,
    stratified: bool,
    by_rater: bool,
) -> list[Group]:
    """Fix each sample's rater and quantile before any part is drawn, so that it is of one piece.

    Parts drawn independently would average out, and understate the spread of the volume.
    """
    samples = np.arange(count)
    quantiles = uniforms = ((samples + 0.5) / count).astype(np.float32)
    if not stratified:
        quantiles, uniforms = torch.rand((2, count), generator=seeded(key, "habits")).numpy()
    if prompt is not None or not by_rater or network.prompt_block is None:
        return [Group(samples, quantiles, prompt, key)]
    prompts = np.eye(network.options.num_raters, dtype=np.float32)
    rater = (uniforms * len(prompts)).astype(int)
    return [
        Group(samples[rater == m], quantiles[rater == m], prompts[m], key) for m in np.unique(rater)
    ]


@dataclass
class Sampler:
    """`groups` has those of each image.

    Attributes:
        level_sets: Leave out the local noise and the denoiser, where the network can.
    """

    network: MultiRaterNetwork
    scheduler: CategoricalScheduler
    steps: int
    groups: Sequence[Sequence[Group]]
    stratified: bool
    level_sets: bool
    batched: bool
    device: torch.device = field(init=False)

    @cached_property
    def _alpha_bars(self) -> list[float]:
        return self.scheduler.sampling_alpha_bars(self.steps)

    def __call__(self, windows: Windows) -> Iterator[Drawn]:
        features = windows.features
        self.device = features.device
        pixels = self.network.pixels_at_once * batch_factor(self.device)
        # Without the denoiser there are no hidden maps.
        pixels *= 4 if self.level_sets and self.batched else 1
        at_once = max(pixels // math.prod(features.shape[2:]), 1)
        if self.batched and isinstance(self.network, FastNetwork):
            for rows, groups in self._batches(windows, at_once):
                yield from self._together(self.network, windows, rows, groups)
        else:
            for row in range(len(features)):
                yield from self._alone(windows, row, at_once)

    def _batches(self, windows: Windows, at_once: int) -> Iterator[tuple[list[int], list[Group]]]:
        """Windows with a group each, all of one size, and of at most `at_once` samples in all."""
        by_size = defaultdict(list)
        for row, part in enumerate(windows.parts):
            for group in self.groups[part.image]:
                for start in range(0, len(group.samples), at_once):
                    some = slice(start, start + at_once)
                    piece = replace(
                        group, samples=group.samples[some], quantiles=group.quantiles[some]
                    )
                    # Level sets take one row of quantiles for the whole batch.
                    by_size[len(piece.samples), start * self.level_sets].append((row, piece))
        for (size, _), pairs in by_size.items():
            step = math.ceil(len(pairs) / math.ceil(len(pairs) / (at_once // size)))
            for start in range(0, len(pairs), step):
                some_pairs = pairs[start : start + step]
                yield [row for row, _ in some_pairs], [group for _, group in some_pairs]

    def _together(
        self, network: FastNetwork, windows: Windows, rows: list[int], groups: list[Group]
    ) -> Iterator[Drawn]:
        whole = rows == list(range(len(windows.features)))
        features = windows.features if whole else windows.features[self._sent(rows)]
        prompt = None if groups[0].prompt is None else self._sent([g.prompt for g in groups])
        quantiles = self._sent([group.quantiles for group in groups])
        if self.level_sets:
            kept = np.arange(quantiles.numel())
            probabilities = network.plain_masks(features, prompt, quantiles)
        elif not isinstance(network, LocalFastNetwork):
            marked, denoise = network.marked_samples(features, prompt, quantiles)
            if denoise is None:
                return
            kept = marked.cpu().numpy()
            noise = self._uniforms(groups, features.shape[2:], kept)
            probabilities = chain_from_uniforms(
                denoise, noise, network.num_classes, self._alpha_bars
            )
        else:
            noises = [self._local(windows, *pair) for pair in zip(rows, groups, strict=True)]
            fields = smooth_normals(noises, network.options.field_sigma)
            marked, start, denoise = network.chain_start(features, prompt, quantiles, fields)
            if denoise is None:
                return
            kept = marked.cpu().numpy()
            probabilities = deterministic_chain(denoise, start, self._alpha_bars)
        samples = np.concatenate([group.samples for group in groups])
        yield Drawn(np.repeat(rows, quantiles.shape[1])[kept], samples[kept], probabilities)

    def _uniforms(self, groups: list[Group], shape: Sequence[int], kept: np.ndarray) -> Tensor:
        """(R, steps, *S) for the `kept` of the B * N samples, the same on every device.

        Windows of one shape in one image share theirs.
        """
        size = (len(groups[0].samples), self.steps, *shape)
        words = [random_words(size, group.key, "noise", int(group.samples[0])) for group in groups]
        return self._sent(np.concatenate(words)[kept]).float().add_(2**15 + 0.5).div_(2**16)

    def _alone(self, windows: Windows, row: int, at_once: int) -> Iterator[Drawn]:
        network, features = self.network, windows.features[row : row + 1]
        groups = self.groups[windows.parts[row].image]
        # Every part starts from the same key. Parts of one shape then share their noise, which is
        # what holds the slices of a sample together for a network that ignores the quantiles.
        generator = seeded(groups[0].key, "noise", device=self.device)
        for group in groups:
            prompt = None if group.prompt is None else self._sent([group.prompt])
            empty = network.empty_probability(features, prompt).cpu().numpy()
            marked = np.flatnonzero(group.quantiles >= empty)
            for start in range(0, len(marked), at_once):
                some = marked[start : start + at_once]
                samples, quantiles = group.samples[some], self._sent(group.quantiles[some])
                if network.diffuses:
                    denoise = network.denoiser(features, prompt, quantiles)
                    shape = (len(some), *features.shape[2:])
                    probabilities = reverse_chain(
                        denoise, shape, self.scheduler, self._alpha_bars, generator, self.device
                    )
                else:
                    local = self._local(windows, row, replace(group, samples=samples))
                    noise = SamplingNoise(
                        quantiles, generator, self.stratified, None if self.level_sets else local
                    )
                    probabilities = network.sample(features, prompt, noise)
                    _check_sampled(probabilities, network, len(some), features)
                yield Drawn(np.full(len(some), row), samples, probabilities)

    def _local(self, windows: Windows, row: int, group: Group) -> LocalNoise:
        return LocalNoise(group.key, group.samples.tolist(), windows.regions[row].box, self.device)

    def _sent(self, values: Any) -> Tensor:
        return sent(torch.from_numpy(np.asarray(values)), self.device)


def _check_sampled(drawn: Any, network: MultiRaterNetwork, count: int, features: Tensor) -> None:
    """One mask would otherwise be broadcast to all the samples."""
    wanted = (count, network.num_classes, *features.shape[2:])
    if (got := tuple(getattr(drawn, "shape", ()))) != wanted:
        raise DiffosegError(
            f"{type(network).__name__}.sample returned {got}, but {wanted} was expected.",
            "Return (B * N, K, *S) probabilities, with N = len(noise.quantiles).",
        )
