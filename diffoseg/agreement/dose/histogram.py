"""The dose-volume histogram of an outline."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from diffoseg.agreement.dose.grid import DoseGrid
    from diffoseg.agreement.dose.points import Points

# Of rising doses in Gy, and the volume in cc that gets each.
Measure = Callable[[np.ndarray, np.ndarray], float]

_BINS = 2**15
# Dose falls off beyond an edge of the grid at which it is under this share of the highest.
_FALLEN = 0.2
# A figure stands if the part outside the grid could change it by no more than either of these.
_SHARE, _ABSOLUTE = 0.01, 0.01
# So that a dose of exactly 50 Gy counts towards V50, however it was rounded.
_ROUNDING = 1e-4


@dataclass(frozen=True, eq=False)
class Histogram:
    """Attributes:
    doses, volumes: Of the part inside the grid, as a `Measure` takes them.
    outside: The volume of the rest, and `ceiling` the most that it may get.
    """

    doses: np.ndarray
    volumes: np.ndarray
    outside: float
    ceiling: float

    @classmethod
    def of(cls, points: Iterable["Points"], grid: "DoseGrid") -> Self:
        volumes, sums = np.zeros((2, _BINS + 1))
        outside = edge = 0.0
        for places, sizes in points:
            doses, inside = grid.at(places)
            outside, edge = outside + sizes[~inside].sum(), doses[~inside].max(initial=edge)
            doses, sizes = doses[inside], sizes[inside]
            bins = (doses * (_BINS / grid.highest)).astype(int).clip(0, _BINS)
            volumes += np.bincount(bins, sizes, _BINS + 1)
            sums += np.bincount(bins, sizes * doses, _BINS + 1)
        used = volumes > 0
        ceiling = edge if edge < _FALLEN * grid.highest else 2 * grid.highest
        return cls(sums[used] / volumes[used], volumes[used] / 1000, outside / 1000, float(ceiling))

    @property
    def volume(self) -> float:
        return float(self.volumes.sum() + self.outside)

    def value(self, measure: Measure) -> float:
        """NaN for an empty outline, and where it depends on the dose outside the grid."""
        if not self.outside:
            return measure(self.doses, self.volumes) if self.volume else np.nan
        low, high = (measure(*self._with_outside(dose)) for dose in (0, self.ceiling))
        return (low + high) / 2 if high - low <= max(_SHARE * high, _ABSOLUTE) else np.nan

    def curve(self, doses: np.ndarray) -> np.ndarray:
        """The percentage that gets at least each dose. NaN where that is not known within 1."""
        if not self.volume:
            return np.full(len(doses), np.nan)
        low, high = (
            100 * at_least(*self._with_outside(dose), doses) / self.volume
            for dose in (0, self.ceiling)
        )
        return np.where(high - low <= 100 * _SHARE, (low + high) / 2, np.nan)

    def _with_outside(self, dose: float) -> tuple[np.ndarray, np.ndarray]:
        at = np.searchsorted(self.doses, dose)
        return np.insert(self.doses, at, dose), np.insert(self.volumes, at, self.outside)


def at_least(doses: np.ndarray, volumes: np.ndarray, levels: np.ndarray | float) -> np.ndarray:
    """The volume that gets each level or more."""
    above = np.append(volumes[::-1].cumsum()[::-1], 0)
    return above[np.searchsorted(doses, np.subtract(levels, _ROUNDING))]


def hottest(doses: np.ndarray, volumes: np.ndarray, volume: float) -> float:
    """The least dose in the hottest `volume`. NaN if the outline is smaller."""
    above = volumes[::-1].cumsum()
    if volume > above[-1] * (1 + 1e-9):
        return np.nan
    return float(doses[::-1][min(int(np.searchsorted(above, volume)), len(doses) - 1)])
