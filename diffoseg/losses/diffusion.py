"""Training losses on the denoiser's logits for x_0, (B, K, *S). Each gives (B,) means."""

import torch
from torch import Tensor

from diffoseg.diffusion.process import Level, one_hot, posterior

_TINY = 1e-12


def cross_entropy(logits: Tensor, p_0: Tensor) -> Tensor:
    """-sum_k p_0[k] * log softmax(logits)[k], for one-hot or soft `p_0`."""
    return -(p_0 * logits.float().log_softmax(1)).sum(1).flatten(1).mean(1)


def kl_loss(logits: Tensor, x_0: Tensor, x_a: Tensor, *, a: Level, b: Level) -> Tensor:
    """KL(q(x_b | x_a, x_0) || p(x_b | x_a)), the paper's loss."""
    true = posterior(x_a, one_hot(x_0, logits.shape[1]), a=a, b=b)
    predicted = posterior(x_a, logits.float().softmax(1), a=a, b=b)
    return (
        (torch.xlogy(true, true) - true * predicted.clamp_min(_TINY).log())
        .sum(1)
        .flatten(1)
        .mean(1)
    )
