"""The reverse chain, from categorical noise to masks."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.diffusion.process import expected_noisy, one_hot
from diffoseg.diffusion.scheduler import BatchGenerator
from diffoseg.utils.rng import seed_of

# One-hot noisy masks (R, K, *S) and their alpha_bar (R,) -> logits of x_0.
Denoiser = Callable[[Tensor, Tensor], Tensor]


def reverse_chain(
    denoise: Denoiser, noise: SamplingNoise, rows: Tensor | None = None, start: Tensor | None = None
) -> Tensor:
    """x_b ~ p(x_b | x_a) along the rising noise levels, from uniform labels.

    Args:
        rows: Which of the B * N samples `denoise` is for, if not all.
        start: (R, K, *S) scores of masks that are random already. The chain then draws nothing,
            and each step takes what a rater would not have drawn for noise, and removes it.

    Returns:
        The last p(x_0 | x_a), (R, K, *S). Its most likely label is the sample. The probabilities
        are kept so that a caller can move them to a finer grid first.
    """
    scheduler, levels, first = noise.scheduler, noise.alpha_bars, noise.sources[0]
    assert scheduler is not None
    generator = BatchGenerator(noise.device if noise.device.type == "cuda" else "cpu")
    generator.manual_seed(seed_of(first.key, "scheduler", first.samples[0]))
    unused = generator.get_state().numpy().tobytes()
    if start is None:
        generator.uniforms = noise.uniforms(rows)
        labels = (next(generator.uniforms) * scheduler.num_classes).byte()
        noisy = one_hot(labels, scheduler.num_classes)
    else:
        noisy = expected_noisy(start, alpha_bar=levels[0])

    def predict(noisy: Tensor, alpha_bar: float) -> Tensor:
        logits = denoise(noisy, torch.full(noisy.shape[:1], alpha_bar, device=noisy.device))
        return noise.obeyed(logits.float(), rows)

    for a, b in pairwise(levels):
        noisy = scheduler.step(predict(noisy, a), noisy, a, b, generator)
        # A subclass that draws its own numbers would tie an image's masks to the rest of the batch.
        if generator.get_state().numpy().tobytes() != unused:
            noise.require_one_image()
    return predict(noisy, levels[-1]).softmax(1)
