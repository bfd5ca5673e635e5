"""Stage II's prompt blocks. Each adds a residual that starts at zero."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.networks.foreground import lesion_size
from diffoseg.networks.layers import conv, halve, over_space, pool_where, resize, zeroed

_BANK_SIZE = 5
_CODE_SIZE = 32
# The one-hot channels' value. At 1, their weights grow too slowly at the paper's learning rate.
_CODE_HEIGHT = 10
_SMALL_WIDTH = 24


class ChannelAttentionBlock(nn.Module):
    """x + squeeze-and-excite(conv(PReLU(conv(x)))), with a reduction of 4."""

    def __init__(self, dims: int, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv(dims, channels, channels), nn.PReLU(), conv(dims, channels, channels)
        )
        self.excite = nn.Sequential(
            nn.Linear(channels, channels // 4),
            nn.ReLU(),
            nn.Linear(channels // 4, channels),
            nn.Sigmoid(),
        )

    def forward(self, maps: Tensor, weight: Tensor | None = None) -> Tensor:
        body = self.body(maps)
        squeezed = body.flatten(2).mean(2) if weight is None else pool_where(body, weight)
        return maps + body * over_space(self.excite(squeezed), body)


class PaperPromptBlock(nn.Module):
    """The paper's block for the U-Net's bottleneck, with the rater's code for its input."""

    def __init__(self, dims: int, input_width: int, channels: int, num_raters: int) -> None:
        super().__init__()
        # The paper has no 3-D model. There, 96 a side would make the bank 100 times the network.
        side = 96 if dims == 2 else 16
        self.code = zeroed(conv(dims, num_raters, input_width, bias=False))
        self.bank = nn.Parameter(torch.rand(_BANK_SIZE, channels, *[side] * dims))
        self.choose = nn.Linear(channels, _BANK_SIZE)
        self.refine = conv(dims, channels, channels)
        widths = [(2 * channels, channels), (channels, channels), (channels, num_raters)]
        self.rater_maps = nn.Sequential(
            *(
                nn.Sequential(conv(dims, inputs, outputs), nn.GroupNorm(1, outputs), nn.LeakyReLU())
                for inputs, outputs in widths
            )
        )
        self.fuse = nn.Sequential(
            *(ChannelAttentionBlock(dims, channels + 1) for _ in range(3)),
            zeroed(conv(dims, channels + 1, channels, 1)),
        )

    def input_term(self, prompt: Tensor, like: Tensor) -> Tensor:
        """What constant one-hot input channels add to the first convolution's output."""
        return self.code(over_space(_CODE_HEIGHT * prompt, like).expand(-1, -1, *like.shape[2:]))

    def forward(self, features: Tensor, prompt: Tensor) -> Tensor:
        weights = self.choose(features.flatten(2).mean(2)).softmax(1)
        # Resizing is linear, so shrinking the bank first gives the same sum for less work.
        bank = resize(self.bank, features.shape[2:])
        mixed = self.refine(torch.einsum("bp,p...->b...", weights, bank))
        maps = self.rater_maps(torch.cat([features, mixed], 1))
        own = (maps * over_space(prompt, maps)).sum(1, keepdim=True)
        prompted = over_space(prompt.sum(1, keepdim=True), features)
        return features + prompted * self.fuse(torch.cat([features, own], 1))


class OneHotPrompt(nn.Module):
    """What the rater's one-hot code does as constant channels: it offsets features and shares."""

    def __init__(self, channels: int, num_raters: int, readings: int) -> None:
        super().__init__()
        self.features = zeroed(nn.Linear(num_raters, channels, bias=False))
        self.shares = zeroed(nn.Linear(num_raters, readings, bias=False))

    def weight_shift(self, features: Tensor, lesion: Tensor, prompt: Tensor) -> Tensor:
        return self.shares(_CODE_HEIGHT * prompt)

    def forward(self, features: Tensor, lesion: Tensor, prompt: Tensor) -> Tensor:
        return features + over_space(self.features(prompt), features)


class SmallPromptBlock(nn.Module):
    """The same steps for the fast network, at half resolution.

    The bank holds vectors and not maps, so it suits any window. A rater is one row of `codes`,
    so nothing else depends on how many raters there are.
    """

    def __init__(
        self, dims: int, channels: int, num_raters: int, readings: int, *, one_hot: bool
    ) -> None:
        super().__init__()
        self.codes = nn.Parameter(torch.randn(num_raters, _CODE_SIZE))
        self.bank = nn.Parameter(torch.randn(_BANK_SIZE, _CODE_SIZE))
        self.choose = nn.Linear(channels, _BANK_SIZE)
        self.style = nn.Sequential(nn.Linear(2 * _CODE_SIZE + channels + 1, 96), nn.SiLU())
        self.enter = conv(dims, channels, _SMALL_WIDTH)
        self.modulate = nn.Linear(96, 2 * _SMALL_WIDTH)
        self.attend = ChannelAttentionBlock(dims, _SMALL_WIDTH)
        self.leave = zeroed(conv(dims, _SMALL_WIDTH, channels, 1))
        self.gain = zeroed(nn.Linear(96, channels))
        self.shares = zeroed(nn.Linear(96, readings))
        self.one_hot = OneHotPrompt(channels, num_raters, readings) if one_hot else None

    def _style(self, features: Tensor, lesion: Tensor, prompt: Tensor) -> Tensor:
        pooled = pool_where(features, lesion)
        context = self.choose(pooled).softmax(1) @ self.bank
        return self.style(torch.cat([prompt @ self.codes, context, pooled, lesion_size(lesion)], 1))

    def weight_shift(self, features: Tensor, lesion: Tensor, prompt: Tensor) -> Tensor:
        """What this rater adds to the readings' log shares."""
        shift = prompt.sum(1, keepdim=True) * self.shares(self._style(features, lesion, prompt))
        if self.one_hot is not None:
            shift = shift + self.one_hot.weight_shift(features, lesion, prompt)
        return shift

    def forward(self, features: Tensor, lesion: Tensor, prompt: Tensor) -> Tensor:
        """The features as this rater sees them."""
        if self.one_hot is not None:
            features = self.one_hot(features, lesion, prompt)
        style = self._style(features, lesion, prompt)
        scale, shift = over_space(self.modulate(style), features).chunk(2, 1)
        hidden = functional.relu(self.enter(halve(features)) * (1 + scale) + shift)
        spatial = resize(self.leave(self.attend(hidden, halve(lesion))), features.shape[2:])
        residual = spatial + features * over_space(self.gain(style), features)
        return features + over_space(prompt.sum(1, keepdim=True), features) * residual
