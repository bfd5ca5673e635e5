"""A baseline whose samples are thresholds on one probability map."""

import torch
from torch import Tensor

from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.networks.base import NetworkOptions, Targets, TrainingOutput
from diffoseg.networks.encoder import EncoderNetwork, LatentSettings
from diffoseg.networks.foreground import (
    lesion_head,
    lesion_map,
    level_sets,
    pixel_weight,
    summed_cross_entropy,
    with_background,
)
from diffoseg.networks.layers import over_space
from diffoseg.networks.methods import register_method
from diffoseg.networks.prompts import RaterHeads
from diffoseg.utils.settings import Proportion, setting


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
        self.prompt_block = RaterHeads(self.dims, self.width, self.num_classes - 1, num_raters)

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
