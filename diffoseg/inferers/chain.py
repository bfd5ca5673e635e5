"""The reverse chain, from categorical noise to masks."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from diffoseg.diffusion.process import step_back
from diffoseg.utils.rng import uniform


def sample(
    denoise: Callable[[Tensor, Tensor], Tensor],
    shape: tuple[int, ...],
    *,
    num_classes: int,
    levels: Sequence[float],
    generator: torch.Generator,
    device: torch.device,
) -> Tensor:
    """x_b ~ p(x_b | x_a) along `levels`, starting from uniform labels.

    Args:
        denoise: Noisy masks (N, *S) and their levels (N,) -> logits of x_0, (N, K, *S).
        shape: (N, *S).

    Returns:
        The last p(x_0 | x_a). Its most likely label is the sample; the probabilities are kept so
        that a caller can move them to a finer grid first.
    """

    def predict(x_a: Tensor, a: float) -> Tensor:
        return denoise(x_a, torch.full(shape[:1], a, device=device)).float()

    x_a = (uniform(shape, generator, device) * num_classes).long()
    for a, b in pairwise(levels):
        x_a = step_back(x_a, predict(x_a, a), uniform(shape, generator, device), a=a, b=b)
    return predict(x_a, levels[-1]).softmax(1)
