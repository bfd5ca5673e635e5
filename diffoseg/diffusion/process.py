"""The forward process and its posterior.

Masks are (B, *S) integers and probabilities are (B, K, *S) float32. A level is one number, or
one per image.
"""

import torch
from torch import Tensor

from diffoseg.utils.rng import pick, uniform

Level = float | Tensor


def one_hot(mask: Tensor, num_classes: int) -> Tensor:
    """(B, *S) -> (B, K, *S)."""
    classes = torch.arange(num_classes, device=mask.device).view(-1, *[1] * (mask.ndim - 1))
    return (mask.unsqueeze(1) == classes).float()


def _per_image(level: Level, like: Tensor) -> Level:
    return level.view(-1, *[1] * (like.ndim - 1)) if isinstance(level, Tensor) else level


def noisy_marginal(p_0: Tensor, *, alpha_bar: Level) -> Tensor:
    """q(x_a | x_0) = Cat(a * p_0 + (1 - a) / K), for one-hot or soft `p_0`."""
    a = _per_image(alpha_bar, p_0)
    return a * p_0 + (1 - a) / p_0.shape[1]


def add_noise(
    x_0: Tensor, *, alpha_bar: Level, num_classes: int, generator: torch.Generator
) -> Tensor:
    """x_a ~ q(x_a | x_0): keep each pixel with probability a, else draw its label uniformly."""
    kept = uniform(x_0.shape, generator, x_0.device) < _per_image(alpha_bar, x_0)
    noise = (uniform(x_0.shape, generator, x_0.device) * num_classes).long()
    return torch.where(kept, x_0, noise)


def step_back(x_a: Tensor, logits: Tensor, uniforms: Tensor, *, a: float, b: float) -> Tensor:
    """x_b ~ p(x_b | x_a), from the logits of x_0 and one uniform number for each pixel."""
    if logits.shape[1] > 2:
        return pick(posterior(x_a, logits.softmax(1), a=a, b=b), uniforms, dim=1)
    # With two classes, the chance of background is linear in p_0, on one line for each x_a.
    kept, turned = (1 + a / b) * (1 + b) / (2 + 2 * a), (1 + a / b) * (1 - b) / (2 - 2 * a)
    lesion = (logits[:, 1] - logits[:, 0]).sigmoid_()
    observed = x_a.float()
    if_background = kept + observed * (1 - turned - kept)
    if_lesion = turned + observed * (1 - kept - turned)
    return (uniforms >= if_background.lerp_(if_lesion, lesion)).long()


def posterior(x_a: Tensor, p_0: Tensor, *, a: Level, b: Level) -> Tensor:
    """p(x_b | x_a) = sum_k q(x_b | x_a, x_0 = k) * p_0[k], for any two levels a < b <= 1.

    By Bayes, q(x_b | x_a, x_0) = q(x_a | x_b) q(x_b | x_0) / q(x_a | x_0). With one-hot `p_0`
    this is that posterior itself.
    """
    num_classes = p_0.shape[1]
    observed = one_hot(x_a, num_classes)
    weights = p_0 / noisy_marginal(observed, alpha_bar=a)
    kept = _per_image(b, p_0)
    towards_b = kept * weights + (1 - kept) / num_classes * weights.sum(1, keepdim=True)
    return noisy_marginal(observed, alpha_bar=a / b) * towards_b
