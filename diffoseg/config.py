"""Every training setting with its one default. A preset lists only what it changes."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from diffoseg.consensus.target import Hardening
from diffoseg.consensus.weights import DEFAULT_ALPHA, Law
from diffoseg.data.options import DataOptions
from diffoseg.diffusion.scheduler import ScheduleName, StartingLevel
from diffoseg.losses.diffusion import DEFAULT_LOSS, LossKind
from diffoseg.networks.methods import (
    METHODS,
    Components,
    Conditioning,
    Latent,
    Proportion,
    Sigma,
    Width,
)
from diffoseg.utils.console import log
from diffoseg.utils.defaults import PRESET, SEED
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath, read_at_most
from diffoseg.utils.installed import preset_files
from diffoseg.utils.settings import Overrides, Settings
from diffoseg.utils.yaml_text import parse_yaml

MAX_SETTINGS_BYTES = 2**20

Auto = Literal["auto"]
Fraction = Annotated[float, Field(gt=0, lt=1)]


class InputSettings(Settings):
    spatial_dims: Annotated[int, Field(ge=2, le=3)] = 2
    normalisation: Literal["auto", "8-bit", "ct", "mr"] = "auto"
    window: tuple[float, float] | Auto | None = "auto"
    spacing: tuple[PositiveFloat, ...] | Auto | None = "auto"
    size: tuple[PositiveInt, ...] | Auto | None = "auto"
    position: Literal["auto", "none", "centre", "axes"] = "auto"


class ConsensusSettings(Settings):
    law: Law | Auto = "auto"
    alpha: PositiveFloat = DEFAULT_ALPHA
    draws: PositiveInt = 8
    hardening: Hardening = "shared"


class NetworkSettings(Settings):
    kind: str = "fast"
    width: Width = 16
    readings: Components = 12
    spotter: bool | Auto = "auto"
    backbone: str | None = None
    backbone_args: dict[str, JsonValue] = Field(default_factory=dict)
    latent: Latent | Auto = "auto"
    field_rho: Proportion | Auto = "auto"
    field_sigma: Sigma | Auto = "auto"
    loss_weight: NonNegativeFloat | Auto | None = "auto"

    @field_validator("kind", "backbone", "backbone_args")
    @classmethod
    def _plain_data(cls, value: Any) -> Any:
        """These go into the bundle's configs, where MONAI would run such text."""
        if any(sign in json.dumps(value) for sign in ('"$', '"@', '"%', '"_target_"')):
            raise ValueError("text may not start with $, @ or %, or be _target_")
        return value


class PromptSettings(Settings):
    conditioning: Conditioning = "auto"
    given: bool | Auto = "auto"


class DiffusionSettings(Settings):
    schedule: ScheduleName = "geometric"
    lowest_level: StartingLevel | Auto = "auto"
    first_level: StartingLevel | None = None
    steps: PositiveInt | Auto = "auto"
    loss: LossKind = DEFAULT_LOSS
    sampler: Literal["batched", "single"] = "batched"


class AugmentSettings(Settings):
    flips: bool | Auto = "auto"
    turns: bool | Auto = "auto"
    rotation: Annotated[float, Field(ge=0, le=180)] | Auto = "auto"
    zoom: Annotated[float, Field(ge=0, lt=1)] | Auto = "auto"
    contrast: Proportion | Auto = "auto"
    noise: NonNegativeFloat = 0.0


class TrainSettings(Settings):
    minutes: PositiveFloat | None = 20.0
    iterations: PositiveInt | None = None
    stage2_share: Fraction = 0.2
    patch_size: tuple[PositiveInt, ...] | Auto = "auto"
    first_patch_size: tuple[PositiveInt, ...] | Auto | None = "auto"
    batch_size: PositiveInt | Auto = "auto"
    noisy_draws: PositiveInt | Auto = "auto"
    miss_weight: NonNegativeFloat | Auto = "auto"
    foreground_share: Proportion | Auto = "auto"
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
    """What the user asks for. `auto` leaves a value to be derived from the data."""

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


class ResolvedInput(InputSettings):
    normalisation: Literal["8-bit", "ct", "mr"]
    window: tuple[float, float] | None
    spacing: tuple[PositiveFloat, ...] | None
    size: tuple[PositiveInt, ...] | None
    position: Literal["none", "centre", "axes"]


class ResolvedConsensus(ConsensusSettings):
    law: Law


class ResolvedNetwork(NetworkSettings):
    spotter: bool
    latent: Latent
    field_rho: Proportion
    field_sigma: Sigma
    loss_weight: NonNegativeFloat | None = None


class ResolvedPrompts(PromptSettings):
    given: bool


class ResolvedDiffusion(DiffusionSettings):
    lowest_level: StartingLevel
    steps: PositiveInt


class ResolvedAugment(AugmentSettings):
    flips: bool
    turns: bool
    rotation: Annotated[float, Field(ge=0, le=180)]
    zoom: Annotated[float, Field(ge=0, lt=1)]
    contrast: Proportion


class ResolvedTrain(TrainSettings):
    patch_size: tuple[PositiveInt, ...]
    first_patch_size: tuple[PositiveInt, ...] | None = None
    batch_size: PositiveInt
    noisy_draws: PositiveInt
    miss_weight: NonNegativeFloat
    foreground_share: Proportion


class ResolvedConfig(Config):
    """What a model has: a value for everything that the data decides."""

    input: ResolvedInput
    consensus: ResolvedConsensus
    network: ResolvedNetwork
    prompts: ResolvedPrompts
    diffusion: ResolvedDiffusion
    augment: ResolvedAugment
    train: ResolvedTrain

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls.model_validate(config.model_dump())

    def as_request(self) -> Config:
        """The same values, to be changed for another run."""
        return Config.model_validate(self.model_dump())


def preset_config(name: str) -> Config:
    """A preset's file, or the defaults with a method that has none."""
    presets = preset_files()
    if name not in presets and name in METHODS:
        return Config(preset=name).updated({"network.kind": name})
    if name not in presets:
        raise DiffosegError(f"{name!r} is not a preset.", suggest(name, presets | METHODS))
    return Config(preset=name).updated(read_settings(presets[name]), source=presets[name])


def read_settings(path: StrPath) -> Overrides:
    """The settings in a YAML or JSON file."""
    example = "Write YAML such as 'train: {batch_size: 16}', saved as UTF-8."
    try:
        raw = read_at_most(Path(path), MAX_SETTINGS_BYTES, "Give --config a YAML or JSON file.")
        text = raw.decode(json.detect_encoding(raw), errors="replace")
        # Editors indent JSON with tabs, which YAML forbids.
        content = parse_yaml(text.expandtabs(2))
    except OSError as error:
        raise DiffosegError(
            f"cannot be read ({error.strerror}).", "Check --config.", path
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise DiffosegError(f"{line}{error.problem}.", example, path) from None
    except yaml.YAMLError:
        raise DiffosegError("is not a text file.", example, path) from None
    if "\N{REPLACEMENT CHARACTER}" in str(content):
        raise DiffosegError("has a value that is not UTF-8.", "Save it as UTF-8.", path)
    if not isinstance(content, dict | None):
        raise DiffosegError("does not hold settings by name.", example, path)
    if not content:
        log.warning("%s holds no settings, so it changes nothing.", path)
    return content or {}
