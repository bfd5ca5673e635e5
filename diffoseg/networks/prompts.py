"""Stage II's plug-in prompt block."""

from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.networks.foreground import lesion_size
from diffoseg.networks.layers import conv, halve, over_space, pool_where, resize, zeroed
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import SpatialDims, checked_arguments, setting

Conditioning = Literal["one-hot", "block", "both"]

BANK_SIZE = 5
_CODE_SIZE = 32
# The one-hot channels' value. At 1, their weights grow too slowly at the paper's learning rate.
CODE_HEIGHT = 10
_HIDDEN = 24
STYLE_SIZE = 96


def conditioning(default: Conditioning) -> Any:
    """Declare `prompts.conditioning`."""
    return setting(default, f"How a rater enters: `{default}`", auto=lambda *_: default)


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


class ExpertPromptBlock(nn.Module):
    """features + residual(features, rater), with a residual that is zero until it is trained.

    The features choose a mixture from a learned bank of prompts. With the rater's code, that
    modulates a convolution at half resolution, and channel attention fuses the result. The bank
    holds vectors, so the block suits features of any size.

    Example:
        >>> import torch
        >>> from diffoseg.networks import ExpertPromptBlock
        >>> block = ExpertPromptBlock(spatial_dims=2, channels=8, num_raters=4)
        >>> features, third_rater = torch.randn(1, 8, 16, 16), torch.eye(4)[[2]]
        >>> torch.equal(block(features, third_rater), features)  # Until it is trained.
        True
    """

    @checked_arguments
    def __init__(
        self, spatial_dims: SpatialDims, channels: PositiveInt, num_raters: PositiveInt
    ) -> None:
        super().__init__()
        self.dims, self.channels, self.num_raters = spatial_dims, channels, num_raters
        self._add_layers()

    def forward(self, features: Tensor, rater: Tensor, foreground: Tensor | None = None) -> Tensor:
        """(B, channels, *S) -> the same, as the raters with these (B, M) weights see them.

        A row of zeros leaves its features as they are.

        Args:
            foreground: (B, 1, *S) weights for pooling over space. By default all are 1.
        """
        wanted = (features.shape[0], self.num_raters)
        if rater.shape != wanted or features.shape[1 : -self.dims] != (self.channels,):
            raise DiffosegError(
                f"features is {tuple(features.shape)} and rater is {tuple(rater.shape)}.",
                f"Pass (batch, {self.channels}, *spatial) with {self.dims} spatial axes, and "
                f"weights over the raters as {wanted}, one-hot for a single rater.",
            )
        rater = rater.to(features.device, torch.promote_types(features.dtype, torch.float32))
        residual = self._residual(features, rater, foreground)
        return features + over_space(rater.sum(1, keepdim=True), features) * residual

    def _add_layers(self) -> None:
        dims, channels = self.dims, self.channels
        self.codes = nn.Parameter(torch.randn(self.num_raters, _CODE_SIZE))
        self.bank = nn.Parameter(torch.randn(BANK_SIZE, _CODE_SIZE))
        self.choose = nn.Linear(channels, BANK_SIZE)
        self.style = nn.Sequential(nn.Linear(2 * _CODE_SIZE + channels + 1, STYLE_SIZE), nn.SiLU())
        self.enter = conv(dims, channels, _HIDDEN)
        self.modulate = nn.Linear(STYLE_SIZE, 2 * _HIDDEN)
        self.attend = ChannelAttentionBlock(dims, _HIDDEN)
        self.leave = zeroed(conv(dims, _HIDDEN, channels, 1))
        self.gain = zeroed(nn.Linear(STYLE_SIZE, channels))

    def _style(self, features: Tensor, rater: Tensor, foreground: Tensor) -> Tensor:
        pooled = pool_where(features, foreground)
        context = self.choose(pooled).softmax(1) @ self.bank
        return self.style(
            torch.cat([rater @ self.codes, context, pooled, lesion_size(foreground)], 1)
        )

    def _residual(self, features: Tensor, rater: Tensor, foreground: Tensor | None) -> Tensor:
        if foreground is None:
            foreground = torch.ones_like(features[:, :1])
        style = self._style(features, rater, foreground)
        scale, shift = over_space(self.modulate(style), features).chunk(2, 1)
        # The features at a deep network's bottleneck can be one pixel wide.
        coarse = halve if min(features.shape[2:]) > 1 else nn.Identity()
        hidden = functional.relu(self.enter(coarse(features)) * (1 + scale) + shift)
        spatial = resize(self.leave(self.attend(hidden, coarse(foreground))), features.shape[2:])
        return spatial + features * over_space(self.gain(style), features)
