"""The shipped bundle that has no weights: what is known of its model without the data."""

from typing import Any

from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import preset_config
from diffoseg.config.dataset import DatasetFingerprint
from diffoseg.data.layouts import npc

PRESET = "npc"


def npc_spec() -> ModelSpec:
    """What only the data can tell is None. A test trains on that layout, and compares the rest."""
    config = preset_config(PRESET)
    expected = {
        "consensus.law": "single",
        "prompts.given": True,
        "train": {"patch_size": config.input.size, "miss_weight": 7},
        "diffusion.lowest_level": 0.01,
    }
    resolved = config.updated(expected).without_data()
    unknown = resolved.diffusion.model_copy(update={"lowest_level": None, "steps": None})
    known = {"channels": len(npc.CHANNELS), "raters": npc.RATERS, "labels": (0, 1)}
    fingerprint: dict[str, Any] = dict.fromkeys(DatasetFingerprint.model_fields)
    fingerprint |= known | {"physical": True, "smallest_peak": 0}
    return ModelSpec(
        resolved.model_copy(update={"diffusion": unknown}),
        DatasetFingerprint.model_construct(**fingerprint),
    )
