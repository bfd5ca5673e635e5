"""The Probabilistic U-Net (Kohl et al., 2018) on the shared encoder, as a baseline."""

import torch
from torch import Tensor, nn

from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.diffusion.process import one_hot
from diffoseg.networks.base import NetworkOptions, Targets, TrainingOutput
from diffoseg.networks.baselines import (
    LatentDecoderNetwork,
    RivalSettings,
    gaussian_kl,
    loss_weight,
)
from diffoseg.networks.foreground import (
    lesion_size,
    lesion_summary,
    summed_cross_entropy,
    with_background,
)
from diffoseg.networks.layers import conv, halve, pool_where, zeroed
from diffoseg.networks.methods import register_method
from diffoseg.utils.devices import in_fast_layout

_HIDDEN = 32
LATENT = 6
KL_WEIGHT = 7.0


def _to_gaussian(inputs: int) -> nn.Module:
    """A vector -> the latent's means and log deviations, starting as a standard normal."""
    return nn.Sequential(nn.Linear(inputs, 96), nn.SiLU(), zeroed(nn.Linear(96, 2 * LATENT)))


@register_method("prob-unet")
class ProbabilisticUNet(LatentDecoderNetwork):
    """A latent z ~ N(prior(image)) joins the features before three 1 x 1 convolutions.

    Training draws z from a posterior that sees the mask, and maximises the evidence lower bound.
    A rater's prompt moves the prior. In the paper, prior and posterior have their own encoders.
    """

    class Settings(RivalSettings):
        loss_weight: float = loss_weight(KL_WEIGHT, "the KL term")

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__(options)
        dims, width, num_classes = self.dims, self.width, self.num_classes
        self.prior = _to_gaussian(width + 1)
        self.compare = nn.Sequential(
            conv(dims, width + num_classes - 1, _HIDDEN, 1),
            nn.ReLU(),
            conv(dims, _HIDDEN, _HIDDEN),
            nn.ReLU(),
        )
        self.posterior = _to_gaussian(_HIDDEN + width + 2)
        self._add_decoder(LATENT)

    def add_prompts(self, num_raters: int) -> None:
        self.prompt_block = _to_gaussian(self.width + 1 + num_raters)

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        mean, log_deviation = self._prior(features, prompt)
        latent = mean + log_deviation.exp() * noise.normal(LATENT)
        return with_background(self._decode(features, latent)).softmax(1)

    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        return TrainingOutput(self._bound(features, targets, count, self.options.loss_weight))

    def _bound(self, features: Tensor, targets: Targets, count: int, kl_weight: float) -> Tensor:
        masks = one_hot(targets.x_0[:, :count].flatten(0, 1), self.num_classes)
        mean, log_deviation = self._posterior(features, masks[:, 1:], count).chunk(2, 2)
        latent = mean + log_deviation.exp() * torch.randn_like(mean)
        rebuilt = summed_cross_entropy(self._decode(features, latent), masks).view(-1, count)
        divergence = gaussian_kl(mean, log_deviation, *self._prior(features, targets.prompt))
        return self.with_vote((rebuilt + kl_weight * divergence).mean(1), features, targets)

    def _prior(self, features: Tensor, prompt: Tensor | None) -> tuple[Tensor, ...]:
        """The (B, 1, latent) means and log deviations."""
        summary = lesion_summary(features, self.foreground(features))
        prior = self.prior(summary).float()
        if prompt is not None and self.prompt_block is not None:
            moved = self.prompt_block(torch.cat([summary, prompt], 1))
            prior = prior + prompt.sum(1, keepdim=True) * moved
        return prior.unsqueeze(1).chunk(2, 2)

    def _posterior(self, features: Tensor, masks: Tensor, count: int) -> Tensor:
        lesion, marked = self.foreground(features), masks.sum(1, keepdim=True)
        image, near, whole = (
            part.repeat_interleave(count, 0)
            for part in (halve(features), halve(lesion), lesion_summary(features, lesion))
        )
        compared = self.compare(in_fast_layout(torch.cat([image, halve(masks)], 1)))
        pooled = pool_where(compared, near.maximum(halve(marked)))
        summary = torch.cat([pooled, whole, lesion_size(marked)], 1)
        return self.posterior(summary).float().unflatten(0, (-1, count))
