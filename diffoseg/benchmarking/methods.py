"""What a benchmark compares: methods to train, and saved masks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from diffoseg.config import Config, preset_config, read_settings
from diffoseg.data.listing import full_path
from diffoseg.evaluation.authorship import Origin
from diffoseg.evaluation.locating import predicted_cases
from diffoseg.model import Model
from diffoseg.networks.backbones import BackboneFactory, stored_form
from diffoseg.networks.encoder import EncoderNetwork
from diffoseg.training.pretrained import DEPTH, SOURCE
from diffoseg.training.settings import GivenSettings, refuse_unused
from diffoseg.utils.defaults import BENCHMARK_PRESETS, PRESET
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.settings import Overrides

BUDGET = ("train.minutes", "train.iterations")
LEVEL_SETS = "-level-sets"

_SHARED_WITH_ENCODER = ("input.", "augment.", "train.", "network.width", "network.backbone")
_STAGES = ("train.stage2_share", "train.freeze_stage1")


@dataclass(frozen=True)
class Method:
    """What to train. `from_file` has the settings that its own file changes."""

    name: str
    config: Config
    backbone: BackboneFactory | None = None
    from_file: tuple[str, ...] = ()

    def changes(self) -> Overrides:
        """The budget, and what else differs from the preset and has an effect.

        A run that is older than a default must not be asked for it.
        """
        changed = self.config.changes_from(preset_config(self.config.preset))
        keys = [*changed.keys() - self.config.unused().keys(), *BUDGET]
        return {key: value for key, value in self.config.flat().items() if key in keys}


@dataclass(frozen=True)
class SavedMasks:
    """A row that some tool has predicted already."""

    name: str
    folder: Path

    @property
    def sampling(self) -> str:
        return Origin.of(next(iter(predicted_cases(self.folder).values()))).sampling


def methods_to_train(
    presets: Sequence[StrPath] | StrPath,
    backbones: Mapping[str, BackboneFactory],
    given: Model | None,
    asked: GivenSettings,
) -> list[Method]:
    """Args:
    given: A trained model, whose conditions the methods take.
    asked: The benchmark's own settings and budget.
    """
    sources = [presets] if isinstance(presets, str | PathLike) else list(dict.fromkeys(presets))
    sources = sources or [name for name in BENCHMARK_PRESETS if given is None or name != PRESET]
    methods = [_from_preset(source, given, asked) for source in sources]
    for name, backbone in backbones.items():
        stored, arguments = stored_form(backbone)
        settings = {"network": {"backbone": stored, "backbone_args": arguments}}
        config = asked.applied_to(_like(PRESET, given)).updated(settings)
        methods.append(Method(name, config, backbone))
    return methods


def saved_masks(masks: Mapping[str, StrPath] | Sequence[StrPath] | StrPath) -> list[SavedMasks]:
    if isinstance(masks, Mapping):
        return [SavedMasks(name, Path(folder)) for name, folder in masks.items()]
    folders = [masks] if isinstance(masks, str | PathLike) else masks
    return [SavedMasks(full_path(Path(folder)).name, Path(folder)) for folder in folders]


def check_settings_used(asked: GivenSettings, methods: Sequence[Method]) -> None:
    """A setting must act on at least one method."""
    first, *others = unused = [method.config.unused() for method in methods]
    for method, own in zip(methods, unused, strict=True):
        refuse_unused(method.from_file, own)
    by_all = {key: needs for key, needs in first.items() if all(key in own for own in others)}
    refuse_unused(asked.changes(preset_config(methods[0].config.preset)), by_all)


def check_given_once(overrides: Overrides | None, **flags: object) -> None:
    """A flag would silently take the place of a setting of the same meaning."""
    settings = {"minutes": BUDGET, "iterations": BUDGET, "folds": ("data.folds", "data.fold")}
    for flag, value in flags.items():
        for key in settings.get(flag, (flag,)):
            if value is not None and key in (overrides or {}):
                raise DiffosegError(f"both --{flag} and {key} are given.", "Leave one out.")


def _from_preset(source: StrPath, given: Model | None, asked: GivenSettings) -> Method:
    """`source` is a preset's name, or a file of settings that names the row."""
    changed: tuple[str, ...] = ()
    if not re.search(r"(?i)\.(ya?ml|json)$", name := str(source)):
        config = _like(name, given)
    else:
        settings, name = read_settings(source), Path(source).stem
        base = _like(str(settings.get("preset", PRESET)), given)
        config = base.updated(settings, source=source)
        changed = tuple(config.changes_from(base))
        if own := [key for key in changed if key.startswith((*BUDGET, "seed", "data."))]:
            cause = f"sets {own[0]}, which all rows must share."
            raise DiffosegError(cause, "Give it to the benchmark itself.", source)
    config = asked.applied_to(config)
    own_backbone = given.network.options.user_backbone if given else None
    return Method(name, config, own_backbone if config.network.backbone else None, changed)


def _like(preset: str, given: Model | None) -> Config:
    """The preset under the conditions of the given model, or else of the default preset."""
    config = preset_config(preset)
    conditions = preset_config(PRESET) if given is None else given.config
    shared: tuple[str, ...] = (*BUDGET, "data.")
    if given and all(issubclass(each.method, EncoderNetwork) for each in (config, conditions)):
        shared += (*_SHARED_WITH_ENCODER, SOURCE, DEPTH)
    taken = {key: value for key, value in conditions.flat().items() if key.startswith(shared)}
    if not config.train.freeze_stage1:
        # Such a method learns in Stage II, so its stages are its own.
        taken = {key: value for key, value in taken.items() if key not in _STAGES}
    return config.updated(taken)
