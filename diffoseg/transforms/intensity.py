"""From stored intensities to the scale that the network sees."""

import numpy as np
import torch
from torch import Tensor

from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import InputSettings, derived
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath

# How far an image may stray from the training images before it is taken for another scale.
_RANGES_OUTSIDE = 3
_TIMES_FAINTER = 25
_TIMES_APART_MR = 100


def on_lidc_scale(image: np.ndarray) -> np.ndarray:
    """Each slice from its own minimum to its own maximum as 0 to 255, as LIDC's PNG crops are."""
    values = image.astype(np.float32)
    values -= values.min((-2, -1), keepdims=True)
    values *= 255 / np.maximum(values.max((-2, -1), keepdims=True), 1e-12)
    return values


def check_intensities(image: np.ndarray, spec: ModelSpec, path: StrPath | None) -> None:
    low, high = float(image.min()), float(image.max())
    if not np.isfinite([low, high]).all():
        raise DiffosegError(
            "the image holds NaN or infinite values.", "Replace them with finite ones.", path
        )
    if _on_another_scale(image, low, high, spec):
        trained_low, trained_high = spec.fingerprint.intensities
        fix = "Pass the image with intensities as the training files store them."
        if spec.fingerprint.lidc:
            fix = (
                "Scale each slice from its minimum to its maximum as 0 to 255. For files that are "
                "crops centred on a nodule, --set data.lidc=true does that."
            )
        raise DiffosegError(
            f"the intensities run from {low:.4g} to {high:.4g}, but the model was trained on "
            f"{trained_low:.4g} to {trained_high:.4g}.",
            fix,
            path,
        )


def _on_another_scale(image: np.ndarray, low: float, high: float, spec: ModelSpec) -> bool:
    trained_low, trained_high = spec.fingerprint.intensities
    peak = max(-low, high)
    faintness = spec.fingerprint.smallest_peak / peak if low < high else 0
    normalisation = spec.config.input.normalisation
    if normalisation == "mr":
        # Scanners differ widely and each image is standardised, so only a gross change counts.
        return max(faintness, peak / max(-trained_low, trained_high, 1e-12)) > _TIMES_APART_MR
    if normalisation == "ct" and trained_low < 0 <= low and high >= 255:
        return True  # 8-bit, or stored values without the intercept
    span = trained_high - trained_low
    median = np.median(image.flat[:: 1 + image.size // 10_000])
    return bool(
        faintness > _TIMES_FAINTER
        or max(trained_low - low, high - trained_high) > _RANGES_OUTSIDE * span
        or max(trained_low - median, median - trained_high) > span / 10
    )


def normalise(image: np.ndarray, settings: InputSettings) -> Tensor:
    """(C, *S) float32: the window as -1 to 1, or for MR each channel at mean 0 and deviation 1."""
    values = torch.from_numpy(np.array(image, dtype=np.float32, order="C"))
    if settings.normalisation == "mr":
        for channel in values:
            deviation, mean = torch.std_mean(channel, correction=0)
            channel.sub_(mean).div_(deviation.clamp_min(1e-12))
        return values
    low, high = derived(settings.window)
    return values.clamp_(low, high).sub_((low + high) / 2).div_((high - low) / 2)
