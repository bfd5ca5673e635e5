"""The fast network's prompt blocks, which also shift the mixture weights."""

from torch import Tensor, nn

from diffoseg.networks.layers import over_space, zeroed
from diffoseg.networks.prompts import CODE_HEIGHT, STYLE_SIZE, ExpertPromptBlock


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
