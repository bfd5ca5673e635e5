"""From the arguments of `train` to one config, in which every given setting acts."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from diffoseg.bundle.record import RECORD, Record, model_folder, read_record
from diffoseg.bundle.reopening import named_in
from diffoseg.config import Config, preset_config, read_settings
from diffoseg.data.dataset import Dataset
from diffoseg.utils.console import log
from diffoseg.utils.defaults import PRESET
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.settings import Overrides


class SharedSettings(dict[str, Any]):
    """Overrides that several runs share, so that one of them may have no use for some."""


@dataclass(frozen=True)
class GivenSettings:
    """What the caller said, with None for all that was left unsaid.

    Attributes:
        backbone: Its stored name and arguments.
        defaults: Settings that `overrides` may still change, such as a dataset's.
    """

    preset: str | None = None
    config: StrPath | None = None
    overrides: Overrides | None = None
    minutes: float | None = None
    iterations: int | None = None
    seed: int | None = None
    backbone: tuple[str, dict[str, Any]] | None = None
    defaults: Overrides | None = None

    def applied_to(self, base: Config | None) -> Config:
        """`base` or else the preset, then the config file, the overrides and the flags."""
        budgets = {"train.minutes": self.minutes, "train.iterations": self.iterations}
        if None not in budgets.values():
            raise DiffosegError("both minutes and iterations are given.", "Give one budget.")
        flags = budgets | {"seed": self.seed}
        layers = [
            (self._file_settings(), self.config),
            (self.defaults or {}, None),
            (self.overrides or {}, None),
            ({key: value for key, value in flags.items() if value is not None}, None),
        ]
        named = {str(settings["preset"]) for settings, _ in layers if "preset" in settings}
        named |= {self.preset} if self.preset else set()
        named |= {base.preset} if base else set()
        if len(named) > 1:
            raise DiffosegError(
                f"the presets {' and '.join(sorted(named))} are both in play.",
                "Name one. A run that continues another keeps that run's preset.",
            )
        config = base or preset_config(named.pop() if named else PRESET)
        for settings, source in layers:
            config = _with_one_budget(config, settings, source)
        if self.backbone is None:
            return config
        (name, arguments), network = self.backbone, config.network
        # Arguments that were set for another backbone do not carry over.
        earlier = network.backbone_args if network.backbone in (None, name) else {}
        return config.updated({"network": {"backbone": name, "backbone_args": earlier | arguments}})

    @property
    def named(self) -> set[str]:
        """The `data.` settings that the caller gave. Those copied from a run do not count."""
        in_file = self._file_settings() if self._has_file else None
        return named_in(in_file, self.defaults, self.overrides)

    def changes(self, base: Config | None) -> list[str]:
        """The keys to which the caller's own settings give a new value."""
        if isinstance(self.overrides, SharedSettings):
            return []
        asked = self.applied_to(base)
        plain = replace(self, overrides=None, config=None if self._has_file else self.config)
        before = replace(plain, preset=asked.preset).applied_to(base)
        return [key for key, value in asked.changes_from(before).items() if value != "auto"]

    @property
    def _has_file(self) -> bool:
        return self.config is not None and Path(self.config).is_file()

    def _file_settings(self) -> Overrides:
        if self.config is None:
            return {}
        # A file of settings may be called lidc too.
        run = Path(self.config) if Path(self.config).is_file() else model_folder(self.config)
        if (run / RECORD).is_file():
            return read_record(run).config.model_dump()
        return read_settings(self.config)


def _with_one_budget(config: Config, settings: Overrides, source: StrPath | None) -> Config:
    """Apply `settings`. A budget in them replaces the earlier one, whichever its unit."""
    budget = {"train.minutes": config.train.minutes, "train.iterations": config.train.iterations}
    config = config.updated(dict.fromkeys(budget)).updated(settings, source=source)
    if config.train.minutes is None and config.train.iterations is None:
        return config.updated(budget)
    if config.train.minutes is not None and config.train.iterations is not None:
        cause = "both train.minutes and train.iterations are set."
        raise DiffosegError(cause, "Give one budget.", source)
    return config


def turned_off(requested: Config, resolved: Config) -> dict[str, str]:
    """The parts that were asked for, and that the network or the data rules out."""
    asked, got = requested.flat(), resolved.flat()
    return {
        key: declared.only_with
        for key, declared in resolved.declarations()
        if declared.only_with and asked[key] is True and not got[key]
    }


def refuse_unused(given: Collection[str], unused: Mapping[str, str]) -> None:
    for key in given:
        if key in unused:
            cause = f"{key} would have no effect, because it needs {unused[key]}."
            raise DiffosegError(cause, f"Leave {key} out.")


def announce(requested: Config, record: Record, dataset: Dataset) -> None:
    fingerprint = record.facts
    sizes = ", ".join(f"{len(patients)} {name}" for name, patients in record.patients.split.items())
    log.info("Patients: %s. Raters: %s.", sizes, ", ".join(fingerprint.raters))
    classes = f"labels={list(fingerprint.labels)}"
    if dataset.structures:
        classes = f"structures={','.join(dataset.structures)}, as {len(fingerprint.labels)} classes"
    log.info("From the data: channels=%d, %s", fingerprint.channels, classes)
    resolved = record.config.flat()
    for key, value in requested.flat().items():
        if value == "auto" and resolved.get(key, "auto") != "auto":
            log.info("  %s=%s", key, json.dumps(resolved[key], separators=(",", ":")).strip('"'))
    log.info("--set changes any of these. The manual's page on settings gives the rule for each.")
    if absent := [rater for rater in dataset.raters if rater not in fingerprint.raters]:
        log.warning("no training case has a mask by %s, who gets no prompt.", ", ".join(absent))
    if not record.patients.split["val"]:
        log.warning("no patient is in the val split, so training cannot show validation GED.")
