"""A lesion as its sections in consecutive slices, and the necks that part it from others."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from diffoseg.transforms.lesion_crops import Centre

# Two lesions touch where the area falls to this share of what it is on both sides.
_NECK = 0.5
# With less support, a lesion may be ground glass, or a speck in some that is so many times larger.
SURE, SPECKS = 0.7, 8
# The outline of such a lesion is ragged. From this radius in millimetres it has necks by chance.
_RAGGED, _RAGGED_NECK = 6.0, 0.25


@dataclass(frozen=True)
class Section:
    """A lesion in one slice.

    Attributes:
        pixels: (n, 3) working (slice, row, column) within the typical outline.
        support: The fraction of the panel that marks it, times the probability that it is a lesion.
        area: The pixels that the panel's mean mask holds.
    """

    pixels: np.ndarray
    support: float
    area: float

    @property
    def index(self) -> int:
        return int(self.pixels[0, 0])


@dataclass(frozen=True)
class Lesion:
    """Sections in consecutive slices, as seen in crops around `centre`."""

    centre: Centre
    sections: list[Section]

    @property
    def slices(self) -> range:
        return range(self.sections[0].index, self.sections[-1].index + 1)

    @property
    def pixels(self) -> np.ndarray:
        return np.concatenate([section.pixels for section in self.sections])

    @property
    def support(self) -> float:
        return float(max(section.support for section in self.sections))

    @property
    def size(self) -> float:
        return float(sum(section.area for section in self.sections))

    @property
    def widest(self) -> Section:
        return max(self.sections, key=lambda section: section.area)

    @property
    def centroid(self) -> np.ndarray:
        """A fractional (slice, row, column). Training crops are centred on the pixel below it."""
        weights = np.concatenate([[s.area / len(s.pixels)] * len(s.pixels) for s in self.sections])
        return np.average(self.pixels, axis=0, weights=weights)

    @property
    def radius(self) -> float:
        """Of its widest section, in pixels."""
        return float(np.sqrt(len(self.widest.pixels) / np.pi))

    def parts(self, pixel: float) -> list[Self]:
        """The lesions that lie one above the other in it. No slice is in two of them."""
        is_ragged = self.support < SURE and self.radius * pixel >= _RAGGED
        limits = (_RAGGED_NECK, self.size / SPECKS) if is_ragged else (_NECK, 0)
        return [type(self)(self.centre, run) for run in _between_necks(self.sections, *limits)]


def _between_necks(sections: list[Section], share: float, least: float) -> list[list[Section]]:
    """Args:
    least: The size that the lesions on both sides of a neck must have.
    """
    areas = np.array([section.area for section in sections])
    below, above = np.maximum.accumulate(areas), np.maximum.accumulate(areas[::-1])[::-1]
    before, after = areas.cumsum() - areas, areas.sum() - areas.cumsum()
    narrowing = np.where(
        np.minimum(before, after) + areas >= least, areas / np.minimum(below, above), 1
    )
    neck = int(narrowing.argmin())
    if narrowing[neck] > share:
        return [sections]
    # The neck goes to the smaller lesion, of which it is the larger share.
    cut = neck + int(before[neck] < after[neck])
    sides = sections[:cut], sections[cut:]
    return [run for side in sides for run in _between_necks(side, share, least)]
