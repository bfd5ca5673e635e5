"""Each method's settings."""

from functools import cache
from typing import Any

from pydantic import create_model, field_validator

from diffoseg.networks.encoder import EncoderNetwork
from diffoseg.networks.settings import (
    Conditioning,
    EncoderSettings,
    LatentSettings,
    MethodSection,
    NetworkSettings,
)
from diffoseg.utils.settings import AUTO, Proportion, setting


def _local_steps(data: Any, config: Any) -> int | str:
    return (5 if data.thin_objects else 2) if config.network.local else AUTO


class FastSettings(LatentSettings):
    rules = {  # noqa: RUF012
        "diffusion.lowest_level": lambda _, config: 0.5 if config.network.local else AUTO,
        "diffusion.steps": _local_steps,
    }

    readings: int = setting(12, "Mixture components, the empty one included", ge=2)
    spotter: bool = setting(
        False,
        "Also learn whether there is a lesion at the centre, for `--at`",
        auto=lambda _, config: config.input.position == "centre",
        only_with="input.position=centre",
    )

    @property
    def predicts_misses(self) -> bool:
        return not self.local


class FastPrompts(MethodSection):
    conditioning: Conditioning = setting("block", "How a rater enters", auto=lambda *_: "block")
    given: bool = setting(
        False,
        "Also learn to draw from another rater's mask",
        auto=lambda data, _: any(len(case.raters) > 1 for case in data.cases),
        only_with="cases that two raters read",
    )


class PaperPrompts(MethodSection):
    conditioning: Conditioning = setting("both", "How a rater enters", auto=lambda *_: "both")


class UNetSettings(LatentSettings):
    field_rho: Proportion = setting(
        1.0, "The threshold's global share", auto=lambda _, c: 0.3 if c.network.local else 1
    )

    @property
    def has_field(self) -> bool:
        return self.field_rho != 1


class Weighted(EncoderSettings):
    @field_validator("loss_weight", mode="before", check_fields=False)
    @classmethod
    def _null_is_auto(cls, value: Any) -> Any:
        return AUTO if value is None else value


@cache
def of(method: Any, kind: str, section: str) -> Any:
    if section == "prompts":
        return {"fast": FastPrompts, "paper": PaperPrompts}.get(kind, MethodSection)
    if (weight := method.default_loss_weight) is not None:
        field = setting(weight, "The main weight in its loss", ge=0, auto=lambda *_: weight)
        return create_model("Settings", __base__=Weighted, loss_weight=(float, field))
    plain = EncoderSettings if issubclass(method, EncoderNetwork) else NetworkSettings
    return {"fast": FastSettings, "unet": UNetSettings}.get(kind, plain)
