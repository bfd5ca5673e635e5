"""What a benchmark is asked to compare: presets, files of settings, backbones and saved masks."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from diffoseg.config import Config, preset_config, read_settings
from diffoseg.data.listing import full_path
from diffoseg.evaluation.authorship import Origin
from diffoseg.evaluation.predictions import predicted_cases
from diffoseg.model import Model
from diffoseg.networks.backbones import BackboneFactory, stored_form
from diffoseg.utils.defaults import PRESET
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.names import case_id
from diffoseg.utils.settings import Overrides

# Applies the command's own settings and budget.
Asked = Callable[[Config], Config]

_BUDGET = ("train.minutes", "train.iterations")
_SHARED_WITH_ENCODER = ("input.", "augment.", "train.", "network.width", "network.backbone")
_STAGES = ("train.stage2_share", "train.freeze_stage1")


@dataclass(frozen=True)
class Entrant:
    """A row to train. `from_file` has the settings that its own file changes."""

    name: str
    config: Config
    backbone: BackboneFactory | None = None
    from_file: tuple[str, ...] = ()

    def changes(self) -> Overrides:
        """What differs from the preset. A run older than a default must not be asked for it."""
        return self.config.changes_from(preset_config(self.config.preset))


@dataclass(frozen=True)
class SavedMasks:
    """A row that some tool has predicted already."""

    name: str
    folder: Path

    @property
    def sampling(self) -> str:
        return Origin.of(next(iter(predicted_cases(self.folder).values()))).sampling


def from_preset(source: StrPath, given: Model | None, asked: Asked) -> Entrant:
    """`source` is a preset's name, or a file of settings that names the row."""
    changed: tuple[str, ...] = ()
    if not re.search(r"(?i)\.(ya?ml|json)$", name := str(source)):
        config = _like(name, given)
    else:
        settings, name = read_settings(source), Path(source).stem
        base = _like(str(settings.get("preset", PRESET)), given)
        config = base.updated(settings, source=source)
        shared = (*_BUDGET, "seed", "data.")
        changed = tuple(config.changes_from(base))
        if own := [key for key in changed if key.startswith(shared)]:
            cause = f"sets {own[0]}, which all rows must share."
            raise DiffosegError(cause, "Give it to the benchmark itself.", source)
    config = asked(config)
    own_backbone = given.network.options.user_backbone if given else None
    return Entrant(name, config, own_backbone if config.network.backbone else None, changed)


def from_backbone(
    name: str, backbone: BackboneFactory, given: Model | None, asked: Asked
) -> Entrant:
    stored, arguments = stored_form(backbone)
    settings = {"network": {"backbone": stored, "backbone_args": arguments}}
    return Entrant(name, asked(_like(PRESET, given)).updated(settings), backbone)


def saved_masks(masks: Mapping[str, StrPath] | Sequence[StrPath] | StrPath) -> list[SavedMasks]:
    if isinstance(masks, Mapping):
        return [SavedMasks(name, Path(folder)) for name, folder in masks.items()]
    folders = [masks] if isinstance(masks, str | PathLike) else masks
    return [SavedMasks(full_path(Path(folder)).name, Path(folder)) for folder in folders]


def folder_of(row: str) -> str:
    return case_id(row)


def check_names(names: Sequence[str]) -> None:
    folded = [name.casefold() for name in names]
    for name in names:
        if not name or folded.count(name.casefold()) > 1:
            raise DiffosegError(
                f"two rows would be called {name!r}." if name else "a row has no name.",
                "A row is named after its file or folder. Rename one.",
            )


def _like(preset: str, given: Model | None) -> Config:
    """The preset under the conditions of the given model, or else of `fast`."""
    config = preset_config(preset)
    conditions = preset_config(PRESET) if given is None else given.config
    shared: tuple[str, ...] = (*_BUDGET, "data.")
    if given is not None and "paper" not in (config.network.kind, conditions.network.kind):
        shared += _SHARED_WITH_ENCODER
    taken = {key: value for key, value in conditions.flat().items() if key.startswith(shared)}
    if not config.train.freeze_stage1 and config.network.kind != "paper":
        # Such a method learns in Stage II, so its stages are its own.
        taken = {k: v for k, v in taken.items() if k not in _STAGES}
    return config.updated(taken)
