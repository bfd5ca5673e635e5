"""Everything about a model except its weights."""

from dataclasses import dataclass
from typing import Any

from diffoseg.config import Config, preset_config
from diffoseg.config.dataset import DatasetFingerprint
from diffoseg.data.layouts import npc
from diffoseg.transforms.preprocessing import position_channels

NPC_PRESET = "npc"


@dataclass(frozen=True)
class ModelSpec:
    """A model's settings, and the fingerprint that they were derived from."""

    config: Config
    fingerprint: DatasetFingerprint

    @property
    def dims(self) -> int:
        return self.config.input.spatial_dims

    @property
    def num_classes(self) -> int:
        return len(self.fingerprint.labels)

    @property
    def largest_crop(self) -> tuple[int, ...] | None:
        """In plane, for a model that outlines only the lesion at the centre of a crop."""
        centred = self.config.input.position == "centre"
        return self.fingerprint.largest_shape[-2:] if centred else None

    def network_arguments(self, *, prompts: bool) -> dict[str, Any]:
        """The arguments of `build_network`."""
        positions = position_channels(self.config.input.position, self.dims)
        return {
            **self.config.network.model_dump(),
            **(self.config.prompts.model_dump() if prompts else {}),
            "spatial_dims": self.dims,
            "in_channels": self.fingerprint.channels + self.fingerprint.priors + positions,
            "num_classes": self.num_classes,
            "num_raters": len(self.fingerprint.raters) if prompts else 0,
        }


def npc_spec() -> ModelSpec:
    """Of the shipped bundle without weights. What only the data can tell is None."""
    config = preset_config(NPC_PRESET)
    expected = {
        "consensus.law": "single",
        "network": {"stem_layers": 2, "field_sigma": 6, "edits": "drop"},
        "prompts.given": True,
        "train": {"patch_size": config.input.size, "miss_weight": 7, "denoiser_share": 0.15},
        "diffusion.lowest_level": 0.5,
    }
    resolved = config.updated(expected).without_data()
    unknown = resolved.diffusion.model_copy(update={"lowest_level": None, "steps": None})
    known = {"channels": len(npc.CHANNELS), "raters": npc.RATERS, "labels": (0, 1)}
    fingerprint: dict[str, Any] = dict.fromkeys(DatasetFingerprint.model_fields)
    fingerprint |= known | {"physical": True, "smallest_peak": 0, "priors": 0}
    return ModelSpec(
        resolved.model_copy(update={"diffusion": unknown}),
        DatasetFingerprint.model_construct(**fingerprint),
    )
