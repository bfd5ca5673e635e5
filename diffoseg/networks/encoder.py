"""The image encoder that most methods share, and the base class of those."""

from itertools import pairwise
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from monai.networks.layers import Norm
from torch import Tensor, nn
from torch.nn import functional

from diffoseg.networks.backbones import Backbone
from diffoseg.networks.base import MultiRaterNetwork, NetworkOptions, NetworkSettings
from diffoseg.networks.layers import ConvNormReLU, conv
from diffoseg.networks.pretrained import Depth, ResNetFeatures, depth_of
from diffoseg.networks.prompts import ExpertPromptBlock
from diffoseg.utils.devices import in_fast_layout
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import Need, setting

_CANDIDATE_VOTE = 0.02
# On a CPU, for widths of 24 and 32.
_MINUTES_FOR_WIDTHS = (30, 120)
_ITERATIONS_A_MINUTE = 1000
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


def _width(data: Any, config: Any) -> int:
    """A wider encoder learns more from each iteration, and has fewer of them in a short time."""
    if data.few_objects or config.network.backbone is not None:
        return 16
    if data.on_gpu:
        return 32 if data.scarce else 48
    minutes = config.train.minutes or config.train.iterations / _ITERATIONS_A_MINUTE
    return 16 + 8 * sum(minutes >= least for least in _MINUTES_FOR_WIDTHS)


def _local_contrast(data: Any, config: Any) -> bool:
    if data.dims == 3 or data.centred_crops or config.network.backbone is not None:
        return False
    # Images that were each normalised by themselves have lost their brightness already.
    return data.many_objects or config.input.normalisation == "8-bit"


def _stem_layers(data: Any, config: Any) -> int:
    return 1 if data.dims == 3 or data.centred_crops or config.network.backbone else 2


_OWN_ENCODER: Need = ("network.backbone=null", lambda config: config.network.backbone is None)


class EncoderSettings(NetworkSettings):
    width: int = setting(
        16,
        "The encoder's channels at full resolution: 16 to 32 by the budget, and 32 or 48 on a GPU",
        ge=4,
        auto=_width,
    )
    stem_layers: int = setting(
        1,
        "Its first convolutions, at full resolution: 2, or 1 in 3-D and for LIDC",
        ge=1,
        auto=_stem_layers,
        needs=_OWN_ENCODER,
    )
    local_contrast: bool = setting(
        False,
        "It also sees the image without its background: on for 8-bit pictures or many objects",
        auto=_local_contrast,
        needs=_OWN_ENCODER,
    )
    pretrained: str | None = setting(None, "A ResNet for the encoder: a name on the Hub, or a file")
    resnet: Depth | None = setting(
        None,
        "The depth of the ResNet in the encoder: that of `network.pretrained`, or none",
        auto=lambda _, config: config.network.pretrained and depth_of(config.network.pretrained),
    )


def _field_sigma(data: Any, config: Any) -> float:
    if data.many_objects:  # Twice their thickness, so that a threshold takes each one whole.
        return 14
    return min(max(round(np.median(config.input.lesion_sides(data).max(1)) / 6), 4), 10)


class LatentSettings(EncoderSettings):
    """For a method that can draw a smooth random threshold."""

    latent: Literal["global", "local"] = setting(
        "global",
        "`local` for many or thin objects, or outlines that often cross, else `global`",
        auto=lambda data, _: "local" if data.differ_locally else "global",
    )
    field_sigma: float = setting(
        16.0,
        "The threshold's smoothness: 4 to 10 by a lesion's size, 14 for many objects",
        ge=1,
        auto=_field_sigma,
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
