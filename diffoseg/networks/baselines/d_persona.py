"""D-Persona (Wu et al., 2024, arXiv 2403.13417)."""

import torch
from torch import Tensor, nn

from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.networks.base import Targets, TrainingOutput
from diffoseg.networks.baselines import RivalSettings, loss_weight
from diffoseg.networks.baselines.prob_unet import KL_WEIGHT, LATENT, ProbabilisticUNet
from diffoseg.networks.foreground import (
    lesion_summary,
    pixel_weight,
    summed_cross_entropy,
    with_background,
)
from diffoseg.networks.layers import conv, halve, pool_where
from diffoseg.networks.methods import register_method

_BOUND_SAMPLES, _BANK, _HIDDEN = 4, 100, 32


class ProjectionHeads(nn.Module):
    """Each rater's query for a latent, from the features of the lesion."""

    def __init__(self, dims: int, width: int, num_raters: int) -> None:
        super().__init__()
        self.near = nn.Sequential(conv(dims, width, _HIDDEN), nn.ReLU())
        self.queries = nn.Sequential(
            nn.Linear(_HIDDEN + width + 1, 96), nn.SiLU(), nn.Linear(96, num_raters * LATENT)
        )

    def forward(self, features: Tensor, lesion: Tensor, prompt: Tensor) -> Tensor:
        pooled = pool_where(self.near(halve(features)), halve(lesion))
        queries = self.queries(torch.cat([pooled, lesion_summary(features, lesion)], 1))
        return (queries.float().unflatten(1, (-1, LATENT)) * prompt.unsqueeze(2)).sum(1)


@register_method("d-persona")
class DPersona(ProbabilisticUNet):
    """A Probabilistic U-Net whose samples' intersection and union are fitted to the raters'.

    In Stage II a rater's head picks a latent by attention over 100 draws from the prior. Unlike in
    the paper, the bounds are of 4 samples and not 10, and the heads share their first layers. The
    paper's posterior of all the masks, with a Dice loss, had a worse GED at these budgets.
    """

    class Settings(RivalSettings):
        loss_weight: float = loss_weight(20.0, "the bound loss")

    def add_prompts(self, num_raters: int) -> None:
        self.prompt_block = ProjectionHeads(self.dims, self.width, num_raters)

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        if prompt is None:
            return super().sample(features, None, noise)
        latent = self._personal(features, prompt, noise.normal(_BANK, LATENT))
        return with_background(self._decode(features, latent)).softmax(1)

    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        if targets.prompt is not None:
            bank = torch.randn(1, 1, _BANK, LATENT, device=features.device)
            logits = self._decode(features, self._personal(features, targets.prompt, bank))
            loss = summed_cross_entropy(logits, targets.mean)
            return TrainingOutput((pixel_weight(self.vote(features)) * loss).mean())
        mean, log_deviation = self._prior(features, None)
        drawn = torch.randn(len(mean), _BOUND_SAMPLES, LATENT, device=mean.device)
        logits = self._decode(features, mean + log_deviation.exp() * drawn)
        samples = with_background(logits).softmax(1).unflatten(0, (-1, _BOUND_SAMPLES))
        bounds = bound_loss(samples[:, :, 1:], targets.mean[:, 1:]).mean()
        elbo = self._bound(features, targets, count, KL_WEIGHT)
        return TrainingOutput(elbo + self.options.loss_weight * bounds)

    def _personal(self, features: Tensor, prompt: Tensor, drawn: Tensor) -> Tensor:
        """Normal numbers (B or 1, N, bank, latent) -> (B, N, latent)."""
        mean, log_deviation = self._prior(features, None)
        query = self.prompt_block(features, self.foreground(features), prompt)
        attention = (drawn * query[:, None, None]).sum(3, keepdim=True).softmax(2)
        return mean + log_deviation.exp() * (attention * drawn).sum(2)


def bound_loss(samples: Tensor, mean: Tensor) -> Tensor:
    """(B,): 1 - Dice of the intersections, plus that of the unions.

    Args:
        samples: (B, N, K - 1, *S) probabilities.
        mean: (B, K - 1, *S), the raters' mean.
    """
    ours = torch.stack([samples.amin(1), samples.amax(1)], 1).flatten(3)
    theirs = torch.stack([mean > 1 - 1e-4, mean > 0], 1).flatten(3)
    dice = (2 * (ours * theirs).sum(3) + 1) / (ours.sum(3) + theirs.sum(3) + 1)
    return (1 - dice).mean(2).sum(1)
