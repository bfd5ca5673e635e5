"""The reverse chain, from categorical noise to masks."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from diffoseg.diffusion.process import one_hot, step_back
from diffoseg.diffusion.scheduler import CategoricalScheduler
from diffoseg.networks.base import Denoiser
from diffoseg.utils.local_noise import LocalNoise
from diffoseg.utils.rng import uniform


def reverse_chain(
    denoise: Denoiser,
    shape: tuple[int, ...],
    scheduler: CategoricalScheduler,
    alpha_bars: Sequence[float],
    *,
    generator: torch.Generator,
    device: torch.device,
    local: LocalNoise | None = None,
) -> Tensor:
    """x_b ~ p(x_b | x_a) along the rising `alpha_bars`, from uniform labels of `shape`, (N, *S).

    Args:
        local: Takes the generator's place.

    Returns:
        The last p(x_0 | x_a). Its most likely label is the sample; the probabilities are kept so
        that a caller can move them to a finer grid first.
    """

    def predict(noisy: Tensor, alpha_bar: float) -> Tensor:
        return denoise(noisy, torch.full(shape[:1], alpha_bar, device=device)).float()

    start = uniform(shape, generator, device) if local is None else local.uniform("start")
    noisy = one_hot((start * scheduler.num_classes).long(), scheduler.num_classes)
    for step, (a, b) in enumerate(pairwise(alpha_bars)):
        if local is None:
            noisy = scheduler.step(predict(noisy, a), noisy, a, b, generator)
        else:
            noisy = step_back(noisy, predict(noisy, a), local.uniform(step), a=a, b=b)
    return predict(noisy, alpha_bars[-1]).softmax(1)
