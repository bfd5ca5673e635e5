"""From stored intensities to the scale that the network sees."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from diffoseg.data.items import CENTRED_CROP, SOURCE
from diffoseg.transforms.base import Keys, TensorTransform
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import checked_arguments

Normalisation = Literal["8-bit", "ct", "mr"]

# How far an image may stray from the training images before it is taken for another scale.
_RANGES_OUTSIDE = 3
_TIMES_FAINTER = 25
_TIMES_APART_MR = 100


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
    ) -> None:
        super().__init__(keys)
        check_window(normalisation, window)
        self.normalisation, self.window, self.scale_crops = normalisation, window, scale_crops
        self.trained_range, self.smallest_peak = trained_range, smallest_peak

    def apply(self, values: Tensor, meta: dict[str, Any]) -> Tensor:
        image = values.cpu().numpy()
        if self.scale_crops and meta.get(CENTRED_CROP):
            image = scale_slices(image)
        self._check(image, meta.get(SOURCE))
        image = np.array(image, dtype=np.float32, order="C")
        values = torch.from_numpy(image)
        if self.normalisation == "mr" or self.window is None:
            for channel in values:
                deviation, mean = torch.std_mean(channel, correction=0)
                channel.sub_(mean).div_(deviation.clamp_min(1e-12))
            return values
        low, high = self.window
        image.clip(low, high, out=image)
        image -= (low + high) / 2
        image /= (high - low) / 2
        return values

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
