"""Maps of where the lesion is, and what heads and losses take from them.

Logits have K - 1 channels throughout, because the background's is fixed at zero.
"""

import torch
from torch import Tensor, nn

from diffoseg.networks.layers import conv, over_space, pool_where


def lesion_head(dims: int, width: int, num_classes: int) -> nn.Module:
    """Features -> logits that start out as background."""
    head = conv(dims, width, num_classes - 1, 1)
    nn.init.constant_(head.get_parameter("bias"), -3.0)
    return head


def with_background(logits: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(logits[:, :1]), logits], 1)


def any_lesion_logit(logits: Tensor, dim: int) -> Tensor:
    return logits if logits.shape[dim] == 1 else logits.logsumexp(dim, keepdim=True)


def lesion_map(logits: Tensor) -> Tensor:
    """(B, K - 1, *S) -> (B, 1, *S): the probability of any foreground class, without a gradient."""
    return any_lesion_logit(logits.detach().float(), 1).sigmoid()


def lesion_size(lesion: Tensor) -> Tensor:
    """(B, 1, *S) -> (B, 1), on a scale that suits a linear layer."""
    return lesion.flatten(1).sum(1, keepdim=True).log1p() / 4


def lesion_summary(features: Tensor, lesion: Tensor) -> Tensor:
    """(B, D + 1): the features inside the lesion, and its size."""
    return torch.cat([pool_where(features, lesion), lesion_size(lesion)], 1)


def pixel_weight(logits: Tensor, *, shared: bool = False) -> Tensor:
    """(B,) weights for sums over pixels. Scores are relative, so small lesions count more.

    The size is the predicted one. The true one would bias the probabilities.

    Args:
        shared: One weight for all, because an object counts the same in a full and a bare patch.
    """
    sizes = lesion_map(logits).flatten(1).sum(1)
    return ((sizes.mean().expand_as(sizes) if shared else sizes) + 16) ** -0.75


def summed_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """(B, K - 1, *S) against probabilities (B, K, *S) -> (B,)."""
    return -(target * with_background(logits.float()).log_softmax(1)).flatten(1).sum(1)


def all_background(features: Tensor, count: int, num_classes: int) -> Tensor:
    """(B * count, K, *S) probabilities of empty masks, for (B, D, *S) features."""
    shape = (len(features) * count, num_classes, *features.shape[2:])
    probabilities = features.new_zeros(shape, dtype=torch.float32)
    probabilities[:, 0] = 1
    return probabilities


def level_sets(logits: Tensor, quantiles: Tensor, gumbel: Tensor | None = None) -> Tensor:
    """Cut the foreground probability at 1 - quantile: (B, K - 1, *S) -> (B * N, K, *S).

    Args:
        quantiles: (B, N), or (B, N, *S) for a threshold that varies over the image.
    """
    logits = logits.repeat_interleave(quantiles.shape[1], 0)
    shift = quantiles.flatten(0, 1).unsqueeze(1).logit(1e-6)
    shift = over_space(shift, logits) if shift.ndim == 2 else shift
    return with_background(shifted_logits(logits, shift, gumbel)).softmax(1)


def shifted_logits(logits: Tensor, shift: Tensor, gumbel: Tensor | None = None) -> Tensor:
    """Logits whose largest is above 0 where the log odds of any foreground exceed -`shift`.

    With `gumbel` noise, each class is the largest as often as its probability says.
    """
    logits = logits.float()
    if logits.shape[1] > 1:
        drawn = logits if gumbel is None else logits + gumbel
        logits = drawn - drawn.amax(1, keepdim=True) + any_lesion_logit(logits, 1)
    return logits + shift
