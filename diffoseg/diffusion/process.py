"""The forward process and its posterior.

Labels are (B, *S) integers. Noisy masks are one-hot, and like probabilities (B, K, *S) float32.
A noise level is one number, or one per image.
"""

import torch
from torch import Tensor

from diffoseg.utils.rng import pick, uniform

AlphaBar = float | Tensor


def one_hot(labels: Tensor, num_classes: int) -> Tensor:
    """(B, *S) -> (B, K, *S)."""
    classes = torch.arange(num_classes, dtype=torch.uint8, device=labels.device)
    return (labels.unsqueeze(1) == classes.view(-1, *[1] * (labels.ndim - 1))).float()


def most_likely(scores: Tensor) -> Tensor:
    """argmax over classes, which for two is many times faster as a comparison."""
    return scores[:, 1] > scores[:, 0] if scores.shape[1] == 2 else scores.max(1).indices


def _per_image(alpha_bar: AlphaBar, like: Tensor) -> AlphaBar:
    if isinstance(alpha_bar, Tensor):
        return alpha_bar.view(-1, *[1] * (like.ndim - 1))
    return alpha_bar


def noisy_marginal(p_0: Tensor, *, alpha_bar: AlphaBar) -> Tensor:
    """q(x_a | x_0) = Cat(a * p_0 + (1 - a) / K), for one-hot or soft `p_0`."""
    a = _per_image(alpha_bar, p_0)
    return a * p_0 + (1 - a) / p_0.shape[1]


def expected_noisy(scores: Tensor, *, alpha_bar: float) -> Tensor:
    """E[x_a | x_0], where x_0 has the most likely labels of `scores`."""
    return noisy_marginal(one_hot(most_likely(scores), scores.shape[1]), alpha_bar=alpha_bar)


def add_noise(
    x_0: Tensor, *, alpha_bar: AlphaBar, num_classes: int, generator: torch.Generator
) -> Tensor:
    """x_a ~ q(x_a | x_0): keep each label with probability a, else draw it uniformly."""
    kept = uniform(x_0.shape, generator, x_0.device) < _per_image(alpha_bar, x_0)
    noise = (uniform(x_0.shape, generator, x_0.device) * num_classes).long()
    return one_hot(torch.where(kept, x_0, noise), num_classes)


def step_back(x_a: Tensor, logits: Tensor, uniforms: Tensor, *, a: float, b: float) -> Tensor:
    """x_b ~ p(x_b | x_a), from the logits of x_0 and a uniform number for each pixel, (B, *S)."""
    if (num_classes := logits.shape[1]) > 2:
        return one_hot(
            pick(posterior(x_a, logits.softmax(1), a=a, b=b), uniforms, dim=1), num_classes
        )
    # With two classes, the probability of background is linear in p_0, on one line for each x_a.
    kept, turned = (1 + a / b) * (1 + b) / (2 + 2 * a), (1 + a / b) * (1 - b) / (2 - 2 * a)
    foreground, observed = (logits[:, 1] - logits[:, 0]).sigmoid_(), x_a[:, 1]
    # The lines are parallel.
    excess = uniforms.sub(observed, alpha=1 - kept - turned).sub_(foreground, alpha=turned - kept)
    marked = excess.ge_(kept)
    return torch.stack([1 - marked, marked], 1)


def posterior(x_a: Tensor, p_0: Tensor, *, a: AlphaBar, b: AlphaBar) -> Tensor:
    """p(x_b | x_a) = sum_k q(x_b | x_a, x_0 = k) * p_0[k], for any two noise levels a < b <= 1.

    By Bayes, q(x_b | x_a, x_0) = q(x_a | x_b) q(x_b | x_0) / q(x_a | x_0). With one-hot `p_0`
    this is that posterior itself.
    """
    weights = p_0 / noisy_marginal(x_a, alpha_bar=a)
    kept = _per_image(b, p_0)
    towards_b = kept * weights + (1 - kept) / p_0.shape[1] * weights.sum(1, keepdim=True)
    return noisy_marginal(x_a, alpha_bar=a / b) * towards_b
