"""The Probabilistic U-Net (Kohl et al., 2018) on the shared encoder, as a baseline."""

import torch
from torch import Tensor, nn

from diffoseg.diffusion.process import one_hot
from diffoseg.networks.base import NetworkOptions, SamplingNoise, Targets, TrainingOutput
from diffoseg.networks.encoder import EncoderNetwork
from diffoseg.networks.foreground import (
    lesion_head,
    lesion_map,
    lesion_size,
    lesion_summary,
    pixel_weight,
    summed_cross_entropy,
    with_background,
)
from diffoseg.networks.layers import conv, halve, over_space, pool_where, zeroed
from diffoseg.utils.devices import in_fast_layout

_HIDDEN = 32
_LATENT = 6
# The best of 1, 4, 7, 12 and 30 on LIDC's validation patients.
_KL_WEIGHT = 7.0


def _to_gaussian(inputs: int) -> nn.Module:
    """A vector -> the latent's means and log deviations, starting as a standard normal."""
    return nn.Sequential(nn.Linear(inputs, 96), nn.SiLU(), zeroed(nn.Linear(96, 2 * _LATENT)))


class ProbabilisticUNet(EncoderNetwork):
    """A latent z ~ N(prior(image)) joins the features before three 1 x 1 convolutions.

    Training draws z from a posterior that sees the mask, and maximises the evidence lower bound.
    A rater's prompt moves the prior.
    """

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__(options)
        dims, width, num_classes = self.dims, self.width, self.num_classes
        self.vote = lesion_head(dims, width, num_classes)
        self.prior = _to_gaussian(width + 1)
        self.compare = nn.Sequential(
            conv(dims, width + num_classes - 1, _HIDDEN, 1),
            nn.ReLU(),
            conv(dims, _HIDDEN, _HIDDEN),
            nn.ReLU(),
        )
        self.posterior = _to_gaussian(_HIDDEN + width + 2)
        self.from_image = conv(dims, width, width, 1)
        self.from_latent = nn.Linear(_LATENT, width, bias=False)
        self.combine = nn.Sequential(
            nn.ReLU(),
            conv(dims, width, width, 1),
            nn.ReLU(),
            lesion_head(dims, width, num_classes),
        )

    def add_prompts(self, num_raters: int) -> None:
        self.prompt_block = _to_gaussian(self.width + 1 + num_raters)

    def foreground(self, features: Tensor) -> Tensor:
        return lesion_map(self.vote(features))

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        mean, log_deviation = self._prior(features, prompt).unsqueeze(1).chunk(2, 2)
        latent = mean + log_deviation.exp() * _normals(noise).to(features.device)
        return with_background(self._decode(features, latent)).softmax(1)

    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        masks = one_hot(targets.x_0[:, :count].flatten(0, 1), self.num_classes)
        mean, log_deviation = self._posterior(features, masks[:, 1:], count).chunk(2, 2)
        latent = mean + log_deviation.exp() * torch.randn_like(mean)
        rebuilt = summed_cross_entropy(self._decode(features, latent), masks).view(-1, count)
        prior_mean, prior_log = self._prior(features, targets.prompt).unsqueeze(1).chunk(2, 2)
        divergence = gaussian_kl(mean, log_deviation, prior_mean, prior_log)
        vote = self.vote(features)
        loss = (rebuilt + _KL_WEIGHT * divergence).mean(1)
        loss = loss + summed_cross_entropy(vote, targets.vote)
        return TrainingOutput((pixel_weight(vote) * loss).mean())

    def forward(self, image: Tensor) -> Tensor:
        features = self.encode(image)
        mean = self._prior(features, None)[:, None, :_LATENT]
        return with_background(self._decode(features, mean))

    def _prior(self, features: Tensor, prompt: Tensor | None) -> Tensor:
        summary = lesion_summary(features, self.foreground(features))
        prior = self.prior(summary).float()
        if prompt is None or self.prompt_block is None:
            return prior
        moved = self.prompt_block(torch.cat([summary, prompt], 1))
        return prior + prompt.sum(1, keepdim=True) * moved

    def _posterior(self, features: Tensor, masks: Tensor, count: int) -> Tensor:
        lesion, marked = self.foreground(features), masks.sum(1, keepdim=True)
        image, near, whole = (
            part.repeat_interleave(count, 0)
            for part in (halve(features), halve(lesion), lesion_summary(features, lesion))
        )
        inputs = torch.cat([image, halve(masks)], 1)
        compared = self.compare(in_fast_layout(inputs))
        pooled = pool_where(compared, near.maximum(halve(marked)))
        summary = torch.cat([pooled, whole, lesion_size(marked)], 1)
        return self.posterior(summary).float().unflatten(0, (-1, count))

    def _decode(self, features: Tensor, latent: Tensor) -> Tensor:
        """(B, N, latent) -> logits (B * N, K - 1, *S)."""
        image = self.from_image(features).repeat_interleave(int(latent.shape[1]), 0)
        image = in_fast_layout(image)
        return self.combine(
            image + over_space(self.from_latent(latent.flatten(0, 1)), image)
        ).float()


def gaussian_kl(mean: Tensor, log_deviation: Tensor, to_mean: Tensor, to_log: Tensor) -> Tensor:
    """KL between diagonal Gaussians, summed over the last axis."""
    log_ratio = log_deviation - to_log
    distance = (mean - to_mean) * (-to_log).exp()
    return (((2 * log_ratio).exp() + distance.square() - 1) / 2 - log_ratio).sum(-1)


def _normals(noise: SamplingNoise) -> Tensor:
    """(N, latent). Stratified samples form a Latin hypercube: each axis has every quantile once."""
    generator, shape = noise.generator, (len(noise.quantiles), _LATENT)
    normals = torch.randn(shape, generator=generator, device=generator.device)
    if not noise.stratified:
        return normals
    return torch.special.ndtri((normals.argsort(0) + 0.5) / len(normals))
