"""PHiSeg (Baumgartner et al., 2019, arXiv 1906.04045)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.diffusion.process import one_hot
from diffoseg.networks.base import NetworkOptions, Targets, TrainingOutput
from diffoseg.networks.baselines import RivalSettings, VotingNetwork, gaussian_kl, loss_weight
from diffoseg.networks.foreground import lesion_head, summed_cross_entropy, with_background
from diffoseg.networks.layers import conv, for_each_sample, halve, resize, zeroed
from diffoseg.networks.methods import register_method

_LEVELS, _LATENT, _HIDDEN = 3, 2, 24


class _Level(nn.Module):
    """One resolution: its prior, its posterior, and its part of the likelihood."""

    def __init__(self, dims: int, width: int, lesions: int) -> None:
        super().__init__()
        self.from_image = conv(dims, width, _HIDDEN, 1)
        self.from_mask = conv(dims, lesions + 1, _HIDDEN)
        self.from_latent = conv(dims, _LATENT, _HIDDEN)
        self.prior, self.posterior = (
            nn.Sequential(
                nn.ReLU(),
                conv(dims, _HIDDEN, _HIDDEN),
                nn.ReLU(),
                zeroed(conv(dims, _HIDDEN, 2 * _LATENT, 1)),
            )
            for _ in range(2)
        )
        self.mix = nn.Sequential(nn.ReLU(), conv(dims, _HIDDEN, _HIDDEN), nn.ReLU())
        self.leave = zeroed(conv(dims, _HIDDEN, lesions, 1))


@register_method("phiseg")
class PHiSeg(VotingNetwork):
    """Latent maps at an eighth, a quarter and half of the resolution, each given the coarser ones.

    Each adds a residual to the logits, and its KL term counts four times the next finer one's.
    The paper has five levels, and separate encoders. Stage II is diffoseg's prompt block.
    """

    class Settings(RivalSettings):
        loss_weight: float = loss_weight(0.1, "the finest KL term")

    window_multiple = VotingNetwork.size_multiple

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__(options)
        self.base = lesion_head(self.dims, self.width, self.num_classes)
        self.levels = nn.ModuleList(
            _Level(self.dims, self.width, self.num_classes - 1) for _ in range(_LEVELS)
        )

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        def draw(like: Tensor) -> Tensor:
            return noise.normal(*like.shape[1:]).flatten(0, 1)

        logits = self._descend(self.prompted(features, prompt), noise.count, draw)[0]
        return with_background(logits[-1]).softmax(1)

    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        masks = one_hot(targets.x_0[:, 0], self.num_classes)
        given = torch.cat([masks[:, 1:], self.foreground(features)], 1)
        prompted = self.prompted(features, targets.prompt)
        logits, divergence = self._descend(prompted, 1, torch.randn_like, given)
        # Deep supervision makes the coarse latents explain what they can.
        rebuilt = torch.stack([summed_cross_entropy(each, masks) for each in logits]).mean(0)
        loss = rebuilt + self.options.loss_weight * divergence
        return TrainingOutput(self.with_vote(loss, features, targets))

    def _descend(
        self,
        features: Tensor,
        count: int,
        draw: Callable[[Tensor], Tensor],
        mask: Tensor | None = None,
    ) -> tuple[list[Tensor], Tensor]:
        """The logits after each level, and the KL terms. With a mask, the posterior draws."""
        logits = [self.base(features).float().repeat_interleave(count, 0)]
        divergence = logits[0].new_zeros(len(logits[0]))
        masks = [None] * _LEVELS if mask is None else _pyramid(mask)
        state = None
        for depth, (level, image, given) in enumerate(
            zip(self.levels, _pyramid(features), masks, strict=True)
        ):
            assert isinstance(level, _Level)
            hidden = for_each_sample(level.from_image(image), count)
            if state is not None:
                hidden = hidden + functional.interpolate(state, scale_factor=2)
            mean, log_deviation = prior = level.prior(hidden).float().chunk(2, 1)
            if given is not None:
                seen = hidden + level.from_mask(given)
                mean, log_deviation = posterior = level.posterior(seen).float().chunk(2, 1)
                own = gaussian_kl(*(part.flatten(1) for part in (*posterior, *prior)))
                divergence = divergence + 4 ** (_LEVELS - 1 - depth) * own
            state = level.mix(hidden + level.from_latent(mean + log_deviation.exp() * draw(mean)))
            logits.append(logits[-1] + resize(level.leave(state).float(), features.shape[2:]))
        return logits[1:], divergence


def _pyramid(maps: Tensor) -> list[Tensor]:
    """Coarsest first."""
    levels = [halve(maps)]
    while len(levels) < _LEVELS:
        levels.insert(0, halve(levels[0]))
    return levels
