"""The default network for images with many objects, where raters differ from place to place.

A sample draws one habit for the whole image, from tight to generous. Whether it keeps this object
or that branch is left to the chain's noise, and to a denoiser that sees whole objects.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.diffusion.process import one_hot
from diffoseg.networks.base import Denoiser, NetworkOptions, SamplingNoise, Targets, TrainingOutput
from diffoseg.networks.fast import FastNetwork
from diffoseg.networks.foreground import level_sets, with_background
from diffoseg.networks.layers import conv, halve, over_space, resize, zeroed
from diffoseg.networks.mixture import Mixture
from diffoseg.utils.devices import in_fast_layout
from diffoseg.utils.rng import pick

_WIDTHS = (16, 32, 32)
# Habits start closer together than the level sets of a single lesion do.
_HABIT_SPREAD = 0.2
_NEVER = -1e4


class ObjectDenoiser(nn.Module):
    """A small U-Net from half resolution down, which shifts and scales a component's logits.

    The log likelihood ratio of an object is a sum over its pixels, so each level gets such sums.
    """

    def __init__(self, dims: int, width: int, lesions: int) -> None:
        super().__init__()
        fine, middle, coarse = _WIDTHS
        self.from_image = conv(dims, width, fine, 1)
        self.from_level = nn.Linear(2, fine)
        self.from_masks = conv(dims, 4 * lesions, fine)
        self.from_sums = nn.ModuleList(conv(dims, 3 * lesions, w, 1) for w in (middle, coarse))
        self.down = nn.ModuleList(
            [conv(dims, fine, middle, stride=2), conv(dims, middle, coarse, stride=2)]
        )
        self.mix = nn.ModuleList(conv(dims, w, w) for w in (middle, coarse))
        self.narrow = nn.ModuleList([conv(dims, coarse, middle, 1), conv(dims, middle, fine, 1)])
        self.up = nn.ModuleList(conv(dims, w, w) for w in (middle, fine))
        self.leave = zeroed(conv(dims, fine, 2 * lesions))

    def around(self, features: Tensor, logits: Tensor, count: int) -> Denoiser:
        """For (B, D, *S) features, and the (B * count, K - 1, *S) logits of the samples."""
        probabilities = with_background(logits).softmax(1)
        expected, lead = probabilities[:, 1:], probabilities[:, 1:] - probabilities[:, :1]
        inside, disputed = expected.sqrt(), 2 * (expected * (1 - expected)).sqrt()
        outline, classes = halve(2 * expected - 1), probabilities.shape[1]
        image = in_fast_layout(self.from_image(halve(features)).repeat_interleave(count, 0))
        block = 2 ** (logits.ndim - 2)

        def denoise(noisy: Tensor, alpha_bar: Tensor) -> Tensor:
            a = alpha_bar.unsqueeze(1)
            strength = over_space(torch.log1p(a * classes / (1 - a)), logits)
            observed = noisy[:, 1:] - noisy[:, :1]
            surprise = (observed - over_space(a, logits) * lead) * disputed
            sums = torch.cat([halve(each) for each in (observed, observed * inside, surprise)], 1)
            sums = sums * (strength * block / 2)
            level = over_space(self.from_level(torch.cat([a, a.sqrt()], 1)), logits)
            hidden = self.from_masks(in_fast_layout(torch.cat([_squashed(sums), outline], 1)))
            skips = [hidden.add_(image).add_(level).relu_()]
            for down, from_sums, mix in zip(self.down, self.from_sums, self.mix, strict=True):
                sums = halve(sums) * block
                hidden = down(skips[-1]).add_(from_sums(in_fast_layout(_squashed(sums)))).relu_()
                skips.append(hidden + mix(hidden).relu_())
            hidden = skips.pop()
            for narrow, up in zip(self.narrow, self.up, strict=True):
                hidden = skips.pop() + functional.interpolate(narrow(hidden), scale_factor=2)
                hidden = hidden + up(hidden).relu_()
            change = resize(self.leave(hidden).float().contiguous(), logits.shape[2:])
            shift, gain = change.chunk(2, 1)
            return with_background(logits * (1 + gain / 4) + shift)

        return denoise


def _squashed(sums: Tensor) -> Tensor:
    return sums * (1 + sums.abs()).rsqrt()


class LocalFastNetwork(FastNetwork):
    """Nothing is pooled over the image, because a patch would pool otherwise than a whole image.

    The mixture's components are habits in rising order, and the empty one has no weight.
    """

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__(options)
        self.head.departures.get_parameter("bias").data.mul_(_HABIT_SPREAD)

    def _add_denoiser(self) -> None:
        self.objects = ObjectDenoiser(self.dims, self.width, self.num_classes - 1)

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        """Thresholds on the vote, with no diffusion."""
        logits = self._mixture(features, prompt)[1].vote_logits
        return level_sets(logits.unflatten(2, features.shape[2:]), noise.quantiles)

    def denoiser(self, features: Tensor, prompt: Tensor | None, quantiles: Tensor) -> Denoiser:
        features, mixture = self._mixture(features, prompt)
        weights = mixture.log_weights.exp().unsqueeze(1)
        return self._around(features, mixture, pick(weights, quantiles.unsqueeze(0), dim=2))

    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        # Who marks nothing in a patch has not missed the image, so every rater votes.
        output = super().training_output(features, replace(targets, vote=targets.mean), count)
        return replace(output, empty_logit=None)

    def _assigned(self, mixture: Mixture, masks: Tensor, targets: Targets) -> Tensor:
        habits = self.options.readings - 1
        chosen = 1 + (targets.habit * habits).long().clamp_max(habits - 1)
        return one_hot(chosen, 1 + habits).transpose(1, 2)

    def _weight_logits(self, features: Tensor, foreground: Tensor, prompt: Tensor | None) -> Tensor:
        logits = super()._weight_logits(features, foreground, prompt)
        return functional.pad(logits[:, 1:], (1, 0), value=_NEVER)

    def _around(self, features: Tensor, mixture: Mixture, chosen: Tensor) -> Denoiser:
        logits = mixture.logits_of(chosen).detach().unflatten(2, features.shape[2:])
        return self.objects.around(features, logits, int(chosen.shape[1]))
