"""Bringing the records and settings of earlier formats up to date.

A new setting needs nothing here: a model that lacks it gets the default in its declaration. Nor
does one that a method no longer has, as long as another still does.
"""

from copy import copy
from typing import Any

from pydantic import BaseModel

from diffoseg.bundle.patients import Patients
from diffoseg.config import Config
from diffoseg.utils.settings import AUTO, Overrides

FORMAT = 5

# By format: the settings that it added, with the values that describe the models before it.
_ADDED: dict[int, dict[str, dict[str, Any]]] = {
    2: {"network": {"spotter": False}, "prompts": {"given": False}},
    3: {"train": {"miss_weight": 0}},
    4: {
        "network": {"latent": "global", "field_rho": 1, "field_sigma": 16},
        "diffusion": {"sampler": "single"},
        "train": {"foreground_share": 0.7, "first_patch_size": None},
    },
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
    if version not in range(1, FORMAT):
        return config
    try:
        config = {name: copy(section) for name, section in config.items()}
        for later in range(int(version) + 1, FORMAT):
            for section, added in _ADDED[later].items():
                config[section] = config.get(section, {}) | added
        # The one sampler leaves the denoiser out of a best mask, which changes these models' masks.
        if (
            config["diffusion"].pop("sampler", None) == "single"
            and config["network"]["kind"] == "fast"
        ):
            config["diffusion"]["denoise_votes"] = config["network"]["latent"] != "local"
    except (AttributeError, KeyError, TypeError):
        pass
    return config


def as_started(config: Config, stored: Overrides) -> Config:
    """For a benchmark's row that goes on from the `stored` settings, by their dotted keys."""
    if "train.foreground_share" in stored:  # Format 4 added it.
        return config
    asked = config.flat()
    return config.updated({k: v for k, v in _FORMER_DEFAULTS.items() if asked.get(k) == AUTO})
