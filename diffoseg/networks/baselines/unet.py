"""A baseline whose samples are thresholds on one probability map."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.networks.base import NetworkOptions, Targets, TrainingOutput
from diffoseg.networks.encoder import EncoderNetwork
from diffoseg.networks.encoder_settings import LatentSettings
from diffoseg.networks.foreground import (
    lesion_head,
    lesion_map,
    lesion_summary,
    level_sets,
    pixel_weight,
    summed_cross_entropy,
    with_background,
)
from diffoseg.networks.layers import conv, over_space, zeroed
from diffoseg.networks.methods import register_method
from diffoseg.utils.settings import Proportion, setting

_HIDDEN = 32


class RaterHeads(nn.Module):
    """Each rater's difference from the panel's logits."""

    def __init__(self, dims: int, width: int, num_classes: int, num_raters: int) -> None:
        super().__init__()
        self.near = conv(dims, width, _HIDDEN)
        self.whole = nn.Sequential(nn.Linear(width + 1, 96), nn.SiLU(), nn.Linear(96, _HIDDEN))
        self.heads = zeroed(conv(dims, _HIDDEN, num_raters * (num_classes - 1), 1))

    def forward(self, features: Tensor, lesion: Tensor, prompt: Tensor) -> Tensor:
        whole = over_space(self.whole(lesion_summary(features, lesion)), features)
        heads = self.heads(functional.relu(self.near(features) + whole)).float()
        heads = heads.unflatten(1, (prompt.shape[1], -1))
        return (heads * over_space(prompt, heads)).sum(1)


@register_method("unet")
class LevelSetUNet(EncoderNetwork):
    """Predicts the raters' mean mask. A sample is that map cut at a uniform threshold.

    The threshold is Phi(sqrt(rho) * g + sqrt(1 - rho) * f), for one normal number g and a smooth
    normal field f. Each pixel keeps its probability whatever rho is.
    """

    class Settings(LatentSettings):
        preset = {"consensus.draws": 1, "diffusion.steps": 1}
        field_rho: Proportion = setting(
            1.0,
            "The threshold's variance that is the same everywhere: 0.3 if `local` or LIDC, else 1",
            auto=lambda data, config: 0.3 if config.network.local or data.centred_crops else 1,
        )

        @property
        def has_field(self) -> bool:
            return self.field_rho != 1

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__(options)
        self.panel = lesion_head(self.dims, self.width, self.num_classes)

    def add_prompts(self, num_raters: int) -> None:
        self.prompt_block = RaterHeads(self.dims, self.width, self.num_classes, num_raters)

    def foreground(self, features: Tensor) -> Tensor:
        return lesion_map(self.panel(features))

    def pixel_probabilities(self, features: Tensor, prompt: Tensor | None) -> Tensor:
        return with_background(self._logits(features, prompt)).softmax(1)

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        quantiles, rho, gumbel = noise.rater_quantiles, self.options.field_rho, None
        if rho < 1 and not noise.level_sets:
            field = noise.smooth_normal(self.options.field_sigma)
            overall = over_space((2 * quantiles.clamp_min(1e-7) - 1).erfinv(), field)
            quantiles = (1 + torch.erf(rho**0.5 * overall + ((1 - rho) / 2) ** 0.5 * field)) / 2
            if self.options.class_fields:
                gumbel = noise.smooth_gumbel(self.options.field_sigma, self.num_classes - 1)
        return level_sets(self._logits(features, prompt), quantiles, gumbel)

    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        loss = summed_cross_entropy(self._logits(features, targets.prompt), targets.mean)
        weight = pixel_weight(self.panel(features), shared=self.options.local)
        return TrainingOutput((weight * loss).mean())

    def _logits(self, features: Tensor, prompt: Tensor | None) -> Tensor:
        logits = self.panel(features).float()
        if prompt is None or self.prompt_block is None:
            return logits
        return logits + self.prompt_block(features, self.pooling(features), prompt)
