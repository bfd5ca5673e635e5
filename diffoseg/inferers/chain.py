"""The reverse chain, from categorical noise to masks."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from diffoseg.diffusion.process import most_likely, noisy_marginal, one_hot, step_back
from diffoseg.diffusion.scheduler import CategoricalScheduler
from diffoseg.networks.base import Denoiser
from diffoseg.utils.rng import uniform


def reverse_chain(
    denoise: Denoiser,
    shape: tuple[int, ...],
    scheduler: CategoricalScheduler,
    alpha_bars: Sequence[float],
    generator: torch.Generator,
    device: torch.device,
) -> Tensor:
    """x_b ~ p(x_b | x_a) along the rising `alpha_bars`, from uniform labels of `shape`, (N, *S).

    Returns:
        The last p(x_0 | x_a). Its most likely label is the sample; the probabilities are kept so
        that a caller can move them to a finer grid first.
    """

    def predict(noisy: Tensor, alpha_bar: float) -> Tensor:
        return denoise(noisy, torch.full(shape[:1], alpha_bar, device=device)).float()

    noisy = _uniform_labels(uniform(shape, generator, device), scheduler.num_classes)
    for a, b in pairwise(alpha_bars):
        noisy = scheduler.step(predict(noisy, a), noisy, a, b, generator)
    return predict(noisy, alpha_bars[-1]).softmax(1)


def chain_from_uniforms(
    denoise: Denoiser, uniforms: Tensor, num_classes: int, alpha_bars: Sequence[float]
) -> Tensor:
    """`reverse_chain` for samples that each bring their own noise, (N, steps, *S)."""
    noisy = _uniform_labels(uniforms[:, 0], num_classes)
    for step, (a, b) in enumerate(pairwise(alpha_bars), start=1):
        noisy = step_back(noisy, denoise(noisy, a), uniforms[:, step], a=a, b=b)
    return denoise(noisy, alpha_bars[-1]).softmax(1)


def _uniform_labels(uniforms: Tensor, num_classes: int) -> Tensor:
    return one_hot((uniforms * num_classes).byte(), num_classes)


def deterministic_chain(denoise: Denoiser, start: Tensor, alpha_bars: Sequence[float]) -> Tensor:
    """x_0 <- argmax p(x_0 | E[x_a | x_0]) along `alpha_bars`, from the probabilities `start`.

    It draws nothing. Each step takes what a rater would not have drawn for noise, and removes it.
    """
    scores = start
    for a in alpha_bars:
        noisy = noisy_marginal(one_hot(most_likely(scores), scores.shape[1]), alpha_bar=a)
        scores = denoise(noisy, torch.full(scores.shape[:1], a, device=scores.device)).float()
    return scores.softmax(1)
