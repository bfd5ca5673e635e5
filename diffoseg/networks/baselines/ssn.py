"""Stochastic segmentation networks (Monteiro et al., 2020, arXiv 2006.06015)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.diffusion.process import one_hot
from diffoseg.networks.base import NetworkOptions, Targets, TrainingOutput
from diffoseg.networks.baselines import RivalSettings, VotingNetwork, loss_weight
from diffoseg.networks.foreground import (
    any_lesion_logit,
    lesion_head,
    summed_cross_entropy,
    with_background,
)
from diffoseg.networks.layers import conv
from diffoseg.networks.methods import register_method

RANK = 10
_PAIRS = 10
_FIRST_LOG_DEVIATION = -2.0


@register_method("ssn")
class StochasticSegmentationNetwork(VotingNetwork):
    """logits ~ N(mean, P P^T + D), with P of rank 10, fitted by a Monte Carlo likelihood.

    A cross-entropy on the samples' mean probability stands in for the paper's pre-training of the
    mean, and punishes the odd wild sample. Stage II is diffoseg's prompt block.
    """

    class Settings(RivalSettings):
        preset = RivalSettings.preset | {"consensus.draws": 4}
        loss_weight: float = loss_weight(10.0, "the mean's cross-entropy")

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__(options)
        lesions = self.num_classes - 1
        self.mean = lesion_head(self.dims, self.width, self.num_classes)
        self.factor = conv(self.dims, self.width, RANK * lesions, 1)
        self.log_deviation = conv(self.dims, self.width, lesions, 1)
        nn.init.constant_(self.log_deviation.get_parameter("bias"), _FIRST_LOG_DEVIATION)

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        features = self.prompted(features, prompt)
        shared = noise.normal(RANK)
        own = noise.normal(self.num_classes - 1, *features.shape[2:])
        logits = self.mean(features).unsqueeze(1) + self._departures(features, shared, own)
        return with_background(logits.flatten(0, 1)).softmax(1)

    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        prompted = self.prompted(features, targets.prompt)
        mean = self.mean(prompted).float()
        shared, own = (
            torch.randn(1, _PAIRS, *shape, device=mean.device)
            for shape in ((RANK,), mean.shape[1:])
        )
        departures = self._departures(prompted, shared, own)
        # Opposite pairs lower the estimate's variance.
        logits = mean.unsqueeze(1) + torch.cat([departures, -departures], 1)
        masks = one_hot(targets.x_0.flatten(0, 1), self.num_classes)[:, 1:]
        with torch.autocast(mean.device.type, enabled=False):
            likelihood = log_likelihood(logits, masks.unflatten(0, targets.x_0.shape[:2]))
        loss = self.options.loss_weight * summed_cross_entropy(_marginal(logits), targets.mean)
        return TrainingOutput(self.with_vote(loss - likelihood.mean(1), features, targets))

    def _departures(self, features: Tensor, shared: Tensor, own: Tensor) -> Tensor:
        """Normal numbers (B or 1, N, RANK) and (B or 1, N, K - 1, *S) -> (B, N, K - 1, *S)."""
        factor = self.factor(features).unflatten(1, (RANK, -1))
        low_rank = torch.einsum("bnr,brk...->bnk...", shared, factor).float()
        return low_rank + self.log_deviation(features).float().exp().unsqueeze(1) * own


def _marginal(logits: Tensor) -> Tensor:
    """(B, N, K - 1, *S) -> (B, K - 1, *S): the logits of the samples' mean probability."""
    background = -functional.softplus(any_lesion_logit(logits, 2))
    return (logits + background).logsumexp(1) - background.logsumexp(1)


def log_likelihood(logits: Tensor, masks: Tensor) -> Tensor:
    """(B, T): log mean_n p(mask | logits_n), for (B, N, K - 1, *S) and (B, T, K - 1, *S)."""
    normalisers = functional.softplus(any_lesion_logit(logits, 2)).flatten(2).sum(2)
    each = masks.flatten(2) @ logits.flatten(2).transpose(1, 2) - normalisers.unsqueeze(1)
    return each.logsumexp(2) - math.log(logits.shape[1])
