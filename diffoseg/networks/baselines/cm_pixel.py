"""Confusion matrices for each rater and pixel (Zhang et al., 2020, arXiv 2007.15963)."""

import torch
from torch import Tensor, nn

from diffoseg.diffusion.noise import SamplingNoise
from diffoseg.networks.base import NetworkOptions, Targets, TrainingOutput
from diffoseg.networks.baselines import WARM_UP, RivalSettings, VotingNetwork, loss_weight
from diffoseg.networks.foreground import lesion_head, with_background
from diffoseg.networks.layers import conv, over_space, zeroed
from diffoseg.networks.methods import register_method

_HIDDEN = 24
# The matrices start near the identity, which the paper's theorem needs them to stay near.
_DIAGONAL = 3.0


class ConfusionMatrices(nn.Module):
    def __init__(self, dims: int, width: int, num_classes: int, num_raters: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.layers = nn.Sequential(
            conv(dims, width, _HIDDEN),
            nn.ReLU(),
            zeroed(conv(dims, _HIDDEN, num_raters * num_classes**2, 1)),
        )

    def forward(self, features: Tensor, prompt: Tensor) -> Tensor:
        """(B, drawn class, true class, *S): log p(drawn | true), for the prompt's rater."""
        each = self.layers(features).float().unflatten(1, (prompt.shape[1], -1))
        logits = (each * over_space(prompt, each)).sum(1).unflatten(1, (self.num_classes, -1))
        identity = over_space(torch.eye(self.num_classes, device=logits.device), features)
        return (logits + _DIAGONAL * identity).log_softmax(1)


@register_method("cm-pixel")
class ConfusionNetwork(VotingNetwork):
    """One true segmentation, which each rater confuses in their own way at each pixel.

    A penalty on the trace keeps the truth from taking on the raters' errors. Unlike the paper's,
    the matrices are full, and the identity during Stage I. A rater always draws the same mask.
    """

    class Settings(RivalSettings):
        preset = RivalSettings.preset | WARM_UP
        loss_weight: float = loss_weight(0.1, "the matrices' trace")

    panel_is_raters = True

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__(options)
        self.truth = lesion_head(self.dims, self.width, self.num_classes)

    def add_prompts(self, num_raters: int) -> None:
        self.prompt_block = ConfusionMatrices(self.dims, self.width, self.num_classes, num_raters)

    def sample(self, features: Tensor, prompt: Tensor | None, noise: SamplingNoise) -> Tensor:
        return self._drawn(features, prompt)[0].exp().repeat_interleave(noise.count, 0)

    def training_output(self, features: Tensor, targets: Targets, count: int) -> TrainingOutput:
        drawn, trace = self._drawn(features, targets.prompt)
        loss = self.options.loss_weight * trace - (targets.mean * drawn).flatten(1).sum(1)
        return TrainingOutput(self.with_vote(loss, features, targets))

    def _drawn(self, features: Tensor, prompt: Tensor | None) -> tuple[Tensor, Tensor | float]:
        """The (B, K, *S) log probabilities of the rater's mask, and the traces' sum over pixels."""
        truth = with_background(self.truth(features).float()).log_softmax(1)
        if prompt is None:
            return truth, 0
        confusion = self.prompt_block(features, prompt)
        trace = confusion.diagonal(dim1=1, dim2=2).exp().flatten(1).sum(1)
        return (confusion + truth.unsqueeze(1)).logsumexp(2), trace
