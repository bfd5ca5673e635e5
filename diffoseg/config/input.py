"""The `input.` settings, which bring an image to the network, with their rules for `auto`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from diffoseg.config.dataset import DatasetFingerprint, DataSummary
from diffoseg.networks.base import PredictsVote
from diffoseg.networks.baselines import VotingNetwork
from diffoseg.transforms.preprocessing import Normalisation, Position, Window, check_window
from diffoseg.transforms.resampling import Resampled
from diffoseg.utils.boxes import round_up
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import AUTO, Section, SpatialDims, setting

# In pixels of the model's grid. Raters' outlines differ by more than a seventh of an object.
_THICKNESS = 7
_COMMON_SIDE = 96
_MOST_PIXELS_FOR_VIEWS = 768**2
_AIR = -500
_LEAST_SEEN = 0.04
# The least that the brightest pixel of 8-bit images is.
_DIMMEST = 64
# By number of spatial axes.
_LESION_SIDE = {2: 48, 3: 32}


def _channel_windows(data: DataSummary, config: Any) -> tuple[Window | None, ...] | None:
    """Only where one rule for all channels would flatten some, or lose their units."""
    if data.fingerprint.channels == 1 or data.centred_crops:
        return None
    if (config.input.normalisation, config.input.window) != (AUTO, AUTO):
        return None
    lows = np.array([case.minimum for case in data.cases])
    highs = np.max([case.maximum for case in data.cases], 0)
    is_8_bit, windows = _normalisation(data, config) == "8-bit", list[Window | None]()
    for channel, (low, high) in enumerate(zip(lows.min(0), highs, strict=True)):
        if low >= 0 and 0.25 <= high <= 1 < highs.max():  # A probability.
            windows.append((0, 1))
        elif is_8_bit:
            windows.append((0, float(high) if 0 < high < _DIMMEST else 255))
        else:
            is_ct = np.median(lows[:, channel]) < _AIR
            windows.append(_ct_window(data, channel) if is_ct else None)
    return None if set(windows) in ({None}, {(0, 255)}) else tuple(windows)


def _normalisation(data: DataSummary, config: Any) -> str:
    low, high = data.fingerprint.intensities
    if data.centred_crops or (low >= 0 and _DIMMEST <= high <= 255):
        return "8-bit"
    air = np.median([case.minimum[0] for case in data.cases]) < _AIR
    return "ct" if air and data.fingerprint.channels == 1 else "mr"


def _window(data: DataSummary, config: Any) -> tuple[float, float] | None:
    if config.input.normalisation != "ct":
        return (0, 255) if config.input.normalisation == "8-bit" else None
    return _ct_window(data, 0)


def _ct_window(data: DataSummary, channel: int) -> Window:
    ranges = np.array([c.foreground_range[channel] for c in data.cases if c.foreground_range])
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
    if by_object := data.many_objects or data.several_objects:
        side = _THICKNESS if data.many_objects else _LESION_SIDE[data.dims]
        wanted = pixel[-2:].min() * np.median([c.thickness for c in data.marked]) / side
    if (solid or by_object) and wanted > 1.25 * pixel.min():
        pixel = np.maximum(pixel, float(f"{wanted:.2g}"))
    return tuple(pixel.tolist())


def _position(data: DataSummary, config: Any) -> str:
    """`axes` where lesions keep to one side of the image, or one structure of another."""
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
    one_side = len(sides) >= 8 and np.abs(np.mean(sides, 0)).max() >= 0.9
    return "axes" if one_side or data.paired else "none"


def has_vote(config: Any) -> bool:
    return issubclass(config.method, PredictsVote)


def has_views(config: Any) -> bool:
    # Whether a mean of features suits a user's own method is not known.
    suits = has_vote(config) or issubclass(config.method, VotingNetwork)
    return suits and config.augment.flips and config.augment.turns


def _views(data: DataSummary, config: Any) -> bool:
    """They take eight passes of the encoder."""
    if any(len(case.shape) > 2 for case in data.cases):
        return False
    pixels = (config.input.zooms(data) * [case.shape for case in data.cases]).prod(1).max()
    symmetric = config.input.position != "axes" and not data.paired
    return bool(has_views(config) and symmetric and pixels <= _MOST_PIXELS_FOR_VIEWS)


def _one_rule(config: Any) -> bool:
    return config.input.channel_windows in (None, AUTO)


class InputSettings(Section):
    """Masks always come back on the input's own grid."""

    spatial_dims: SpatialDims = setting(2, "2 trains on the slices of volumes, 3 on 3-D patches")
    channel_windows: tuple[Window | None, ...] | None = setting(
        None,
        "In place of the next two, where channels differ in kind. A `null` one is as for `mr`",
        auto=_channel_windows,
    )
    normalisation: Normalisation = setting(
        ...,
        "`8-bit` within 0 to 255, `ct` if it reaches below -500, else `mr`: mean 0, deviation 1",
        auto=_normalisation,
        needs=("input.channel_windows=null", _one_rule),
    )
    window: tuple[float, float] | None = setting(
        None,
        "The intensities that are kept. For `ct`, the lesions' range with a margin",
        auto=_window,
        needs=(
            "input.normalisation=ct or 8-bit, and input.channel_windows=null",
            lambda c: c.input.normalisation != "mr" and _one_rule(c),
        ),
    )
    size: tuple[PositiveInt, ...] | None = setting(
        None, "Resize to this: about 96 for pictures cropped to their object", auto=_size
    )
    spacing: tuple[PositiveFloat, ...] | None = setting(
        None,
        "Or resample to this: the median, coarsened until a lesion spans 48 pixels, or 7 if many",
        auto=_spacing,
        needs=("input.size=null", lambda c: c.input.size in (None, AUTO) or not c.input.spacing),
    )
    position: Position = setting(
        "none",
        "Extra channels: `centre` for LIDC, `axes` if a structure keeps to one side, or `none`",
        auto=_position,
    )
    views: bool = setting(
        False,
        "Sample from the mean features of eight flips and turns: on for 2-D images up to 768 x 768",
        auto=_views,
        needs=("a method that learns a vote, augment.flips and augment.turns", has_views),
    )

    def check(self, config: Any) -> None:
        self.check_axes("input.spacing", self.spacing)
        self.check_axes("input.size", self.size)
        check_window(self.normalisation, self.window)

    def shows(self, data: DataSummary) -> bool:
        """A window that was set for other data can leave nothing of these images."""
        in_use = self.normalisation != "mr" and self.channel_windows in (None, AUTO)
        if not (in_use and isinstance(self.window, tuple)):
            return True
        (low, high), (least, most) = self.window, data.fingerprint.intensities
        if self.window == (0, 255) and (least < _AIR or most > 4 * high):
            return False
        return min(high, most) - max(low, least) > _LEAST_SEEN * (high - low)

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

    def lesion_sides(self, data: DataSummary) -> np.ndarray:
        """(marked cases, axes): of each lesion's box, on the model's grid."""
        is_marked = [case.box is not None for case in data.cases]
        return data.extents[:, -self.spatial_dims :] * self.zooms(data)[is_marked]

    def zooms(self, data: DataSummary) -> np.ndarray:
        """(cases, axes): how much larger each case is on the model's grid."""
        shape_for = Resampled(**self.resampling(data.fingerprint)).shape_for
        shapes = [shape_for(c.shape, c.spacing if c.physical else None) for c in data.cases]
        return np.divide(shapes, [case.shape for case in data.cases])[:, -self.spatial_dims :]
