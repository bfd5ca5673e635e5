"""Losses on a denoiser's logits for the clean mask x_0."""

from typing import Literal

import torch
from torch import Tensor, nn

from diffoseg.diffusion.process import AlphaBar, one_hot, posterior
from diffoseg.diffusion.scheduler import CategoricalScheduler
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import checked_arguments

__all__ = ["CategoricalDiffusionLoss"]

LossKind = Literal["cross-entropy", "kl"]
DEFAULT_LOSS: LossKind = "cross-entropy"

_TINY = 1e-12


class CategoricalDiffusionLoss(nn.Module):
    """-log p(x_0 | x_t), or the paper's KL(q(x_t-1 | x_t, x_0) || p(x_t-1 | x_t)), over pixels.

    Args:
        kind: "cross-entropy", which learns sooner, or "kl".
        reduction: "mean" for one number, or "none" for one per image.

    Example:
        >>> import torch
        >>> scheduler = diffoseg.diffusion.CategoricalScheduler(num_classes=2)
        >>> label, timesteps = torch.ones(1, 1, 4, 4), torch.tensor([100])
        >>> noisy, undecided = scheduler.add_noise(label, timesteps), torch.zeros(1, 2, 4, 4)
        >>> diffoseg.losses.CategoricalDiffusionLoss(scheduler)(undecided, label, noisy, timesteps)
        tensor(0.6931)
    """

    @checked_arguments
    def __init__(
        self,
        scheduler: CategoricalScheduler,
        kind: LossKind = DEFAULT_LOSS,
        *,
        reduction: Literal["mean", "none"] = "mean",
    ) -> None:
        super().__init__()
        self.scheduler, self.kind, self.reduction = scheduler, kind, reduction

    def forward(self, logits: Tensor, label: Tensor, noisy: Tensor, timesteps: Tensor) -> Tensor:
        """`logits` and `noisy` are (B, K, *S), `label` is (B, 1, *S), and `timesteps` is (B,)."""
        x_0, timesteps = self.scheduler.checked(label, timesteps)
        p_0 = one_hot(x_0, self.scheduler.num_classes)
        logits, noisy = logits.as_subclass(Tensor), noisy.as_subclass(Tensor)
        if not logits.shape == noisy.shape == p_0.shape:
            raise DiffosegError(
                f"logits is {tuple(logits.shape)} and noisy is {tuple(noisy.shape)}.",
                f"Both must be {tuple(p_0.shape)}: a channel for each class, background included.",
            )
        if self.kind == "kl":
            a, b = self.scheduler.alpha_bar(timesteps), self.scheduler.previous_alpha_bar(timesteps)
            losses = kl_divergence(logits, p_0, noisy, a=a, b=b)
        else:
            losses = cross_entropy(logits, p_0)
        return losses.mean() if self.reduction == "mean" else losses


def cross_entropy(logits: Tensor, p_0: Tensor) -> Tensor:
    """-sum_k p_0[k] * log softmax(logits)[k], for one-hot or soft `p_0`: (B,) means."""
    return -(p_0 * logits.float().log_softmax(1)).sum(1).flatten(1).mean(1)


def kl_divergence(logits: Tensor, p_0: Tensor, x_a: Tensor, *, a: AlphaBar, b: AlphaBar) -> Tensor:
    """KL(q(x_b | x_a, x_0) || p(x_b | x_a)), for one-hot `p_0`: (B,) means."""
    true = posterior(x_a, p_0, a=a, b=b)
    predicted = posterior(x_a, logits.float().softmax(1), a=a, b=b)
    terms = torch.xlogy(true, true) - true * predicted.clamp_min(_TINY).log()
    return terms.sum(1).flatten(1).mean(1)
