"""A lesion's volume with the range of its readers, and its growth between two scans."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from diffoseg.bundle.calibration import Calibration

LEVEL = 0.9
# Of the readers who outline a lesion, from tight to generous.
_PAIRED = np.linspace(0.1, 0.9, 9)
# For a model without a calibration. It is about the shipped model's.
_RESCAN = 0.14
# Readers differ by this much even where the model has no doubt.
_NARROWEST = 0.15
# Where few readers would mark a large lesion, its outlines may agree by all missing a part.
# The range is at least this many times the share who would not, from this diameter in millimetres.
_DOUBT, _LARGE = 2.4, 12.0


@dataclass(frozen=True)
class Volume:
    """Given that a reader outlines the lesion at all.

    Attributes:
        estimate: That of the median reader.
        low, high: The range that holds `LEVEL` of readers.
        readers: Those of nine model-made readers, from tight to generous.
        noise: The standard deviation of its logarithm from one scan to the next.
    """

    estimate: float
    low: float
    high: float
    readers: Sequence[float]
    noise: float

    @classmethod
    def of(
        cls,
        volumes: np.ndarray,
        voxel: float,
        faintness: float,
        calibration: Calibration | None,
        support: float = 1.0,
    ) -> Self:
        """From evenly spread outlines. Empty ones must be left out: a larger lesion has fewer of
        them, so counting them as 0 would overstate growth."""
        estimate = volumes.mean()
        low, high = np.quantile(volumes, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
        if calibration is not None:
            features = calibration_features(volumes, faintness)
            diameter = (6 * estimate / math.pi) ** (1 / 3)
            doubt = _DOUBT * (1 - support) * min(diameter / _LARGE, 1)
            estimate *= math.exp(features @ calibration.shift)
            width = math.exp(max(features @ calibration.width, _NARROWEST, doubt))
            low, high = estimate / width, estimate * width
        rescan = _RESCAN if calibration is None else calibration.rescan
        return cls(
            float(estimate),
            float(min(low, estimate)),
            float(max(high, estimate)),
            np.quantile(volumes, _PAIRED).tolist(),
            float(rescan * (voxel / estimate) ** (1 / 3)),
        )


def calibration_features(volumes: np.ndarray, faintness: float) -> np.ndarray:
    return np.array([1, np.log(volumes).std(), faintness])


@dataclass(frozen=True)
class Growth:
    """The later volume over the earlier, and its interval at `LEVEL`."""

    ratio: float
    low: float
    high: float

    @classmethod
    def between(cls, earlier: Volume, later: Volume, mismatch: float = 0.0) -> Self:
        """One reader outlines both scans alike, so only how their ratios differ counts.

        Args:
            mismatch: The standard deviation that the scans' unlike resolutions add to log(ratio).
        """
        paired = np.log(np.divide(later.readers, earlier.readers))
        spread = math.hypot(paired.std(), earlier.noise, later.noise, mismatch)
        width = math.exp(ndtri((1 + LEVEL) / 2) * spread)
        ratio = later.estimate / earlier.estimate
        return cls(ratio, ratio / width, ratio * width)

    def doubling_range(self, days: float) -> tuple[float, float]:
        """If the ratio may be 1, the lesion may never double or halve, so one end is infinite."""
        fastest, slowest = doubling_days(self.high, days), doubling_days(self.low, days)
        if self.ratio >= 1:
            return fastest or math.inf, slowest if slowest and slowest > 0 else math.inf
        return fastest if fastest and fastest < 0 else -math.inf, slowest or -math.inf


def doubling_days(ratio: float, days: float) -> float | None:
    """Under exponential growth. It is negative for a lesion that shrinks: the time to halve."""
    return None if ratio == 1 else days * math.log(2) / math.log(ratio)
