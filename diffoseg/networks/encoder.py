"""The image encoder of the fast network."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from diffoseg.networks.layers import conv, conv_norm_relu

LEVELS = 4


class Encoder(nn.Module):
    """A U-Net with `width` features per pixel.

    Skips are added and not joined, and the finest level is thin, because on a CPU the time goes
    to moving full-size maps. Batch normalisation makes the result independent of tiling.
    """

    def __init__(self, dims: int, in_channels: int, width: int) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width, 6 * width]
        pairs = list(pairwise(widths))
        self.stem = conv_norm_relu(dims, in_channels, width)
        self.down = nn.ModuleList(
            nn.Sequential(
                conv_norm_relu(dims, fine, coarse, stride=2), conv_norm_relu(dims, coarse, coarse)
            )
            for fine, coarse in pairs
        )
        self.narrow = nn.ModuleList(conv(dims, coarse, fine, 1) for fine, coarse in pairs[::-1])
        self.up = nn.ModuleList(conv_norm_relu(dims, fine, fine) for fine, _ in pairs[::-1])

    def forward(self, image: Tensor) -> Tensor:
        skips = [self.stem(image)]
        for down in self.down:
            skips.append(down(skips[-1]))
        features = skips.pop()
        for narrow, up in zip(self.narrow, self.up, strict=True):
            features = up(skips.pop() + functional.interpolate(narrow(features), scale_factor=2))
        return features
