"""Which lesion a click means: its centre, and the slices where it begins and ends.

The model outlines whatever lies at the centre of one slice. So the crop is moved until the lesion
is at its centre, as in training, and the lesion is followed from slice to slice until it ends.
The click only chooses among lesions: how one is outlined should not depend on it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from scipy import ndimage

from diffoseg.nodules.densities import Haze
from diffoseg.transforms.lesion_crops import Centre, Crops

# A slice and a crop's centre -> the fraction of the panel that marks each pixel of the crop, and
# the probability that there is a lesion at all.
Look = Callable[[int, Centre], tuple[np.ndarray, float]]

# In millimetres: how far outside a lesion a click may land, how far if it lands in ground glass
# that goes on to the lesion, and how far a lesion is followed.
_REACH, _REACH_IN_HAZE, _FARTHEST = 2.5, 10.0, 40.0
# A smaller outline in faint tissue is more often a vessel than the dense part of ground glass.
_LEAST_RADIUS_IN_HAZE = 5.0
# Nearly every training slice was marked by one reader in four, so the model draws about that
# often on anything. A lesion needs more support in its best slice, and goes on while it has half.
_SUPPORT_TO_EXIST, _SUPPORT_TO_CONTINUE = 0.3, 0.15
# Moving the crop by a pixel moves a lesion's centroid by about this share of its radius, and
# by more the less support it has.
_JITTER = 0.05
_MOST_SEEDS, _MOST_CENTRES = 3, 12
# Two lesions touch where the area falls to this share of what it is on both sides.
_NECK = 0.5
# With less support, a lesion may be ground glass, or a speck in some that is so many times larger.
_SURE, _SPECKS = 0.7, 8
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
        is_ragged = self.support < _SURE and self.radius * pixel >= _RAGGED
        limits = (_RAGGED_NECK, self.size / _SPECKS) if is_ragged else (_NECK, 0)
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


class Locator:
    def __init__(self, crops: Crops, look: Look) -> None:
        self._crops, self._look = crops, look

    def find(self, click: np.ndarray) -> Lesion | None:
        """The lesion at a fractional working (slice, row, column), if there is one."""
        seeds = self._seeds(click, _REACH)
        seeds.sort(key=lambda section: (self._distance(section.pixels, click), -section.area))
        lesion = self._nearest(seeds, click, lambda _, distance: distance <= _REACH)
        if self._crops.has_tissue and (lesion is None or lesion.support < _SURE):
            return self._with_haze_at(click, lesion) or lesion
        return lesion

    def _with_haze_at(self, click: np.ndarray, speck: Lesion | None) -> Lesion | None:
        """Readers outline faint tissue of which the model sees only the denser part, or specks."""
        haze = Haze(self._crops, click, _REACH_IN_HAZE)
        if haze.centroid is None and speck:
            haze = Haze(self._crops, speck.centroid, _REACH_IN_HAZE)
        if haze.centroid is None or (speck and haze.size < _SPECKS * speck.size):
            return None

        def holds_click(lesion: Lesion, distance: float) -> bool:
            is_faint = lesion.support < _SURE
            if speck and not (is_faint and lesion.size >= _SPECKS * speck.size):
                return False
            reach = _REACH_IN_HAZE if is_faint else 2 * _REACH
            radius = lesion.radius * self._crops.spacing[1]
            is_near = radius >= _LEAST_RADIUS_IN_HAZE and distance <= min(reach, radius)
            return is_near and haze.touches(lesion.pixels)

        seeds = sorted(self._seeds(haze.centroid, _REACH_IN_HAZE), key=lambda seed: -seed.area)
        large = [seed for seed in seeds if 4 * seed.area >= seeds[0].area]
        return self._nearest(large, click, holds_click)

    def _nearest(
        self, seeds: list[Section], click: np.ndarray, accept: Callable[[Lesion, float], bool]
    ) -> Lesion | None:
        """Of the lesions that the first seeds belong to, the nearest that `accept` takes."""
        best, least = None, np.inf
        for _ in range(_MOST_SEEDS):
            if not seeds or least == 0:
                break
            lesion, seeds = self._lesion_of(seeds[0]), seeds[1:]
            if lesion is None:
                continue
            seeds = [other for other in seeds if not _overlap(other.pixels, lesion.pixels)]
            distance = self._distance(lesion.pixels, click)
            if (
                lesion.support >= _SUPPORT_TO_EXIST
                and distance < least
                and accept(lesion, distance)
            ):
                best, least = lesion, distance
        return best

    def _seeds(self, click: np.ndarray, reach: float) -> list[Section]:
        """The sections within `reach` millimetres, in crops around the click."""
        centre = (round(click[1]), round(click[2]))
        depth = reach / self._crops.spacing[0] + 0.5
        first, last = int(np.ceil(click[0] - depth)), int(click[0] + depth)
        return [
            section
            for index in range(max(first, 0), min(last + 1, self._crops.slices))
            for section in self._sections(index, centre)
            if self._distance(section.pixels, click) <= reach
        ]

    def _lesion_of(self, seed: Section) -> Lesion | None:
        """Where a lesion ends is judged from its widest section, and not from the seed."""
        lesion = self._centred(seed)
        return lesion and self._centred(lesion.widest)

    def _centred(self, seed: Section) -> Lesion | None:
        """The lesion that `seed` is a section of, as seen in the crop best centred on it.

        Several crops may each be centred on what they show. Stopping at the first would make the
        result depend on the click, so those around it are tried too.
        """
        views: dict[Centre, Lesion] = {}
        best, tried, start = None, set[Centre](), seed
        waiting = [_pixel_below(seed.pixels.mean(0))]
        while waiting and len(tried) < _MOST_CENTRES:
            centre = waiting[0]
            tried.add(centre)
            if column := self._trace(start, centre):
                parts = column.parts(self._crops.spacing[1])
                views[centre] = min(parts, key=lambda part: _gap(part, seed.index))
            if not views:
                return None
            best = min(views.values(), key=_off_centre)
            jitter = min(_JITTER * best.radius / max(best.support, _SUPPORT_TO_EXIST), 1)
            if _off_centre(best) > 1:
                latest = views.get(centre, best)
                start, wanted = latest.widest, [_pixel_below(latest.centroid)]
            else:
                steps = product((0, -jitter, jitter), repeat=2)
                start = best.widest
                wanted = [_pixel_below(best.centroid + np.array([0, *step])) for step in steps]
            waiting = [centre for centre in wanted if centre not in tried]
        return best

    def _trace(self, seed: Section, centre: Centre) -> Lesion | None:
        start = self._continuing(seed, seed.index, centre)
        if start is None:
            return None
        below, above = (self._follow(start, centre, step) for step in (-1, 1))
        return Lesion(centre, [*below[::-1], start, *above])

    def _follow(self, start: Section, centre: Centre, step: int) -> list[Section]:
        """The sections after `start` in one direction, as far as they go."""
        sections = [start]
        while len(sections) * self._crops.spacing[0] <= _FARTHEST:
            section = self._continuing(sections[-1], sections[-1].index + step, centre)
            if section is None or section.support < _SUPPORT_TO_CONTINUE:
                break
            sections.append(section)
        return sections[1:]

    def _continuing(self, last: Section, index: int, centre: Centre) -> Section | None:
        """The section in slice `index` that overlaps `last` most."""
        if not 0 <= index < self._crops.slices:
            return None
        best, most = None, 0
        for section in self._sections(index, centre):
            if (shared := _overlap(last.pixels[:, 1:], section.pixels[:, 1:])) > most:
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


def _pixel_below(place: np.ndarray) -> Centre:
    return int(np.floor(place[1])), int(np.floor(place[2]))


def _gap(lesion: Lesion, index: int) -> int:
    return max(lesion.slices[0] - index, index - lesion.slices[-1], 0)


def _off_centre(lesion: Lesion) -> float:
    """In pixels. It is at most 0.5 where the crop lies as a training crop would."""
    return float(np.abs(lesion.centroid[1:] - lesion.centre - 0.5).max())


def _overlap(first: np.ndarray, second: np.ndarray) -> int:
    return len(set(map(tuple, first.tolist())).intersection(map(tuple, second.tolist())))
