"""Bringing the configs of earlier formats up to date."""

from typing import Any

FORMAT = 4

# By format: the settings that it added, with the values that describe the models before it.
_ADDED: dict[int, dict[str, dict[str, Any]]] = {
    2: {"network": {"spotter": False}, "prompts": {"given": False}},
    3: {"train": {"miss_weight": 0}},
    4: {
        "network": {"backbone": None, "backbone_args": {}, "loss_weight": None}
        | {"latent": "global", "field_rho": 1, "field_sigma": 16},
        "diffusion": {"sampler": "single"},
        "train": {"foreground_share": 0.7, "first_patch_size": None},
    },
}


def upgraded_config(config: Any, version: Any) -> Any:
    """A config stored in format `version`, as today's. A damaged one is left for validation."""
    if not isinstance(config, dict) or version not in range(1, FORMAT):
        return config
    config = dict(config)
    for later in range(int(version) + 1, FORMAT + 1):
        for section, added in _ADDED[later].items():
            if isinstance(stored := config.get(section, {}), dict):
                config[section] = stored | added
    return config
