"""The shipped bundle that has no weights: what is known of its model without the data."""

from typing import Any

from diffoseg.bundle.spec import DatasetFingerprint, ModelSpec
from diffoseg.config import ResolvedConfig, preset_config
from diffoseg.data.layouts import npc

PRESET = "npc"


def npc_spec() -> ModelSpec:
    """What only the data can tell is None. A test trains on that layout, and compares the rest."""
    config = preset_config(PRESET)
    expected = {
        "input.window": None,
        "consensus.law": "single",
        "network": {
            "spotter": False,
            "latent": "global",
            "field_rho": 1,
            "loss_weight": None,
            "field_sigma": 16,
        },
        "prompts": {"conditioning": "block", "given": True},
        "train": {
            "patch_size": config.input.size,
            "first_patch_size": None,
            "batch_size": 1,
            "noisy_draws": 2,
            "miss_weight": 7,
            "foreground_share": 0.7,
        },
        "diffusion": {"lowest_level": 0.01, "steps": 1},
    }
    resolved = ResolvedConfig.of(config.updated(expected))
    unknown = resolved.diffusion.model_copy(update={"lowest_level": None, "steps": None})
    known = {"channels": len(npc.CHANNELS), "raters": npc.RATERS, "labels": (0, 1)}
    fingerprint: dict[str, Any] = dict.fromkeys(DatasetFingerprint.model_fields)
    fingerprint |= known | {"physical": True, "smallest_peak": 0}
    return ModelSpec(
        resolved.model_copy(update={"diffusion": unknown}),
        DatasetFingerprint.model_construct(**fingerprint),
    )
