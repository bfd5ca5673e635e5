"""The `input.` settings, which bring an image to the network, with their rules for `auto`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from diffoseg.config.dataset import DatasetFingerprint, DataSummary
from diffoseg.transforms.preprocessing import Normalisation, Position, check_window
from diffoseg.transforms.resampling import Resampled
from diffoseg.utils.boxes import round_up
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import AUTO, Section, SpatialDims, setting

# In pixels of the model's grid. Raters' outlines differ by more than a seventh of an object.
_THICKNESS = 7
_COMMON_SIDE = 96
# By number of spatial axes.
_LESION_SIDE = {2: 48, 3: 32}


def _normalisation(data: DataSummary, config: Any) -> str:
    low, high = data.fingerprint.intensities
    if data.centred_crops or (low >= 0 and 64 <= high <= 255):
        return "8-bit"
    air = np.median([case.minimum[0] for case in data.cases]) < -500
    return "ct" if air and data.fingerprint.channels == 1 else "mr"


def _window(data: DataSummary, config: Any) -> tuple[float, float] | None:
    if config.input.normalisation != "ct":
        return (0, 255) if config.input.normalisation == "8-bit" else None
    ranges = np.array([case.foreground_range[0] for case in data.cases if case.foreground_range])
    low, high = np.quantile(ranges[:, 0], 0.1), np.quantile(ranges[:, 1], 0.9)
    # The tissue next to the lesion has to show too.
    margin = max((high - low) / 4, 100)
    return round(low - margin), round(high + margin)


def _size(data: DataSummary, config: Any) -> tuple[int, ...] | None:
    """One size for pictures that are cropped to their object, and so vary in size as it does."""
    pictures = all(len(case.shape) == 2 and not case.physical for case in data.cases)
    if not pictures or data.many_objects or data.centred_crops or config.input.spacing != AUTO:
        return None
    sides, spans = np.log([max(case.shape) for case in data.marked]), np.log(data.extents.max(1))
    varied = np.ptp(np.quantile(sides, [0.1, 0.9])) > math.log(1.5)
    if not varied or (spans - sides).std() > 0.7 * spans.std():
        return None
    shape = np.median([case.shape for case in data.cases], axis=0)
    shape = shape * min(_COMMON_SIDE / shape.max(), 1)
    return tuple(round_up(round(side), 8) for side in shape)


def _spacing(data: DataSummary, config: Any) -> tuple[float, ...] | None:
    """The median pixel size, coarsened until a solid lesion fits in the network's view."""
    if data.centred_crops or config.input.size:
        return None
    fill = np.median([case.union_size for case in data.marked] / data.extents.prod(1))
    # A thin or scattered structure fills little of its box, and needs every pixel.
    solid = fill > 0.7 ** data.extents.shape[1]
    pixel = np.array(data.fingerprint.spacing)
    lesion = np.median(data.extents[:, -data.dims :] * pixel, axis=0)
    wanted = lesion.max() / _LESION_SIDE[data.dims]
    if data.many_objects:
        wanted = pixel[-2:].min() * np.median([c.thickness for c in data.marked]) / _THICKNESS
    if (solid or data.many_objects) and wanted > 1.25 * pixel.min():
        pixel = np.maximum(pixel, float(f"{wanted:.2g}"))
    return tuple(pixel.tolist())


def _position(data: DataSummary, config: Any) -> str:
    """`axes` where lesions keep to one side, as when only the left kidney is outlined."""
    if data.centred_crops:
        return "centre"
    sides = [
        [
            int(side.start > n / 2) - int(side.stop < n / 2)
            for side, n in zip(case.box[-2:], case.shape[-2:], strict=True)
        ]
        for case in data.cases
        if case.box
    ]
    return "axes" if len(sides) >= 8 and np.abs(np.mean(sides, 0)).max() >= 0.9 else "none"


class InputSettings(Section):
    """Masks always come back on the input's own grid."""

    spatial_dims: SpatialDims = setting(2, "2 trains on the slices of volumes, 3 on 3-D patches")
    normalisation: Normalisation = setting(
        ...,
        "`8-bit` within 0 to 255, `ct` if it reaches below -500, else `mr`: mean 0, deviation 1",
        auto=_normalisation,
    )
    window: tuple[float, float] | None = setting(
        None,
        "The intensities that are kept. For `ct`, the lesions' range with a margin",
        auto=_window,
        needs=("input.normalisation=ct or 8-bit", lambda c: c.input.normalisation != "mr"),
    )
    size: tuple[PositiveInt, ...] | None = setting(
        None, "Resize to this: about 96 for pictures cropped to their object", auto=_size
    )
    spacing: tuple[PositiveFloat, ...] | None = setting(
        None,
        "Or resample to this: the median, coarsened until a solid lesion spans 48 pixels",
        auto=_spacing,
        needs=("input.size=null", lambda c: c.input.size in (None, AUTO) or not c.input.spacing),
    )
    position: Position = setting(
        "none",
        "Extra channels: `centre` for LIDC, `axes` if lesions keep to one side, or `none`",
        auto=_position,
    )

    def check(self, config: Any) -> None:
        self.check_axes("input.spacing", self.spacing)
        self.check_axes("input.size", self.size)
        check_window(self.normalisation, self.window)

    def check_axes(self, key: str, value: Sequence[float] | None) -> None:
        if value is not None and len(value) != self.spatial_dims:
            raise DiffosegError(
                f"{key} is {list(value)}, but the model has {self.spatial_dims} spatial axes.",
                f"Give {self.spatial_dims} numbers, or change input.spatial_dims.",
            )

    def resampling(self, fingerprint: DatasetFingerprint) -> dict[str, Any]:
        """The arguments of `Resampled`."""
        usual = {"assumed_spacing": fingerprint.spacing, "physical": fingerprint.physical}
        return {"keys": "image", "spacing": self.spacing, "size": self.size, **usual}

    def zooms(self, data: DataSummary) -> np.ndarray:
        """(cases, axes): how much larger each case is on the model's grid."""
        shape_for = Resampled(**self.resampling(data.fingerprint)).shape_for
        shapes = [shape_for(c.shape, c.spacing if c.physical else None) for c in data.cases]
        return np.divide(shapes, [case.shape for case in data.cases])[:, -self.spatial_dims :]
