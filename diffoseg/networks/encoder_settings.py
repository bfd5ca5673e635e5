"""The settings of the shared encoder, and of the threshold, with their rules for `auto`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator

from diffoseg.networks.base import NetworkSettings
from diffoseg.networks.pretrained import Depth, depth_of
from diffoseg.utils.settings import Need, setting

# On a CPU, for widths of 24 and 32.
_MINUTES_FOR_WIDTHS = (30, 120)
_ITERATIONS_A_MINUTE = 1000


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


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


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
    pretrained: Annotated[str | None, BeforeValidator(_path_as_text)] = setting(
        None, "A ResNet for the encoder: a name on the Hub, or a file"
    )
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
        "`local` for scattered or thin objects, or outlines that often cross, else `global`",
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
