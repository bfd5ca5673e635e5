"""A run's settings, section by section. Each is declared once, with its default and its rule."""

from collections.abc import Iterator
from typing import Any, Self

from pydantic import Field, NonNegativeInt, SerializeAsAny, field_validator

from diffoseg.config.dataset import DataSummary
from diffoseg.config.input import InputSettings
from diffoseg.config.training import ConsensusSettings, DiffusionSettings, TrainSettings
from diffoseg.data.options import DataOptions
from diffoseg.networks.base import MethodSection, MultiRaterNetwork, NetworkSettings
from diffoseg.networks.methods import METHODS, method_keys, method_named, method_settings
from diffoseg.transforms.augmentation import AugmentSettings
from diffoseg.utils.console import log
from diffoseg.utils.defaults import PRESET, SEED
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath
from diffoseg.utils.installed import preset_files
from diffoseg.utils.settings import AUTO, Declaration, Overrides, Section, Settings, setting
from diffoseg.utils.yaml_text import read_yaml


class Config(Settings):
    """What the user asks for, or, once `derived` has left no `auto`, what a model has.

    `network` and `prompts` hold the settings of the method in `network.kind`. A request may hold
    another method's too, since a benchmark's rows share one, and `unused` names them.
    """

    preset: str = setting(PRESET, "A method's name, or `npc`")
    seed: NonNegativeInt = setting(SEED, "With `--iterations` on one CPU, it fixes the weights")
    data: DataOptions = DataOptions()
    input: InputSettings = InputSettings()
    consensus: ConsensusSettings = ConsensusSettings()
    network: SerializeAsAny[NetworkSettings] = Field(default={}, validate_default=True)
    prompts: SerializeAsAny[MethodSection] = Field(default={}, validate_default=True)
    diffusion: DiffusionSettings = DiffusionSettings()
    augment: AugmentSettings = AugmentSettings()
    train: TrainSettings = TrainSettings()

    @field_validator("network", "prompts", mode="before")
    @classmethod
    def _as_its_methods(cls, values: Any, info: Any) -> Any:
        if not isinstance(values, dict):
            return values
        network = values if info.field_name == "network" else dict(info.data.get("network", {}))
        return method_settings(str(network.get("kind", PRESET)), info.field_name, values)

    @property
    def method(self) -> type[MultiRaterNetwork]:
        return method_named(self.network.kind)

    def known_keys(self) -> list[str]:
        return list(self.flat() | method_keys())

    def changes_from(self, other: "Config") -> dict[str, Any]:
        """The overrides that make this of `other`."""
        before = other.updated({"network.kind": self.network.kind}).flat()
        before["network.kind"] = other.network.kind
        return {key: value for key, value in self.flat().items() if value != before.get(key, ...)}

    def declarations(self) -> Iterator[tuple[str, Declaration]]:
        for name, section in self._sections():
            for key in type(section).model_fields:
                yield f"{name}.{key}", section.declaration(key)

    def unused(self) -> dict[str, str]:
        """The settings that would have no effect, and what each needs. `auto` rules out nothing."""
        kind = self.network.kind
        unused = {
            key: f"network.kind={' or '.join(kinds)}"
            for key, kinds in method_keys().items()
            if kind not in kinds
        }
        for key, declared in self.declarations():
            if declared.needs and not declared.needs[1](self):
                unused[key] = declared.needs[0]
        return unused

    def derived(self, data: DataSummary) -> Self:
        """With every `auto` turned into a value, and without other methods' settings."""
        config = self._own()
        for name, section in config._sections():
            for field, asked in section:
                key, declared = f"{name}.{field}", section.declaration(field)
                # A switch may be on already, from a run on other data.
                if declared.auto and (asked == AUTO or (asked and declared.only_with)):
                    own = config.network.rules.get(key)
                    value = own(data, config) if own else AUTO
                    value = declared.auto(data, config) if value == AUTO else value
                    if asked is True and not value:
                        log.info("%s cannot be on, because it needs %s.", key, declared.only_with)
                    config = config.updated({key: value})
            getattr(config, name).check(config)
        return config

    def without_data(self) -> Self:
        """As a model keeps it. What is still `auto` is newer than the model, and gets a default."""
        own = self._own()
        return own.model_copy(update={name: each.without_data() for name, each in own._sections()})

    def _own(self) -> Self:
        if self.network.kind not in METHODS:  # Its record can be read before its file is imported.
            return self
        return self.model_copy(
            update={"network": self.network.own(), "prompts": self.prompts.own()}
        )

    def _sections(self) -> list[tuple[str, Section]]:
        return [(name, value) for name, value in self if isinstance(value, Section)]


def preset_config(name: str) -> Config:
    """A preset's file, or the defaults as a method changes them."""
    presets = preset_files()
    if name in presets:
        return Config(preset=name).updated(read_settings(presets[name]), source=presets[name])
    if name not in METHODS:
        raise DiffosegError(f"{name!r} is not a preset.", suggest(name, sorted(presets | METHODS)))
    config = Config(preset=name).updated({"network.kind": name})
    return config.updated(config.network.preset)


def read_settings(path: StrPath) -> Overrides:
    """The settings in a YAML or JSON file."""
    content = read_yaml(path, "Write YAML such as 'train: {batch_size: 16}', saved as UTF-8.")
    if not content:
        log.warning("%s holds no settings, so it changes nothing.", path)
    return content
