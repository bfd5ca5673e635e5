"""Which lesion a click means: its centre, and the slices where it begins and ends.

The model outlines whatever lies at the centre of one slice. So the crop is moved until the lesion
is at its centre, as in training, and the lesion is followed from slice to slice until it ends.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from diffoseg.inference.point_prompts.crops import Centre, Crops

# A slice and a crop's centre -> the fraction of the panel that marks each pixel of the crop, and
# the probability that there is a lesion at all.
Look = Callable[[int, Centre], tuple[np.ndarray, float]]

# In millimetres: how far outside a lesion a click may land, and how far a lesion is followed.
REACH, _FARTHEST = 2.5, 40.0
# Nearly every training slice was marked by one reader in four, so the model draws about that
# often on anything. A lesion needs more support in its best slice, and goes on while it has half.
_SUPPORT_TO_EXIST, _SUPPORT_TO_CONTINUE = 0.3, 0.15
# Two lesions touch where the area falls to this share of what it is on both sides.
_NECK = 0.5
_MOST_MOVES = 5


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
    def widest(self) -> Section:
        return max(self.sections, key=lambda section: section.area)

    @property
    def middle(self) -> Centre:
        """Where the training crops would be centred."""
        weights = np.concatenate([[s.area / len(s.pixels)] * len(s.pixels) for s in self.sections])
        row, column = np.average(self.pixels[:, 1:], axis=0, weights=weights)
        return int(np.floor(row)), int(np.floor(column))


class Locator:
    def __init__(self, crops: Crops, look: Look) -> None:
        self._crops, self._look = crops, look

    def find(self, click: np.ndarray) -> Lesion | None:
        """The lesion at a fractional working (slice, row, column), if there is one."""
        centre = (round(click[1]), round(click[2]))
        depth = REACH / self._crops.spacing[0] + 0.5
        slices = range(max(int(np.ceil(click[0] - depth)), 0), int(click[0] + depth) + 1)
        near = [
            section
            for index in slices
            if index < self._crops.slices
            for section in self._sections(index, centre)
            if self._distance(section.pixels, click) <= REACH
        ]
        if not near:
            return None
        lesion = Lesion(centre, [max(near, key=lambda section: (section.support, section.area))])
        seen: list[tuple[Centre, int]] = []
        while len(seen) < _MOST_MOVES and (lesion.middle, lesion.widest.index) not in seen:
            seen.append((lesion.middle, lesion.widest.index))
            moved = self._trace(lesion.widest, lesion.middle)
            if moved is None:
                return None
            lesion = moved
        believed = lesion.support >= _SUPPORT_TO_EXIST
        return lesion if believed and self._distance(lesion.pixels, click) <= REACH else None

    def _trace(self, seed: Section, centre: Centre) -> Lesion | None:
        start = self._continuing(seed, seed.index, centre)
        if start is None:
            return None
        below, above = (self._follow(start, centre, step) for step in (-1, 1))
        return Lesion(centre, [*below[::-1], start, *above])

    def _follow(self, start: Section, centre: Centre, step: int) -> list[Section]:
        """The sections after `start` in one direction, up to the lesion's end or a neck."""
        sections = [start]
        while len(sections) * self._crops.spacing[0] <= _FARTHEST:
            section = self._continuing(sections[-1], sections[-1].index + step, centre)
            if section is None or section.support < _SUPPORT_TO_CONTINUE:
                break
            areas = np.array([each.area for each in sections])
            necks = areas <= _NECK * np.minimum(np.maximum.accumulate(areas), section.area)
            if necks.any():
                return sections[1 : 1 + np.where(necks, areas, np.inf).argmin()]
            sections.append(section)
        return sections[1:]

    def _continuing(self, last: Section, index: int, centre: Centre) -> Section | None:
        """The section in slice `index` that overlaps `last` most."""
        if not 0 <= index < self._crops.slices:
            return None
        covered = set(map(tuple, last.pixels[:, 1:].tolist()))
        best, most = None, 0
        for section in self._sections(index, centre):
            shared = len(covered.intersection(map(tuple, section.pixels[:, 1:].tolist())))
            if shared > most:
                best, most = section, shared
        return best

    def _sections(self, index: int, centre: Centre) -> Iterator[Section]:
        votes, probability = self._look(index, centre)
        pieces, count = ndimage.label(votes > 0)
        for number in range(1, count + 1):
            own = np.where(pieces == number, votes, 0)
            pixels = np.argwhere(own >= own.max() / 2) + self._crops.corner(centre)
            yield Section(np.insert(pixels, 0, index, 1), probability * own.max(), own.sum())

    def _distance(self, pixels: np.ndarray, click: np.ndarray) -> float:
        """Millimetres to the surface of the nearest voxel."""
        gaps = np.maximum(np.abs(pixels - click) - 0.5, 0) * self._crops.spacing
        return float(np.linalg.norm(gaps, axis=1).min())
