"""Pionono (Schmidt et al., 2023, arXiv 2307.11397)."""

import math

import torch
from torch import Tensor, nn

from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.networks.base import NetworkOptions, Targets, TrainingOutput
from diffoseg.networks.baselines.latent import LatentDecoderNetwork
from diffoseg.networks.foreground import pixel_weight, summed_cross_entropy, with_background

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


class Pionono(LatentDecoderNetwork):
    """Each rater has a learnt Gaussian latent, which does not depend on the image.

    `loss_weight` is that of the latents' KL from their prior. Stage I is a warm-up with the prior.
    """

    default_loss_weight = 0.01
    panel_is_raters = True

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__(options)
        self._add_decoder(_LATENT)

    def add_prompts(self, num_raters: int) -> None:
        self.prompt_block = RaterGaussians(num_raters)

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        drawn = noise.normal(_LATENT)
        return with_background(self._logits(features, prompt, drawn)).softmax(1)

    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        vote, prompt = self.vote(features), targets.prompt
        drawn = torch.randn(len(features), 1, _LATENT, device=features.device)
        loss = summed_cross_entropy(self._logits(features, prompt, drawn), targets.mean)
        loss = pixel_weight(vote) * (loss + summed_cross_entropy(vote, targets.vote))
        if prompt is not None:
            loss = loss + self.loss_weight * standard_kl(*self.prompt_block(prompt))
        return TrainingOutput(loss.mean())

    def forward(self, image: Tensor) -> Tensor:
        latent = image.new_zeros(image.shape[0], 1, _LATENT)
        return with_background(self._decode(self.encode(image), latent))

    def _logits(self, features: Tensor, prompt: Tensor | None, drawn: Tensor) -> Tensor:
        if prompt is not None:
            mean, factor = self.prompt_block(prompt)
            drawn = mean.unsqueeze(1) + drawn @ factor.transpose(1, 2)
        return self._decode(features, _PRIOR_DEVIATION * drawn)


def standard_kl(mean: Tensor, factor: Tensor) -> Tensor:
    """KL(N(mean, factor factor^T) || N(0, I)), for a lower triangular factor."""
    squares = factor.square().sum((1, 2)) + mean.square().sum(1)
    return (squares - mean.shape[1]) / 2 - factor.diagonal(dim1=1, dim2=2).log().sum(1)
