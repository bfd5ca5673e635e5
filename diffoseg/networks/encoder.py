"""The image encoder that most methods share, and the base class of those."""

from itertools import pairwise
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.networks.backbones import Backbone
from diffoseg.networks.base import MultiRaterNetwork, NetworkOptions, NetworkSettings
from diffoseg.networks.layers import ConvNormReLU, conv
from diffoseg.networks.pretrained import Depth, ResNetFeatures, depth_of
from diffoseg.networks.prompts import ExpertPromptBlock
from diffoseg.utils.devices import in_fast_layout
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import setting

_CANDIDATE_VOTE = 0.02


class Encoder(nn.Module):
    """A U-Net with `width` features per pixel.

    Skips are added and not joined, and the finest level is thin, because on a CPU the time goes
    to moving full-size maps. Batch normalisation makes the result independent of tiling.
    """

    def __init__(
        self, dims: int, in_channels: int, width: int, resnet: Depth | None = None
    ) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width, 6 * width]
        pairs = list(pairwise(widths))
        self.stem = ConvNormReLU(dims, in_channels, width)
        self.down = nn.ModuleList(
            nn.Sequential(
                ConvNormReLU(dims, fine, coarse, stride=2), ConvNormReLU(dims, coarse, coarse)
            )
            for fine, coarse in pairs
        )
        self.narrow = nn.ModuleList(conv(dims, coarse, fine, 1) for fine, coarse in pairs[::-1])
        self.up = nn.ModuleList(ConvNormReLU(dims, fine, fine) for fine, _ in pairs[::-1])
        self.pretrained = ResNetFeatures(resnet, in_channels, widths[1:]) if resnet else None

    def forward(self, image: Tensor) -> Tensor:
        skips = [self.stem(image)]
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


class EncoderSettings(NetworkSettings):
    width: int = setting(16, "The encoder's channels at full resolution", ge=4)
    pretrained: str | None = setting(None, "A ResNet for the encoder: a name on the Hub, or a file")
    resnet: Depth | None = setting(
        None,
        "The depth of the ResNet in the encoder: that of `network.pretrained`, or none",
        auto=lambda _, config: config.network.pretrained and depth_of(config.network.pretrained),
    )


class LatentSettings(EncoderSettings):
    """For a method that can draw a smooth random threshold."""

    latent: Literal["global", "local"] = setting(
        "global",
        "`local` for many or thin objects, or outlines that often cross, else `global`",
        auto=lambda data, _: "local" if data.differ_locally else "global",
    )
    field_sigma: float = setting(
        16.0,
        "The smoothness of the random threshold: 16 pixels",
        ge=1,
        auto=lambda *_: 16,
        needs=("a threshold that varies over the image", lambda config: config.network.has_field),
    )

    class_fields: bool = setting(
        False,
        "Borders between classes vary from sample to sample too: on with several classes",
        auto=lambda data, config: len(data.fingerprint.labels) > 2 and config.network.has_field,
        needs=("a threshold that varies over the image", lambda config: config.network.has_field),
    )

    @property
    def local(self) -> bool:
        return self.latent == "local"

    @property
    def has_field(self) -> bool:
        return self.latent != "global"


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
            self.encoder = Encoder(self.dims, options.in_channels, self.width, options.resnet)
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
