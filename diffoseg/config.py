"""Every training setting with its one default. A preset lists only what it changes."""

from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from charset_normalizer import from_bytes
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from diffoseg.consensus.target import Hardening
from diffoseg.consensus.weights import DEFAULT_ALPHA, DEFAULT_LAW, Law
from diffoseg.data.options import DataOptions
from diffoseg.utils.console import log
from diffoseg.utils.defaults import PRESET, SEED
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath
from diffoseg.utils.settings import Overrides, Settings

Auto = Literal["auto"]
Share = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(gt=0, lt=1)]


class InputSettings(Settings):
    spatial_dims: Annotated[int, Field(ge=2, le=3)] = 2
    normalisation: Literal["auto", "8-bit", "ct", "mr"] = "auto"
    window: tuple[float, float] | Auto | None = "auto"
    spacing: tuple[PositiveFloat, ...] | Auto | None = "auto"
    size: tuple[PositiveInt, ...] | None = None
    position: Literal["auto", "none", "centre", "axes"] = "auto"


class ConsensusSettings(Settings):
    law: Law = DEFAULT_LAW
    alpha: PositiveFloat = DEFAULT_ALPHA
    draws: PositiveInt = 8
    hardening: Hardening = "shared"


class NetworkSettings(Settings):
    kind: Literal["fast", "paper", "unet", "prob-unet"] = "fast"
    width: Annotated[int, Field(ge=4)] = 16
    readings: Annotated[int, Field(ge=2)] = 12
    spotter: bool | Auto = "auto"


class PromptSettings(Settings):
    conditioning: Literal["auto", "one-hot", "block", "both"] = "auto"
    given: bool | Auto = "auto"


class DiffusionSettings(Settings):
    schedule: Literal["geometric", "cosine"] = "geometric"
    lowest_level: Annotated[float, Field(gt=0, le=0.5)] | Auto = "auto"
    first_level: Annotated[float, Field(gt=0, le=0.5)] | None = None
    steps: PositiveInt | Auto = "auto"
    loss: Literal["cross-entropy", "kl"] = "cross-entropy"


class AugmentSettings(Settings):
    flips: bool | Auto = "auto"
    turns: bool | Auto = "auto"
    rotation: Annotated[float, Field(ge=0, le=180)] | Auto = "auto"
    zoom: Annotated[float, Field(ge=0, lt=1)] | Auto = "auto"
    contrast: Share | Auto = "auto"
    noise: NonNegativeFloat = 0.0


class TrainSettings(Settings):
    minutes: PositiveFloat | None = 20.0
    iterations: PositiveInt | None = None
    stage2_share: Fraction = 0.2
    patch_size: tuple[PositiveInt, ...] | Auto = "auto"
    batch_size: PositiveInt | Auto = "auto"
    noisy_draws: PositiveInt = 2
    miss_weight: NonNegativeFloat = 7.0
    optimiser: Literal["muon", "adam"] = "muon"
    learning_rate: PositiveFloat = 4e-3
    final_learning_rate: NonNegativeFloat = 0.0
    warmup_iterations: NonNegativeInt = 30
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.6
    weight_decay: NonNegativeFloat = 0.05
    moving_average: Annotated[float, Field(ge=0, lt=1)] = 0.999
    freeze_stage1: bool = True
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: bool = False
    cache_gb: NonNegativeFloat = 1.0
    checkpoint_seconds: NonNegativeFloat = 60.0


class Config(Settings):
    preset: str = PRESET
    seed: NonNegativeInt = SEED
    data: DataOptions = DataOptions()
    input: InputSettings = InputSettings()
    consensus: ConsensusSettings = ConsensusSettings()
    network: NetworkSettings = NetworkSettings()
    prompts: PromptSettings = PromptSettings()
    diffusion: DiffusionSettings = DiffusionSettings()
    augment: AugmentSettings = AugmentSettings()
    train: TrainSettings = TrainSettings()


def derived(value: Any) -> Any:
    """A setting that may be `auto`, read after it has been derived from the data."""
    if value == "auto":
        raise DiffosegError(
            "the model's settings hold 'auto' where training stored a value.",
            "Restore configs/diffoseg.json from a copy.",
        )
    return value


def _presets() -> dict[str, Path]:
    package = Path(__file__).parent
    # A wheel carries the presets inside the package. A checkout keeps them beside it.
    folder = package / "presets" if (package / "presets").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def preset_config(name: str) -> Config:
    presets = _presets()
    if name not in presets:
        raise DiffosegError(f"{name!r} is not a preset.", suggest(name, presets))
    return Config(preset=name).updated(read_settings(presets[name]), source=presets[name])


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML would let a repeated key silently replace the first, and a whole section with it."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value} appears twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_settings(path: StrPath) -> Overrides:
    """The settings in a YAML or JSON file."""
    example = "Write YAML such as 'train: {batch_size: 16}', saved as UTF-8."
    try:
        # Editors indent JSON with tabs, which YAML forbids.
        text = str(from_bytes(Path(path).read_bytes()).best() or "\0").expandtabs(2)
        content = yaml.load(text, _UniqueKeyLoader)
    except OSError as error:
        raise DiffosegError(
            f"cannot be read ({error.strerror}).", "Check --config.", path
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise DiffosegError(f"{line}{error.problem}.", example, path) from None
    except yaml.YAMLError:
        raise DiffosegError("is not a text file.", example, path) from None
    if not isinstance(content, dict | None):
        raise DiffosegError("does not hold settings by name.", example, path)
    if not content:
        log.warning("%s holds no settings, so it changes nothing.", path)
    return content or {}
