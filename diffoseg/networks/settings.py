"""What a method's own settings are built on."""

import json
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, JsonValue, field_validator

from diffoseg.utils.defaults import PRESET
from diffoseg.utils.settings import Overrides, Rule, Section, setting


class MethodSection(Section):
    """A method's `network.` or `prompts.` settings. Extra ones are those of other methods."""

    model_config = ConfigDict(extra="allow")

    @field_validator("*")
    @classmethod
    def _plain_data(cls, value: Any) -> Any:
        """These go into the bundle's configs, where MONAI would run such text."""
        if any(sign in json.dumps(value) for sign in ('"$', '"@', '"%', '"_target_"')):
            raise ValueError("text may not start with $, @ or %, or be _target_")
        return value

    def own(self) -> Self:
        return self.model_validate({name: getattr(self, name) for name in type(self).model_fields})


class NetworkSettings(MethodSection):
    """The `network.` settings of every method.

    Attributes:
        preset: The general settings that the method's preset changes.
        rules: The method's own rules for general settings. One that gives "auto" leaves the
            choice to the general rule.
    """

    preset: ClassVar[Overrides] = {}
    rules: ClassVar[dict[str, Rule]] = {}

    kind: str = setting(PRESET, "The method")
    backbone: str | None = setting(None, "One of MONAI's networks as the encoder, by its name")
    backbone_args: dict[str, JsonValue] = setting({}, "Its other arguments")

    @property
    def local(self) -> bool:
        """Whether raters differ from place to place, so that nothing is pooled over an image."""
        return False

    @property
    def predicts_misses(self) -> bool:
        """Whether `training_output` gives an `empty_logit`."""
        return False
