"""Stage II's blocks. Each changes the features, and shifts the mixture weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.networks.foreground import lesion_size, lesion_summary
from diffoseg.networks.layers import conv, over_space, pool_where, zeroed
from diffoseg.networks.prompts import CODE_HEIGHT, STYLE_SIZE, ExpertPromptBlock

_WIDTH = 16
_STYLE = 64
# A given mask can make a lesion certain. At 1, the weights would take too long to get there.
_EMPTY_GAIN = 8


class OneHotPrompt(nn.Module):
    """What the rater's one-hot code does as constant channels: it offsets features and weights."""

    def __init__(self, channels: int, num_raters: int, components: int) -> None:
        super().__init__()
        self.features = zeroed(nn.Linear(num_raters, channels, bias=False))
        self.shares = zeroed(nn.Linear(num_raters, components, bias=False))

    def weight_shift(self, features: Tensor, rater: Tensor, foreground: Tensor) -> Tensor:
        return self.shares(CODE_HEIGHT * rater)

    def forward(self, features: Tensor, rater: Tensor, foreground: Tensor | None = None) -> Tensor:
        return features + over_space(self.features(rater), features)


class MixturePromptBlock(ExpertPromptBlock):
    def __init__(
        self, dims: int, channels: int, num_raters: int, components: int, *, one_hot: bool
    ) -> None:
        super().__init__(dims, channels, num_raters)
        self.shares = zeroed(nn.Linear(STYLE_SIZE, components))
        self.one_hot = OneHotPrompt(channels, num_raters, components) if one_hot else None

    def weight_shift(self, features: Tensor, rater: Tensor, foreground: Tensor) -> Tensor:
        """What this rater adds to the logits of the mixture weights."""
        shift = rater.sum(1, keepdim=True) * self.shares(self._style(features, rater, foreground))
        if self.one_hot is not None:
            shift = shift + self.one_hot.weight_shift(features, rater, foreground)
        return shift

    def forward(self, features: Tensor, rater: Tensor, foreground: Tensor | None = None) -> Tensor:
        if self.one_hot is not None:
            features = self.one_hot(features, rater)
        return super().forward(features, rater, foreground)


class MaskConditioningBlock(nn.Module):
    """Reads one rater's mask, at full resolution, so that another's can be drawn to match."""

    def __init__(
        self, dims: int, channels: int, num_classes: int, num_raters: int, components: int
    ) -> None:
        super().__init__()
        self.style = nn.Sequential(
            nn.Linear(2 * num_raters + channels + 5, _STYLE),
            nn.SiLU(),
            nn.Linear(_STYLE, _STYLE),
            nn.SiLU(),
        )
        self.from_masks = conv(dims, num_classes, _WIDTH, 5 if dims == 2 else 3)
        self.from_image = conv(dims, channels, _WIDTH, 1)
        self.modulate = nn.Linear(_STYLE, 4 * _WIDTH)
        self.mix = conv(dims, _WIDTH, _WIDTH)
        self.shares = zeroed(nn.Linear(_STYLE, components))
        self.empty = zeroed(nn.Linear(2 * (num_raters + 1) ** 2, 1, bias=False))
        self.leave = zeroed(conv(dims, _WIDTH, channels, 1))

    def forward(
        self,
        features: Tensor,
        lesion: Tensor,
        mask: Tensor,
        reference_rater: Tensor,
        prompt: Tensor,
        *,
        pooled: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """What to add to the features and to the logits of the mixture weights.

        Args:
            mask: The given one's foreground classes, one-hot, (B, K - 1, *S).
            pooled: Whether sums over the image count, beside each pixel's neighbourhood.
        """
        marked = mask.sum(1, keepdim=True)
        marks, size = marked.flatten(2).amax(2), lesion_size(marked)
        facts = [marks, size, 4 * marks * (size - lesion_size(lesion)), pool_where(marked, lesion)]
        summary = torch.cat([lesion_summary(features, lesion), *facts], 1)
        style = self.style(torch.cat([reference_rater, prompt, summary * pooled], 1))
        scale, shift, late_scale, late_shift = over_space(self.modulate(style), mask).chunk(4, 1)
        hidden = self.from_masks(torch.cat([mask, lesion], 1)) + self.from_image(features)
        hidden = self.mix(functional.relu(hidden * (1 + scale) + shift))
        residual = self.leave(functional.relu(hidden * (1 + late_scale) + late_shift))
        # One number for each reference rater, rater asked for, and whether the mask is empty.
        situation = torch.einsum(
            "bg,br,bm->bgrm", *map(_with_rest, (reference_rater, prompt, marks))
        )
        shift = self.shares(style)
        empty = shift[:, :1] + _EMPTY_GAIN * self.empty(situation.flatten(1))
        return residual, torch.cat([empty, shift[:, 1:]], 1)


def _with_rest(weights: Tensor) -> Tensor:
    return torch.cat([weights, 1 - weights.sum(1, keepdim=True)], 1)
