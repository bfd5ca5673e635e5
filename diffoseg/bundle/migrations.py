"""Bringing the records and settings of earlier formats up to date.

A new setting needs nothing here: a model that lacks it gets the default in its declaration. Nor
does one that a method no longer has, as long as another still does.
"""

from typing import Any

from pydantic import BaseModel

from diffoseg.bundle.patients import Patients
from diffoseg.config import Config
from diffoseg.utils.settings import AUTO, Overrides

FORMAT = 5

# Settings that formats 2 to 4 added, with the values that describe the runs before them.
_BEFORE: dict[str, dict[str, Any]] = {
    "network": {"spotter": False, "latent": "global", "field_rho": 1, "field_sigma": 16},
    "prompts": {"given": False},
    "diffusion": {"sampler": "single"},
    "train": {"miss_weight": 0, "foreground_share": 0.7, "first_patch_size": None},
}
# The values that a study had for these before they came from the data.
_FORMER_DEFAULTS = {
    "input.size": None,
    "consensus.law": "subset",
    "network.latent": "global",
    "train.miss_weight": 7.0,
    "train.noisy_draws": 2,
}


class _ClearIds(BaseModel):
    """How formats 1 to 4 list their patients."""

    split: dict[str, list[str]]
    training_patients: list[str]


def upgraded_record(content: Any) -> Any:
    if not isinstance(content, dict) or content.get("format") not in range(1, FORMAT):
        return content
    ids = _ClearIds.model_validate(content)
    dropped = (*_ClearIds.model_fields, "trained_on")
    return {key: value for key, value in content.items() if key not in dropped} | {
        "format": FORMAT,
        "config": upgraded_config(content.get("config"), content["format"]),
        "patients": Patients.in_clear(ids.split, ids.training_patients),
    }


def upgraded_config(config: Any, version: Any) -> Any:
    """A config stored in format `version`, as today's. A damaged one is left for validation."""
    if not isinstance(config, dict) or version not in range(1, FORMAT):
        return config
    if not all(isinstance(config.get(name, {}), dict) for name in _BEFORE):
        return config
    config = config | {name: before | config.get(name, {}) for name, before in _BEFORE.items()}
    network, diffusion = config["network"], config["diffusion"]
    # Standard windows, and a best mask without the denoiser, would change these models' masks.
    if diffusion.pop("sampler") == "single" and network.get("kind") == "fast":
        diffusion["fitted_windows"] = network["latent"] != "local"
    return config


def as_started(config: Config, stored: Overrides) -> Config:
    """For a benchmark's row that goes on from the `stored` settings, by their dotted keys."""
    if "train.foreground_share" in stored:  # Format 4 added it.
        return config
    asked = config.flat()
    return config.updated({k: v for k, v in _FORMER_DEFAULTS.items() if asked.get(k) == AUTO})
