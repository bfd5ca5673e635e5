"""Finding the one lesion that a click means, and drawing it in a small box of the scan.

The model outlines whatever lies at the centre of one slice. So the crop is moved until the lesion
is at its centre, as in training, and the lesion is followed from slice to slice until it ends.
The click only chooses among lesions: how one is outlined should not depend on it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, Self

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from diffoseg.batches import Batch
from diffoseg.data.case import Case
from diffoseg.data.items import placed
from diffoseg.io.geometry import Geometry
from diffoseg.io.regions import members
from diffoseg.model import Model, Rater
from diffoseg.nodules.densities import Crowd, Haze
from diffoseg.nodules.points import Clicks, Point, Voxel, index_in, point_text, voxels_of
from diffoseg.panel import PANEL, PanelSamples, panels_in
from diffoseg.transforms.lesion_crops import Centre, Crops, within
from diffoseg.utils.boxes import Box, bounding_box
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.labels import MISSING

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
# Finding the lesion needs only rough outlines.
_LOOK_SAMPLES, _LOOK_SLICES = 16, 2
# Of 255. The preprocessing would take so dark a crop for one on another scale.
_ONLY_AIR = 16
_EVEN_STEPS: dict[str, Any] = {"stratified": True, "level_sets": True}


@dataclass(frozen=True)
class Section:
    """A lesion in one slice.

    Attributes:
        pixels: (n, 3) working (slice, row, column) within the typical outline.
        support: The fraction of the panel that marks it, times the probability that it is a lesion.
        area: The pixels that the panel's mean mask holds.
    """

    index: int
    pixels: np.ndarray
    support: float
    area: float


class Lesion:
    """Sections in consecutive slices, as seen in crops around `centre`.

    Attributes:
        radius: Of its widest section, in pixels.
        centroid: A fractional (slice, row, column). Training crops are centred on the pixel below.
        off_centre: In pixels. It is at most 0.5 where the crop lies as a training crop would.
    """

    def __init__(self, centre: Centre, sections: list[Section]) -> None:
        self.centre, self.sections = centre, sections
        self.slices = range(sections[0].index, sections[-1].index + 1)
        self.pixels = np.concatenate([section.pixels for section in sections])
        self.support = float(max(section.support for section in sections))
        self.size = float(sum(section.area for section in sections))
        self.widest = max(sections, key=lambda section: section.area)
        self.radius = float(np.sqrt(len(self.widest.pixels) / np.pi))
        weights = np.concatenate([[s.area / len(s.pixels)] * len(s.pixels) for s in sections])
        self.centroid = np.average(self.pixels, axis=0, weights=weights)
        self.off_centre = float(np.abs(self.centroid[1:] - centre - 0.5).max())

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
            first, seeds = self._centred(seeds[0]), seeds[1:]
            # Where a lesion ends is judged from its widest section, and not from the seed.
            lesion = first and self._centred(first.widest)
            if lesion is None:
                continue
            seeds = [other for other in seeds if not _overlap(other.pixels, lesion.pixels)]
            distance = self._distance(lesion.pixels, click)
            exists = lesion.support >= _SUPPORT_TO_EXIST
            if exists and distance < least and accept(lesion, distance):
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
            if own := self._continuing(start, start.index, centre):
                below, above = (self._follow(own, centre, step) for step in (-1, 1))
                parts = Lesion(centre, [*below[::-1], own, *above]).parts(self._crops.spacing[1])
                views[centre] = min(parts, key=lambda part: _gap(part, seed.index))
            if not views:
                return None
            best = min(views.values(), key=lambda view: view.off_centre)
            jitter = min(_JITTER * best.radius / max(best.support, _SUPPORT_TO_EXIST), 1)
            if best.off_centre > 1:
                latest = views.get(centre, best)
                start, wanted = latest.widest, [_pixel_below(latest.centroid)]
            else:
                steps = product((0, -jitter, jitter), repeat=2)
                start = best.widest
                wanted = [_pixel_below(best.centroid + np.array([0, *step])) for step in steps]
            waiting = [centre for centre in wanted if centre not in tried]
        return best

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
        votes, presence = self._look(index, centre)
        pieces, count = ndimage.label(votes > 0)
        for number in range(1, count + 1):
            own = np.where(pieces == number, votes, 0)
            pixels = np.argwhere(own >= own.max() / 2) + self._crops.corner(centre)
            yield Section(index, np.insert(pixels, 0, index, 1), presence * own.max(), own.sum())

    def _distance(self, pixels: np.ndarray, click: np.ndarray) -> float:
        """Millimetres to the surface of the nearest voxel."""
        gaps = np.maximum(np.abs(pixels - click) - 0.5, 0) * self._crops.spacing
        return float(np.linalg.norm(gaps, axis=1).min())


def _pixel_below(place: np.ndarray) -> Centre:
    return int(np.floor(place[1])), int(np.floor(place[2]))


def _gap(lesion: Lesion, index: int) -> int:
    return max(lesion.slices[0] - index, index - lesion.slices[-1], 0)


def _overlap(first: np.ndarray, second: np.ndarray) -> int:
    return len(set(map(tuple, first.tolist())).intersection(map(tuple, second.tolist())))


class Outliner:
    """Finds the lesion at a point once, and then draws it as often as asked.

    Attributes:
        index: The point's fractional (slice, row, column) in the scan.
        lesion: None if there is none at the point. All masks are then empty.
        clicks: The (slice, row, column) voxels that every mask holds (True) or leaves out.
    """

    def __init__(
        self, model: Model, scan: Case, point: Point, clicks: Clicks | None = None
    ) -> None:
        self.model, self.scan, self.point = model, scan, point
        self.index = index_in(scan, point)
        self._crops = Crops(scan, model.spec.fingerprint)
        self._seen: dict[tuple[int, Centre], list[tuple[np.ndarray, float]]] = {}
        self.clicks = voxels_of(scan, clicks or Clicks())
        self._known = {self._working_voxel(voxel): own for voxel, own in self.clicks.items()}
        self.lesion = self._locate(self._crops.working_index(self.index))
        if self.lesion is None and any(self.clicks.values()):
            first = np.array([next(voxel for voxel, own in self._known.items() if own)])
            self.lesion = Lesion(_pixel_below(first[0]), [Section(first[0, 0], first, 0, 1)])

    def panel(self, count: int) -> tuple[Box, np.ndarray]:
        """As `sample`, but from tight to generous in even steps, and with nothing random."""
        return self.sample(count, **_EVEN_STEPS)

    def sample(self, num_samples: int, **options: Any) -> tuple[Box, np.ndarray]:
        """A (slice, row, column) box of the scan, and (N, *box) masks of one piece each.

        The options are those of `Model.sample_case`.
        """
        draw = partial(self.model.sample_case, num_samples=num_samples, **options)
        return self._outline(draw, num_samples)

    def panels(self) -> dict[str, PanelSamples]:
        """By structure, as bands and the reviewer take them."""
        (box, samples), scan = self.sample(**PANEL), self.scan
        shape, tables = scan.image.shape[1:], members(self.model.labels, self.model.structures)
        if len(shape) == 2:
            place = (box[1:], shape)
            return panels_in(samples[:, 0], tables, scan.image, scan.geometry.spacing, place)
        return panels_in(samples, tables, scan.block, scan.geometry.spacing, (box, shape))

    def segment(self, rater: Rater, steps: int | None, seed: int) -> tuple[Box, np.ndarray]:
        """As `Model.segment`: the mask with the best expected Dice."""
        segment = partial(self.model.segment_case, rater=rater, steps=steps, seed=seed)
        box, (mask,) = self._outline(lambda image: segment(image)[None], 1)
        return box, mask

    def _locate(self, click: np.ndarray) -> Lesion | None:
        """The model may outline a neighbour too, or instead. That one is then painted over."""
        lesion, crowd = self._find(click)
        if crowd:
            # From the nodule's middle, so that what follows does not depend on the click.
            lesion, crowd = self._find(crowd.middle)
        if crowd:
            self._crops = self._crops.without(crowd.others, crowd.lung)
            self._seen.clear()
            lesion, _ = self._find(crowd.middle)
        self._seen.clear()
        return lesion

    def _find(self, click: np.ndarray) -> tuple[Lesion | None, Crowd | None]:
        lesion = Locator(self._crops, self._look).find(click)
        outlined = lesion.pixels if lesion else None
        return lesion, Crowd.at(self._crops, click, outlined) if self._crops.has_tissue else None

    def _outline(self, draw: Callable[[Batch], Tensor], count: int) -> tuple[Box, np.ndarray]:
        if self.lesion is None:
            voxel = tuple(slice(at, at + 1) for at in np.rint(self.index).astype(int).tolist())
            return voxel, np.zeros((count, 1, 1, 1), np.uint8)
        slices, centre = self.lesion.slices, self.lesion.centre
        held = [slices[0], slices[-1], *(voxel[0] for voxel, own in self._known.items() if own)]
        slices = range(min(held), max(held) + 1)
        corner = np.array([slices.start, *self._crops.corner(centre)])
        masks = draw(self._clicked(self._crops.cut(slices, centre), corner)).numpy()
        typical = np.zeros(masks.shape[1:], np.uint8)
        typical[*(self.lesion.pixels - corner).T] = 1
        used = bounding_box(masks.any(0) | typical)
        box, on_scan = self._crops.on_scan(
            np.concatenate([typical[None], masks])[:, *used], corner + [side.start for side in used]
        )
        whole = np.stack([whole_lesion(mask, on_scan[0]) for mask in on_scan[1:]])
        return box, self.obeying(whole, on_scan[1:], box)

    def _working_voxel(self, voxel: Voxel) -> Voxel:
        return tuple(np.rint(self._crops.working_index(np.array(voxel))).astype(int).tolist())

    def _clicked(self, crop: np.ndarray, corner: np.ndarray) -> Batch:
        if not self.clicks:
            return self._prepared(crop)
        known = np.full(crop.shape[1:], MISSING, np.int8)
        for voxel, is_inside in self._known.items():
            if len(place := within((voxel - corner)[None], known.shape)):
                known[*place[0]] = is_inside
            elif is_inside:
                raise DiffosegError(
                    f"a point that is inside lies too far from {point_text(self.point)} to be of "
                    "one lesion with it.",
                    "Outline each lesion by itself.",
                    self.scan.path,
                )
        return self.model.with_clicks(self._prepared(crop), torch.from_numpy(known))

    def obeying(self, whole: np.ndarray, drawn: np.ndarray, box: Box) -> np.ndarray:
        """A piece that was clicked stays, though it lies apart from the lesion."""
        start = np.array([side.start for side in box])
        # Those inside come first, or their pieces could cover one that is outside.
        for voxel, is_inside in sorted(self.clicks.items(), key=lambda click: not click[1]):
            for place in map(tuple, within((voxel - start)[None], whole.shape[1:])):
                for mask, own in zip(whole, drawn, strict=True):
                    if is_inside and own[place] and not mask[place]:
                        pieces, _ = ndimage.label(own)
                        np.copyto(mask, own, where=pieces == pieces[place])
                    mask[place] = max(mask[place], 1) * is_inside
        return whole

    def _look(self, index: int, centre: Centre) -> tuple[np.ndarray, float]:
        first = index - index % _LOOK_SLICES
        if (first, centre) not in self._seen:
            slices = range(first, min(first + _LOOK_SLICES, self._crops.slices))
            self._seen[first, centre] = self._votes(self._crops.cut(slices, centre))
        return self._seen[first, centre][index - first]

    def _votes(self, crop: np.ndarray) -> list[tuple[np.ndarray, float]]:
        model = self.model
        if model.profile.scans and crop.max() < _ONLY_AIR:
            return [(np.zeros(plane.shape), 0.0) for plane in crop[0]]
        image = self._prepared(crop)
        image.encoded = model.inferer.replace(views=False).encoded(image.inputs, model.network)
        presence = model.presence(image) if model.network.options.spotter else [1.0] * crop.shape[1]
        masks = model.sample_case(image, num_samples=_LOOK_SAMPLES, **_EVEN_STEPS).numpy()
        return list(zip(np.count_nonzero(masks, 0) / _LOOK_SAMPLES, presence, strict=True))

    def _prepared(self, crop: np.ndarray) -> Batch:
        geometry = Geometry(tuple(self._crops.spacing[1 - crop.ndim :].tolist()), physical=True)
        # It gets no identity for its random draws, or another click would get other readers.
        return self.model.prepare(placed(crop, geometry), own_noise=False)


def whole_lesion(mask: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """`mask` as a reader would leave it: in one piece, and with no slice skipped between its ends.

    Args:
        typical: The lesion's typical outline, as 0 and 1. It fills the skipped slices, and the
            piece that shares most with it is kept.
    """
    marked = mask.any((1, 2))
    skipped = ndimage.binary_fill_holes(marked) & ~marked
    if skipped.any():
        label = mask.dtype.type(np.bincount(mask[mask > 0]).argmax())
        mask = np.where(skipped[:, None, None], label * typical, mask)
    pieces, count = ndimage.label(mask)
    shared = np.bincount(pieces[typical > 0], minlength=count + 1)
    shared[0] = 0
    return mask * (pieces == shared.argmax())
