"""From a case's files to a network's input: reading, checking, intensities and positions."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any, Literal

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from pydantic import PositiveInt
from torch import Tensor

from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.items import CENTRED_CROP, SOURCE, case_item, image_item, with_meta
from diffoseg.data.opening import open_data, open_inputs
from diffoseg.data.options import data_options
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.settings import Overrides, SpatialDims, checked_arguments

Keys = str | tuple[str, ...]
Normalisation = Literal["8-bit", "ct", "mr"]
Window = tuple[float, float]
Position = Literal["none", "centre", "axes"]

# How far an image may stray from the training images before it is taken for another scale.
_RANGES_OUTSIDE = 3
_TIMES_FAINTER = 25
_TIMES_APART_MR = 100
_CENTRE_REACH = 12
_SUREST = 6


class TensorTransform(MapTransform):
    """Works on each key's plain tensor, which is several times quicker than on a MetaTensor."""

    @abstractmethod
    def apply(self, values: Tensor, meta: dict[str, Any]) -> Tensor:
        """The new (C, *S) values. `meta` is a copy that goes with new values: change it freely."""

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item = dict(data)
        for key in self.key_iterator(item):
            old = item[key] if isinstance(item[key], MetaTensor) else MetaTensor(item[key])
            meta, plain = dict(old.meta), old.as_subclass(torch.Tensor)
            values = self.apply(plain, meta)
            item[key] = old if values is plain else with_meta(values, meta, old)
        return item


class LoadCased(MapTransform):
    """Replace the path of one case, such as its folder, or a `Case`, by its tensors.

    Adds "image", (C, *S) float32 with the file's intensities, "raters", (M, *S) int8 classes
    with -1 throughout for a rater who did not read the case, "id" and "patient".

    Args:
        keys: The one key that holds the case.
        raters: The names to stack, in order. By default those of the case, so give them where
            cases differ in their raters.
        labels: The label value of each class, from 0. By default labels are kept as they are.
        overrides: Reader settings, such as `{"data.task": 1}`.
        image_only: Read no masks, so that the path may be that of one image or DICOM series.

    Example:
        >>> from diffoseg.transforms import LoadCased
        >>> LoadCased()({"case": "diffoseg-demo/phantoms/phantom0000"})["raters"].shape
        torch.Size([4, 32, 32])
    """

    def __init__(
        self,
        keys: KeysCollection = "case",
        *,
        raters: Sequence[str] | None = None,
        labels: Sequence[int] | None = None,
        overrides: Overrides | None = None,
        image_only: bool = False,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        if len(self.keys) != 1:
            raise DiffosegError(
                f"LoadCased was given {len(self.keys)} keys.", "Give the one that holds the case."
            )
        if image_only and (raters or labels):
            raise DiffosegError("image_only reads no masks.", "Leave raters and labels out.")
        self.raters, self.labels, self.image_only = raters, labels, image_only
        self.options = data_options(overrides)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item: dict[Any, Any] = dict(data)
        for key in self.key_iterator(data):
            source = item.pop(key)
            if isinstance(source, MetaTensor):
                item["image"] = source
            elif self.image_only:
                item |= image_item(self._read(source))
            else:
                item |= case_item(self._read(source), self.raters, self.labels)
        return item

    def _read(self, source: Case | CaseFiles | StrPath) -> Case:
        if isinstance(source, Case):
            return source
        if isinstance(source, CaseFiles):
            return source.load()
        if self.image_only:
            entries = open_inputs(source, self.options)
        else:
            entries = open_data(source, self.options).entries
        if len(entries) > 1:
            raise DiffosegError(
                f"holds {len(entries)} cases, but LoadCased reads one.",
                "Give one case's folder, or use MultiRaterDataset.",
                source,
            )
        return entries[0].load()


class CheckImaged(TensorTransform):
    """Refuse an image with other channels or fewer axes than the model's.

    Args:
        largest_crop: For a model of crops centred on a lesion: refuse files larger in plane.

    Example:
        >>> import torch
        >>> from diffoseg.transforms import CheckImaged
        >>> CheckImaged("image", channels=1, spatial_dims=2)({"image": torch.zeros(3, 8, 8)})
        Traceback (most recent call last):
        diffoseg.utils.errors.DiffosegError: the image has 3 channel(s), but the model takes 1...
    """

    @checked_arguments
    def __init__(
        self,
        keys: Keys,
        channels: PositiveInt,
        spatial_dims: PositiveInt,
        largest_crop: tuple[PositiveInt, PositiveInt] | None = None,
    ) -> None:
        super().__init__(keys)
        self.channels, self.spatial_dims, self.largest_crop = channels, spatial_dims, largest_crop

    def apply(self, values: Tensor, meta: dict[str, Any]) -> Tensor:
        shape, path = values.shape, meta.get(SOURCE)
        if path and self.largest_crop and exceeds(shape, self.largest_crop):
            raise DiffosegError(
                f"the image is {shape[-2]} x {shape[-1]} in plane, but the model was trained on "
                f"{self.largest_crop[0]} x {self.largest_crop[1]} crops and outlines only the "
                "lesion at their centre.",
                "Point at the lesion with `diffoseg predict --at X,Y,Z`, in LPS millimetres, "
                "or give it a crop of at most that size, centred on the lesion.",
                path,
            )
        if shape[0] != self.channels:
            raise DiffosegError(
                f"the image has {shape[0]} channel(s), but the model takes {self.channels}.",
                "Give it the channels that it was trained on, in the same order.",
                path,
            )
        if len(shape) - 1 < self.spatial_dims:
            fix = "Give it a volume, or use a 2-D model."
            raise DiffosegError("the image is 2-D, but the model is 3-D.", fix, path)
        return values


def exceeds(shape: Sequence[int], crop: Sequence[int]) -> bool:
    return shape[-2] > crop[0] or shape[-1] > crop[1]


def scale_slices(image: np.ndarray) -> np.ndarray:
    """Each slice from its own minimum to its own maximum, as 0 to 255."""
    values = image.astype(np.float32)
    values -= values.min((-2, -1), keepdims=True)
    values *= 255 / np.maximum(values.max((-2, -1), keepdims=True), 1e-12)
    return values


def check_window(normalisation: str, window: tuple[float, float] | None) -> None:
    if normalisation != "mr" and (window is None or window[0] >= window[1]):
        raise DiffosegError(f"input.window is {window}.", "Give [low, high], with low below high.")


class NormaliseIntensityd(TensorTransform):
    """`window` as -1 to 1, or for "mr" each channel at mean 0 and deviation 1.

    Args:
        trained_range: The training images' lowest and highest intensity. An image that is
            clearly on another scale is refused. None accepts any.
        smallest_peak: The least that any training image's largest absolute intensity was.
        scale_crops: First scale each slice of a centred crop from its own extremes to 0 to 255.
        channel_windows: One for each channel, in place of `window`. None is as for "mr".

    Example:
        >>> import torch
        >>> from diffoseg.transforms import NormaliseIntensityd
        >>> normalise = NormaliseIntensityd("image", "ct", window=(-100, 100))
        >>> normalise({"image": torch.tensor([[[-1000, 50]]])})["image"].tolist()
        [[[-1.0, 0.5]]]
    """

    @checked_arguments
    def __init__(
        self,
        keys: Keys,
        normalisation: Normalisation,
        window: tuple[float, float] | None = None,
        *,
        trained_range: tuple[float, float] | None = None,
        smallest_peak: float = 0,
        scale_crops: bool = False,
        channel_windows: tuple[Window | None, ...] | None = None,
    ) -> None:
        super().__init__(keys)
        if channel_windows is None:
            check_window(normalisation, window)
        elif window is not None:
            raise DiffosegError("both window and channel_windows are given.", "Leave window out.")
        for own in filter(None, channel_windows or ()):
            check_window("ct", own)
        self.channel_windows = channel_windows
        self.normalisation, self.window, self.scale_crops = normalisation, window, scale_crops
        self.trained_range, self.smallest_peak = trained_range, smallest_peak

    def apply(self, values: Tensor, meta: dict[str, Any]) -> Tensor:
        image = values.cpu().numpy()
        if self.scale_crops and meta.get(CENTRED_CROP):
            image = scale_slices(image)
        self._check(image, meta.get(SOURCE))
        image = np.array(image, dtype=np.float32, order="C")
        shared = None if self.normalisation == "mr" else self.window
        self._check_channels(image, meta.get(SOURCE))
        for channel, window in zip(image, self.channel_windows or repeat(shared), strict=False):
            if window is None:
                deviation, mean = torch.std_mean(own := torch.from_numpy(channel), correction=0)
                own.sub_(mean).div_(deviation.clamp_min(1e-12))
            else:
                low, high = window
                channel.clip(low, high, out=channel)
                channel -= (low + high) / 2
                channel /= (high - low) / 2
        return torch.from_numpy(image)

    def _check_channels(self, image: np.ndarray, path: str | None) -> None:
        """Channels in another order, or a probability saved as bytes, would just be clipped."""
        if self.channel_windows is None:
            return
        if len(self.channel_windows) != len(image):
            cause = f"input.channel_windows does not have one for each of {len(image)} channel(s)."
            raise DiffosegError(cause, "Give one [low, high] or null for each.", path)
        for number, (own, window) in enumerate(zip(image, self.channel_windows, strict=True), 1):
            low, high = float(own.min()), float(own.max())
            if window == (0, 1) and max(-low, high) > 1 + _RANGES_OUTSIDE:
                raise DiffosegError(
                    f"channel {number} runs from {low:.4g} to {high:.4g}, but the model takes "
                    "0 to 1 there.",
                    "Give the channels in the order and on the scales of the training files.",
                    path,
                )

    def _check(self, image: np.ndarray, path: str | None) -> None:
        low, high = float(image.min()), float(image.max())
        if not np.isfinite([low, high]).all():
            raise DiffosegError(
                "the image holds NaN or infinite values.", "Replace them with finite ones.", path
            )
        if self.trained_range and self._on_another_scale(image, low, high, *self.trained_range):
            fix = "Pass the image with intensities as the training files store them."
            if self.scale_crops:
                fix = (
                    "Scale each slice from its minimum to its maximum as 0 to 255. For files that "
                    "are crops centred on a nodule, --set data.lidc=true does that."
                )
            raise DiffosegError(
                f"the intensities run from {low:.4g} to {high:.4g}, but the model was trained on "
                f"{self.trained_range[0]:.4g} to {self.trained_range[1]:.4g}.",
                fix,
                path,
            )

    def _on_another_scale(
        self, image: np.ndarray, low: float, high: float, trained_low: float, trained_high: float
    ) -> bool:
        peak = max(-low, high)
        faintness = self.smallest_peak / peak if low < high else 0
        if self.normalisation == "mr":
            # Scanners differ widely and each image is standardised, so only a gross change counts.
            return max(faintness, peak / max(-trained_low, trained_high, 1e-12)) > _TIMES_APART_MR
        if self.normalisation == "ct" and trained_low < 0 <= low and high >= 255:
            return True  # 8-bit, or stored values without the intercept
        if trained_low <= low and high <= trained_high:
            return faintness > _TIMES_FAINTER
        span = trained_high - trained_low
        median = np.median(image.flat[:: 1 + image.size // 10_000])
        return bool(
            faintness > _TIMES_FAINTER
            or max(trained_low - low, high - trained_high) > _RANGES_OUTSIDE * span
            or max(trained_low - median, median - trained_high) > span / 10
        )


class AddPriord(MapTransform):
    """Append the log odds of the item's "prior", which is another model's probabilities.

    Example:
        >>> import torch
        >>> from diffoseg.transforms import AddPriord
        >>> item = {"image": torch.ones(1, 1, 2), "prior": torch.tensor([[[0.5, 1]]])}
        >>> AddPriord("image", channels=1)(item)["image"].tolist()
        [[[1.0, 1.0]], [[0.0, 2.0]]]
    """

    @checked_arguments
    def __init__(self, keys: Keys, channels: PositiveInt) -> None:
        super().__init__(keys)
        self.channels = channels

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item = dict(data)
        for key in self.key_iterator(item):
            image = item[key] if isinstance(item[key], MetaTensor) else MetaTensor(item[key])
            prior = torch.as_tensor(item.get("prior", ())).as_subclass(Tensor).float()
            wanted = (self.channels, *image.shape[1:])
            if prior.shape != wanted or not 0 <= prior.min() <= prior.max() <= 1:
                raise DiffosegError(
                    f"the model needs a prior of the shape {wanted}, with values from 0 to 1.",
                    "Name its files with data.prior, or pass prior= beside the images.",
                    image.meta.get(SOURCE),
                )
            # A confident model's doubt shows only in the log odds.
            odds = prior.logit().clamp(-_SUREST, _SUREST) * (2 / _SUREST)
            item[key] = with_meta(
                torch.cat([image.as_subclass(Tensor), odds]), dict(image.meta), image
            )
        return item


def position_channels(position: Position, spatial_dims: int) -> int:
    return {"none": 0, "centre": 1, "axes": spatial_dims}[position]


def pixel_indices(size: Sequence[int], device: torch.device | None = None) -> Tensor:
    """(axes, *size)."""
    axes = [torch.arange(length, dtype=torch.float32, device=device) for length in size]
    return torch.stack(torch.meshgrid(axes, indexing="ij"))


def position_maps(offsets: Tensor, lengths: Tensor, position: Position) -> Tensor:
    """(B, channels, *S), from each pixel's (B, axes, *S) offsets from its image's centre.

    Args:
        lengths: (B, axes), the images' sizes.
    """
    if position == "none":
        return offsets[:, :0]
    if position == "axes":
        return 4 * offsets / lengths.view(*lengths.shape, *[1] * lengths.shape[1])
    # Fading out makes any distance look alike, so the image may have any size.
    return 2 * torch.exp(-torch.hypot(offsets[:, -2:-1], offsets[:, -1:]) / _CENTRE_REACH)


def _image_maps(size: tuple[int, ...], position: Position) -> Tensor:
    lengths = torch.tensor([size])
    offsets = pixel_indices(size) - ((lengths - 1) / 2).view(1, -1, *[1] * len(size))
    return position_maps(offsets, lengths, position)[0]


# A data set's slices mostly share a size. A volume's maps are too large to keep.
_slice_maps = lru_cache(maxsize=1)(_image_maps)


class AddPositiond(TensorTransform):
    """Append the closeness to the image's "centre", or a coordinate for each of its "axes".

    Example:
        >>> import torch
        >>> from diffoseg.transforms import AddPositiond
        >>> AddPositiond("image", "axes", 2)({"image": torch.zeros(1, 8, 8)})["image"].shape
        torch.Size([3, 8, 8])
    """

    @checked_arguments
    def __init__(self, keys: Keys, position: Position, spatial_dims: SpatialDims) -> None:
        super().__init__(keys)
        self.position, self.spatial_dims = position, spatial_dims

    def apply(self, values: Tensor, meta: dict[str, Any]) -> Tensor:
        size = tuple(values.shape[-self.spatial_dims :])
        maps = (_slice_maps if len(size) == 2 else _image_maps)(size, self.position)
        if values.ndim > maps.ndim:
            maps = maps.unsqueeze(1).expand(-1, values.shape[1], -1, -1)
        if values.is_cpu and not values.requires_grad:  # NumPy is quicker at it for one slice.
            return torch.from_numpy(np.concatenate([values.float().numpy(), maps.numpy()]))
        return torch.cat([values.float(), maps.to(values.device)])
