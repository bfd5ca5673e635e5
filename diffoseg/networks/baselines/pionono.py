"""Pionono (Schmidt et al., 2023, arXiv 2307.11397)."""

import math

import torch
from torch import Tensor, nn

from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.networks.base import NetworkOptions, Targets, TrainingOutput
from diffoseg.networks.baselines import WARM_UP, LatentDecoderNetwork, RivalSettings, loss_weight
from diffoseg.networks.foreground import summed_cross_entropy, with_background
from diffoseg.networks.methods import register_method

_LATENT = 8
_PRIOR_DEVIATION = math.sqrt(2)
# The paper gives the latents a learning rate of their own, far above the network's.
_RATE = 5


class RaterGaussians(nn.Module):
    """A Gaussian with a full covariance for each rater, in units of the prior's deviation."""

    def __init__(self, num_raters: int) -> None:
        super().__init__()
        # Flat, like biases, so that weight decay leaves them to the KL term.
        self.means = nn.Parameter(torch.randn(num_raters * _LATENT) / _RATE)
        self.factors = nn.Parameter(torch.zeros(num_raters * _LATENT**2))

    def forward(self, prompt: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, latent) means and the Cholesky factors. A row of zeros gives the prior."""
        mean, raw = (
            _RATE * (prompt.unsqueeze(2) * values.view(prompt.shape[1], -1)).sum(1)
            for values in (self.means, self.factors)
        )
        raw = raw.view(-1, _LATENT, _LATENT)
        return mean, raw.tril(-1) + raw.diagonal(dim1=1, dim2=2).exp().diag_embed()


@register_method("pionono")
class Pionono(LatentDecoderNetwork):
    """Each rater has a learnt Gaussian latent, which does not depend on the image.

    Unlike in the paper, Stage I is a warm-up with the prior, and there is no gold-standard latent.
    """

    class Settings(RivalSettings):
        preset = RivalSettings.preset | WARM_UP
        loss_weight: float = loss_weight(0.01, "the latents' KL term")

    panel_is_raters = True

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__(options)
        self._add_decoder(_LATENT)

    def add_prompts(self, num_raters: int) -> None:
        self.prompt_block = RaterGaussians(num_raters)

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        return with_background(self._logits(features, prompt, noise.normal(_LATENT))).softmax(1)

    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        prompt = targets.prompt
        drawn = torch.randn(len(features), 1, _LATENT, device=features.device)
        loss = summed_cross_entropy(self._logits(features, prompt, drawn), targets.mean)
        loss = self.with_vote(loss, features, targets)
        if prompt is not None:
            loss = loss + self.options.loss_weight * standard_kl(*self.prompt_block(prompt)).mean()
        return TrainingOutput(loss)

    def _logits(self, features: Tensor, prompt: Tensor | None, drawn: Tensor) -> Tensor:
        if prompt is not None:
            mean, factor = self.prompt_block(prompt)
            drawn = mean.unsqueeze(1) + drawn @ factor.transpose(1, 2)
        return self._decode(features, _PRIOR_DEVIATION * drawn)


def standard_kl(mean: Tensor, factor: Tensor) -> Tensor:
    """KL(N(mean, factor factor^T) || N(0, I)), for a lower triangular factor."""
    squares = factor.square().sum((1, 2)) + mean.square().sum(1)
    return (squares - mean.shape[1]) / 2 - factor.diagonal(dim1=1, dim2=2).log().sum(1)
