"""Everything about a model except its weights."""

from dataclasses import dataclass
from typing import Any

from diffoseg.config import ResolvedConfig
from diffoseg.data.profiles import DataProfile, profile_for
from diffoseg.transforms.position import position_channels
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

    @property
    def profile(self) -> DataProfile:
        return profile_for(self.lidc)


@dataclass(frozen=True)
class ModelSpec:
    """A model's settings, and the fingerprint that they were derived from."""

    config: ResolvedConfig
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
            "in_channels": self.fingerprint.channels + positions,
            "num_classes": self.num_classes,
            "num_raters": len(self.fingerprint.raters) if prompts else 0,
        }
