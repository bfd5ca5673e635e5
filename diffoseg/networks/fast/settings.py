"""The default method's own settings, and its rules for the general ones."""

from typing import Any

from diffoseg.networks.encoder import LatentSettings
from diffoseg.networks.prompts import Conditioning, conditioning
from diffoseg.networks.settings import MethodSection
from diffoseg.utils.settings import AUTO, setting


def _steps(data: Any, config: Any) -> int | str:
    return (5 if data.thin_objects else 2) if config.network.local else AUTO


class FastSettings(LatentSettings):
    # A local chain starts from a mask that is nearly right, and so at little noise.
    rules = {
        "diffusion.lowest_level": lambda _, config: 0.5 if config.network.local else AUTO,
        "diffusion.steps": _steps,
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


class FastPromptSettings(MethodSection):
    conditioning: Conditioning = conditioning("block")
    given: bool = setting(
        False,
        "Also learn to draw from another rater's mask",
        auto=lambda data, _: any(len(case.raters) > 1 for case in data.cases),
        only_with="cases that two raters read",
    )
