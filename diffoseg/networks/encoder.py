"""The image encoder that most methods share, and the base class of those."""

from itertools import pairwise
from typing import ClassVar

import torch
from monai.networks.layers import Norm
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.networks.backbones import Backbone
from diffoseg.networks.base import MultiRaterNetwork, NetworkOptions
from diffoseg.networks.encoder_settings import EncoderSettings
from diffoseg.networks.layers import ConvNormReLU, conv
from diffoseg.networks.pretrained import ResNetFeatures
from diffoseg.networks.prompts import ExpertPromptBlock
from diffoseg.utils.devices import in_fast_layout
from diffoseg.utils.errors import DiffosegError

_CANDIDATE_VOTE = 0.02
# In pixels: the side of the blocks whose means make the background.
_BLOCK = 8
# In normalised intensities. Below this, contrast is taken for noise and is not raised.
_LEAST_CONTRAST = 0.02


class LocalContrast(nn.Module):
    """The image, its difference from the background, and that over the local contrast.

    A faint object on a bright ground would otherwise be lost in the first layer's rounding and
    padding. Sides are multiples of 8, and a volume is taken by planes.
    """

    def __init__(self, dims: int, channels: int) -> None:
        super().__init__()
        self.norm = Norm[Norm.BATCH, dims](3 * channels, affine=False)

    def forward(self, image: Tensor) -> Tensor:
        detail = image - _background(image)
        relative = detail / (_background(detail.abs()) + _LEAST_CONTRAST)
        return in_fast_layout(self.norm(torch.cat([image, detail, relative], 1).contiguous()))


def _background(maps: Tensor) -> Tensor:
    blocks = functional.avg_pool2d(maps.flatten(1, -3), _BLOCK)
    smooth = functional.avg_pool2d(blocks, 3, 1, 1, count_include_pad=False)
    return functional.interpolate(smooth, scale_factor=_BLOCK, mode="bilinear").reshape(maps.shape)


class Encoder(nn.Module):
    """A U-Net with `width` features per pixel.

    Skips are added and not joined, and the finest level is thin, because on a CPU the time goes
    to moving full-size maps. Batch normalisation makes the result independent of tiling.
    """

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__()
        dims, in_channels, width = options.spatial_dims, options.in_channels, options.width
        widths = [width, 2 * width, 4 * width, 6 * width]
        pairs = list(pairwise(widths))
        self.contrast = LocalContrast(dims, in_channels) if options.local_contrast else None
        self.stem = ConvNormReLU(dims, in_channels * (3 if self.contrast else 1), width)
        self.fine = nn.Sequential(
            *(ConvNormReLU(dims, width, width) for _ in range(options.stem_layers - 1))
        )
        self.down = nn.ModuleList(
            nn.Sequential(
                ConvNormReLU(dims, fine, coarse, stride=2), ConvNormReLU(dims, coarse, coarse)
            )
            for fine, coarse in pairs
        )
        self.narrow = nn.ModuleList(conv(dims, coarse, fine, 1) for fine, coarse in pairs[::-1])
        self.up = nn.ModuleList(ConvNormReLU(dims, fine, fine) for fine, _ in pairs[::-1])
        resnet = options.resnet
        self.pretrained = ResNetFeatures(resnet, in_channels, widths[1:]) if resnet else None

    def forward(self, image: Tensor) -> Tensor:
        skips = [self.fine(self.stem(self.contrast(image) if self.contrast else image))]
        added = self.pretrained(image) if self.pretrained else None
        for level, down in enumerate(self.down):
            maps = down(skips[-1])
            skips.append(maps + added[level] if added else maps)
        features = skips.pop()
        for narrow, up in zip(self.narrow, self.up, strict=True):
            features = up(
                functional.interpolate(narrow(features), scale_factor=2).add_(skips.pop())
            )
        return features


class EncoderNetwork(MultiRaterNetwork):
    """A network that looks at the image once, with `Encoder` or another backbone.

    Attributes:
        width: The number of feature channels that `encode` gives.

    Example:
        >>> import torch
        >>> from diffoseg.networks import EncoderNetwork
        >>> network = diffoseg.load("diffoseg-demo/run").network
        >>> isinstance(network, EncoderNetwork), network.encode(torch.zeros(1, 1, 32, 32)).shape[2:]
        (True, torch.Size([32, 32]))
    """

    Settings: ClassVar[type[EncoderSettings]] = EncoderSettings
    size_multiple = 8  # `Encoder` halves an image three times.

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__(options)
        self.width = options.width
        self.encoder: nn.Module
        is_possible = self.dims == 2 and options.backbone is None and options.resnet
        if (options.resnet or options.pretrained) and not is_possible:
            raise DiffosegError(
                "network.pretrained joins the default encoder of a 2-D model, and no backbone.",
                "With it, set input.spatial_dims=2, network.backbone=null and network.resnet=auto.",
            )
        if options.backbone is None:
            self.encoder = Encoder(options)
        else:
            self.encoder = Backbone(options)
            self.normalises_per_image = self.encoder.normalises_per_image

    def add_prompts(self, num_raters: int) -> None:
        self.prompt_block = ExpertPromptBlock(self.dims, self.width, num_raters)

    def prompted(self, features: Tensor, prompt: Tensor | None) -> Tensor:
        """The features after the default prompt block, or as they are for the panel."""
        return features if prompt is None else self.prompt_block(features, prompt)

    def encode(self, image: Tensor) -> Tensor:
        return self.encoder(in_fast_layout(image))

    def foreground(self, features: Tensor) -> Tensor:
        """(B, 1, *S): the panel's vote for any foreground class. Sampling skips where it is low."""
        return torch.ones_like(features[:, :1])

    def pooling(self, features: Tensor) -> Tensor:
        """(B, 1, *S) weights for summing up an image. With a local latent nothing is pooled."""
        if self.options.local:
            return torch.zeros_like(features[:, :1])
        return self.foreground(features)

    def candidates(self, features: Tensor) -> Tensor:
        return self.foreground(features)[:, 0] > _CANDIDATE_VOTE

    def compile_core(self) -> None:
        self.encoder.compile()
