"""The default network for raters who differ from place to place.

A sample draws a component for the whole image, from tight to generous, and a smooth random
threshold that decides what it keeps here and drops there. A denoiser then mends its pieces.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.diffusion.chain import Denoiser, reverse_chain
from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.diffusion.process import one_hot
from diffoseg.networks.base import NetworkOptions, Targets, TrainingOutput
from diffoseg.networks.fast.network import FastNetwork, noise_level
from diffoseg.networks.fast.thresholds import mended, thresholded, with_threshold
from diffoseg.networks.foreground import (
    all_background,
    level_sets,
    pixel_weight,
    summed_cross_entropy,
    with_background,
)
from diffoseg.networks.layers import conv, for_each_sample, halve, over_space, resize, zeroed
from diffoseg.utils.devices import in_fast_layout
from diffoseg.utils.rng import pick

_WIDTHS = (16, 32, 32)
# Components start closer together than the level sets of a single lesion do.
_COMPONENT_SPREAD = 0.2
_COMPONENT_WEIGHT = _DENOISER_WEIGHT = 0.5


class ObjectDenoiser(nn.Module):
    """A small U-Net from half resolution down, which shifts and scales a component's logits."""

    def __init__(self, dims: int, width: int, lesions: int) -> None:
        super().__init__()
        fine, middle, coarse = _WIDTHS
        self.from_image = conv(dims, width, fine, 1)
        self.from_level = nn.Linear(2, fine)
        self.from_masks = conv(dims, 3 * lesions, fine)
        self.down = nn.ModuleList(
            [conv(dims, fine, middle, stride=2), conv(dims, middle, coarse, stride=2)]
        )
        self.mix = nn.ModuleList(conv(dims, w, w) for w in (middle, coarse))
        self.narrow = nn.ModuleList([conv(dims, coarse, middle, 1), conv(dims, middle, fine, 1)])
        self.up = nn.ModuleList(conv(dims, w, w) for w in (middle, fine))
        self.leave = zeroed(conv(dims, fine, 2 * lesions))

    def around(
        self,
        features: Tensor,
        logits: Tensor,
        count: int,
        rows: Tensor | None = None,
    ) -> Denoiser:
        """For (B, D, *S) features, and the logits of `count` samples of each, or of some `rows`."""
        expected = with_background(logits).softmax(1)[:, 1:]
        inside, outline = expected.sqrt(), halve(2 * expected - 1)
        image = for_each_sample(self.from_image(halve(features)), count, rows)

        def denoise(noisy: Tensor, alpha_bar: Tensor) -> Tensor:
            strength, level = noise_level(alpha_bar, noisy.shape[1], logits)
            observed = noisy[:, 1:] - noisy[:, :1]
            evidence = torch.cat([halve(observed), halve(observed * inside)], 1) * strength
            level = over_space(self.from_level(level), logits)
            hidden = self.from_masks(in_fast_layout(torch.cat([evidence, outline], 1)))
            skips = [hidden.add_(image).add_(level).relu_()]
            for down, mix in zip(self.down, self.mix, strict=True):
                hidden = down(skips[-1]).relu_()
                skips.append(hidden + mix(hidden).relu_())
            hidden = skips.pop()
            for narrow, up in zip(self.narrow, self.up, strict=True):
                hidden = skips.pop() + functional.interpolate(narrow(hidden), scale_factor=2)
                hidden = hidden + up(hidden).relu_()
            change = resize(self.leave(hidden).float().contiguous(), logits.shape[2:])
            shift, gain = change.chunk(2, 1)
            return with_background(logits * (1 + gain / 4) + shift)

        return denoise


class LocalFastNetwork(FastNetwork):
    """Nothing is pooled over the image, because a patch would pool otherwise than a whole image.

    The components are ranges of the rater quantile in rising order, and the empty one has no
    weight. A mask's quantile is known in training, so only its component is computed.
    """

    pixels_at_once = 2**19
    window_multiple = FastNetwork.size_multiple

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__(options)
        self.head.departures.get_parameter("bias").data.mul_(_COMPONENT_SPREAD)

    def _add_denoiser(self) -> None:
        self.objects = ObjectDenoiser(self.dims, self.width, self.num_classes - 1)

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        if noise.level_sets:
            return level_sets(self._vote_logits(features, prompt), noise.rater_quantiles)
        features, logits = self._drawn(features, prompt, noise.rater_quantiles)
        cut, shift = thresholded(logits, noise, self.options)
        if not self.diffuses:
            return with_background(cut).softmax(1)
        if not len(marked := (cut.flatten(1).amax(1) > 0).nonzero()[:, 0]):
            return all_background(features, noise.count, self.num_classes)
        denoise = self.objects.around(features, logits[marked], noise.count, marked)
        start, shift = noise.obeyed(with_background(cut[marked]), marked), shift[marked]
        del logits, cut  # The chain is where memory peaks.
        drawn = reverse_chain(with_threshold(denoise, shift), noise, marked, start)
        drawn = mended(start, drawn, shift, noise, marked, self.options.edits)
        return all_background(features, noise.count, self.num_classes).index_copy_(0, marked, drawn)

    def denoiser(self, features: Tensor, prompt: Tensor | None, quantiles: Tensor) -> Denoiser:
        return self.objects.around(*self._drawn(features, prompt, quantiles), quantiles.shape[1])

    def _median_logits(self, features: Tensor, quantile: Tensor) -> Tensor:
        return self._drawn(features, None, quantile)[1]

    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        plain, features = features, self._prompted(features, targets.prompt, self.pooling(features))
        vote = self.head.vote(features).float()
        per_pixel = pixel_weight(vote, shared=True)[0]
        # Who marks nothing in a patch has not missed the image, so every rater votes.
        loss = summed_cross_entropy(vote, targets.mean).mean()
        if not count:
            return TrainingOutput(per_pixel * loss)
        share_logits = self._share_logits(plain, targets.prompt)
        last = share_logits.shape[1] - 1
        chosen = (targets.rater_quantiles * (last + 1)).long().clamp_max(last)
        # The encoder learns best from the mean alone: one rater's mask is a noisy target. A prompt
        # must fit the components too, or its rater's bias would count twice.
        features = features.detach() if targets.prompt is None else features
        own = self._logits(features, chosen)
        masks = one_hot(targets.x_0.flatten(0, 1), self.num_classes)
        loss = loss + _COMPONENT_WEIGHT * summed_cross_entropy(own.flatten(0, 1), masks).mean()
        loss = per_pixel * loss - share_logits.log_softmax(1).gather(1, chosen).mean()
        if not self.objects.training:
            return TrainingOutput(loss)
        denoise = self.objects.around(features, own[:, :count].flatten(0, 1).detach(), count)
        weight = _DENOISER_WEIGHT * per_pixel * math.prod(features.shape[2:])
        return TrainingOutput(loss, denoise, weight)

    def _vote_logits(self, features: Tensor, prompt: Tensor | None) -> Tensor:
        return self.head.vote(self._prompted(features, prompt, self.pooling(features)))

    def _drawn(
        self, features: Tensor, prompt: Tensor | None, quantiles: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The prompted features, and (B * N, K - 1, *S) logits of each quantile's component."""
        weights = self._share_logits(features, prompt).softmax(1)
        chosen = pick(weights.unsqueeze(1), quantiles, dim=2)
        features = self._prompted(features, prompt, self.pooling(features))
        return features, self._logits(features, chosen).flatten(0, 1)

    def _share_logits(self, features: Tensor, prompt: Tensor | None) -> Tensor:
        # With nothing pooled, any one pixel gives the same.
        corner = features.detach()[:, :, *[slice(1)] * self.dims]
        shift = features[:, self.width :, *[slice(1)] * self.dims]
        if shift.shape[1]:
            corner = torch.cat([corner[:, : self.width], shift], 1)
        return self._weight_logits(corner, self.pooling(corner), prompt)[:, 1:].float()

    def _logits(self, features: Tensor, chosen: Tensor) -> Tensor:
        """(B, N) components -> (B, N, K - 1, *S) logits, as departures from the vote's."""
        lesions = self.num_classes - 1
        vote, departures = (
            torch.column_stack([weight.flatten(1), bias]).view(-1, lesions, self.width + 1)
            for weight, bias in (self.head.vote.parameters(), self.head.departures.parameters())
        )
        kernels = (vote.detach() + departures[chosen]).flatten(1, 2)
        logits = (kernels[..., :-1] @ features.flatten(2)).float() + kernels[..., -1:]
        return logits.unflatten(1, (-1, lesions)).unflatten(3, features.shape[2:])
