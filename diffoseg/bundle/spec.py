"""Everything about a model except its weights."""

from dataclasses import dataclass
from typing import Any

from diffoseg.config import Config, derived
from diffoseg.diffusion.schedules import CosineSchedule, GeometricSchedule, Schedule
from diffoseg.networks.paper import TIMESTEPS
from diffoseg.utils.settings import Settings


class DatasetFingerprint(Settings):
    """What the training data was like.

    Attributes:
        raters: The panel, in the order of the prompts.
        labels: The user's label value for each class.
        intensities: The lowest and highest stored intensity.
        smallest_peak: The least that any image's largest absolute intensity was.
        spacing: The median pixel size along the model's axes, assumed for input that states none.
        physical: Whether that size is in millimetres.
        largest_shape: The largest image along the model's axes.
    """

    layout: str
    lidc: bool
    channels: int
    raters: tuple[str, ...]
    labels: tuple[int, ...]
    intensities: tuple[float, float]
    smallest_peak: float
    spacing: tuple[float, ...]
    physical: bool
    largest_shape: tuple[int, ...]


@dataclass(frozen=True)
class ModelSpec:
    """A config with nothing left on `auto`, and the facts that it was derived from."""

    config: Config
    fingerprint: DatasetFingerprint

    @property
    def dims(self) -> int:
        return self.config.input.spatial_dims

    @property
    def num_classes(self) -> int:
        return len(self.fingerprint.labels)

    @property
    def schedule(self) -> Schedule:
        if self.config.diffusion.schedule == "cosine":
            return CosineSchedule(TIMESTEPS)
        settings = self.config.diffusion
        return GeometricSchedule(derived(settings.lowest_level), settings.first_level or 0)

    def network_arguments(self, *, prompts: bool) -> dict[str, Any]:
        """The arguments of `build_network`."""
        position_channels = {"none": 0, "centre": 1, "axes": self.dims}
        return {
            **self.config.network.model_dump(),
            **(self.config.prompts.model_dump() if prompts else {}),
            "spatial_dims": self.dims,
            "in_channels": self.fingerprint.channels
            + position_channels[self.config.input.position],
            "num_classes": self.num_classes,
            "num_raters": len(self.fingerprint.raters) if prompts else 0,
        }
