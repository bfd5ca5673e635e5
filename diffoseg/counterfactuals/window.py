"""What a generator sees of a case: a window around its lesion, and outlines as signed distances.

A signed distance is negative inside. Growing or shrinking an outline only adds to it, so an edit
can keep every detail of a rater's mask.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import ndimage

from diffoseg.data.case import Case
from diffoseg.data.validation.survey import CaseStats
from diffoseg.io.regions import Region, common_box, union
from diffoseg.utils.boxes import Box, ball_radius, box_shape, round_up
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import Settings

# In the window's pixels: the distance where there is no outline, and the band along one.
FAR, _BAND = 64.0, 2.0
_LARGEST_DEVIATION = 8
# By number of spatial axes: the largest side, and what a side covers if the image has that much.
_SIDES = {2: (64, 48), 3: (32, 24)}
_CONTEXT, _LESIONS_HELD = 1.4, 0.95
_LEAST_THICKNESS = 4
_MOST_INTENSITY = 4
_ARBITRARY_UNITS = 8


class Window(Settings):
    """Attributes:
    step: The size of its pixels. `spacing` is assumed for a case that gives none.
    centre, scale: Each channel's intensity is taken from the first, in units of the second.
    low, high: Each channel's extremes in the training images.
    usual_deviation: Where images have arbitrary units, each is first scaled to this.
    structures: Their names. Without any, the masks hold `labels`.
    """

    sides: tuple[int, ...]
    step: tuple[float, ...]
    spacing: tuple[float, ...]
    centre: tuple[float, ...]
    scale: tuple[float, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    usual_deviation: float | None
    raters: tuple[str, ...]
    structures: tuple[str, ...]
    labels: tuple[int, ...]

    @classmethod
    def of(
        cls,
        cases: Sequence[CaseStats],
        raters: tuple[str, ...],
        structures: tuple[str, ...],
        labels: tuple[int, ...],
    ) -> Self:
        spacing = np.median([c.spacing for c in [c for c in cases if c.physical] or cases], axis=0)
        marked = [(c, np.array(c.spacing if c.physical else spacing)) for c in cases if c.box]
        extents = np.array([box_shape(case.box or ()) * own for case, own in marked])
        wanted = _CONTEXT * np.quantile(extents, _LESIONS_HELD, axis=0)
        image = np.median([case.shape * own for case, own in marked], axis=0)
        largest, least = _SIDES[len(spacing)]
        wanted = np.maximum(np.minimum(wanted, image), np.minimum(image, least * spacing.min()))
        wanted[-2:] = wanted[-2:].max()
        step = np.maximum(spacing, wanted / largest)
        step[-2:] = max(step[-2:].min(), wanted[-1] / largest)
        thickness = np.median([case.thickness * own[-1] for case, own in marked]) / step[-1]
        if thickness < _LEAST_THICKNESS and step[-1] > 1.5 * spacing[-1]:
            raise DiffosegError(
                f"the masks are too thin or scattered for a generator: across its {largest} "
                f"pixels, an object would be {thickness:.1f} wide.",
                "Crop each case to one lesion or organ, or choose one with data.structures.",
            )
        deviations = np.array([max(case.std) for case, _ in marked]).clip(1e-12)
        low, high = np.quantile(deviations, [0.1, 0.9])
        usual = float(np.median(deviations)) if high > _ARBITRARY_UNITS * low else None
        gains = usual / deviations[:, None, None] if usual else 1
        ranges = np.array([case.foreground_range for case, _ in marked]) * gains
        dim, bright = np.quantile(ranges[..., 0], 0.1, 0), np.quantile(ranges[..., 1], 0.9, 0)
        scale = np.maximum((bright - dim) / 2, np.median([case.std for case in cases], axis=0))
        return cls(
            sides=tuple(round_up(max(round(side), 1), 8) for side in wanted / step),
            step=step.tolist(),
            spacing=spacing.tolist(),
            centre=((dim + bright) / 2).tolist(),
            scale=np.where(scale > 0, scale, 1).tolist(),
            low=np.min([case.minimum for case in cases], axis=0).tolist(),
            high=np.max([case.maximum for case in cases], axis=0).tolist(),
            usual_deviation=usual,
            raters=raters,
            structures=structures,
            labels=labels,
        )

    @property
    def parts(self) -> int:
        """The structures. Of a label map: all its foreground, and each label but the first."""
        return len(self.structures) or len(self.labels) - 1

    def regions(self, case: Case) -> Iterator[tuple[int, int, Region]]:
        """Each outline that was drawn, after the indices of its rater and its part."""
        for index, rater in enumerate(self.raters):
            own = case.structures.get(rater, {})
            for bit, name in enumerate(case.structure_names):
                if name in own and not case.undrawn.get(rater, 0) >> bit & 1:
                    yield index, self.structures.index(name), own[name]
            if not self.structures and rater in case.masks:
                mask = case.masks[rater]
                yield index, 0, Region.of(mask)
                for part, label in enumerate(self.labels[2:], 1):
                    yield index, part, Region.of(mask == label)


def size_of(case: Case) -> float:
    """The diameter of a disc or ball as large as the median mask that is not empty.

    A mask of named structures is their union, and only the raters who drew the most of them count.
    """
    dims, sizes = case.image.ndim - 1, [case.size_of(rater) for rater in case.raters]
    if case.structures:
        bits = {name: 1 << bit for bit, name in enumerate(case.structure_names)}
        drawn = [
            [region for name, region in own.items() if not case.undrawn.get(rater, 0) & bits[name]]
            for rater, own in case.structures.items()
        ]
        sizes = [union(own, dims).size for own in drawn if len(own) == max(map(len, drawn))]
    size = np.median([size for size in sizes if size] or [0]) * np.prod(case.geometry.spacing)
    return 2 * ball_radius(float(size), dims)


class View:
    """A case in a window. Maps are on the window's grid, or on the case's own within `box`.

    Attributes:
        box: It holds the window and every outline, as far as the image goes.
        drawn, marked: (M, P), whether a rater drew a part, and whether that is not empty.
        distances: (M, P, *box), in the window's pixels.
        centre, scale: (C, 1, ...), the intensities that stand for 0, and for a step of 1.
    """

    def __init__(self, window: Window, case: Case) -> None:
        self.window, self.case = window, case
        shape, regions = np.array(case.image.shape[1:]), list(window.regions(case))
        spacing = np.array(case.geometry.spacing if case.geometry.physical else window.spacing)
        self.ratio, reach = window.step / spacing, np.subtract(window.sides, 1) / 2
        lesion = common_box((region for *_, region in regions), len(shape))
        first, last = np.array([(side.start, side.stop - 1) for side in lesion]).T
        middle = (first + last) / 2 if (last >= first).all() else (shape - 1) / 2
        start = np.floor(middle - reach * self.ratio + 0.5)
        half = np.maximum(reach * self.ratio, _CONTEXT * (last - first) / 2) + 2
        ends = np.rint([middle - half, middle + half + 1]).clip(0, shape).astype(int)
        self.box: Box = tuple(slice(*each) for each in ends.T.tolist())
        self._start = start - ends[0]
        self.drawn = np.zeros((len(window.raters), window.parts), bool)
        self.marked = self.drawn.copy()
        self.distances = np.full((*self.drawn.shape, *box_shape(self.box)), FAR, np.float32)
        for rater, part, region in regions:
            self.drawn[rater, part], self.marked[rater, part] = True, region.inside.size > 0
            if region.inside.size:
                pixel = spacing / window.step[-1]
                self.distances[rater, part] = _signed_distance(region.within(self.box), pixel)
        gain = 1.0
        if window.usual_deviation:
            gain = max(float(max(map(np.std, case.image))), 1e-12) / window.usual_deviation
        pair = gain * np.reshape([window.centre, window.scale], (2, -1, *[1] * len(shape)))
        self.centre, self.scale = pair.astype(np.float32)

    @cached_property
    def consensus(self) -> np.ndarray:
        """(P, *box): the mean of the outlines that are not empty."""
        return mean_outline(self.distances, self.marked)

    @cached_property
    def image(self) -> np.ndarray:
        """(C, *sides)."""
        pixels = (self.case.image[:, *self.box] - self.centre) / self.scale
        return self.inward(pixels.clip(-_MOST_INTENSITY, _MOST_INTENSITY))

    @cached_property
    def inside(self) -> np.ndarray:
        """(1, *sides): which of the window's pixels lie in the image."""
        places = np.indices(self.window.sides).T * self.ratio + self._start
        return ((places > -1) & (places < box_shape(self.box))).all(-1).T[None]

    def deviations(self) -> np.ndarray:
        """(M, P, 2): the mean and the variance of each outline's distance from the consensus."""
        found = np.zeros((*self.marked.shape, 2), np.float32)
        for rater, part in np.argwhere(self.marked):
            nearness = np.abs(self.consensus[part])
            apart = (self.distances[rater, part] - self.consensus[part])[
                nearness < nearness.min() + _BAND
            ].clip(-_LARGEST_DEVIATION, _LARGEST_DEVIATION)
            found[rater, part] = apart.mean(), apart.var()
        return found

    def inward(self, maps: np.ndarray) -> np.ndarray:
        """(n, *box) -> (n, *sides)."""
        if (self.ratio > 1.5).any():
            maps = ndimage.gaussian_filter(maps, [0, *(self.ratio - 1).clip(0) / 2])
        return _resampled(maps, self.ratio, self._start, self.window.sides)

    def outward(self, maps: np.ndarray) -> np.ndarray:
        """(n, *sides) -> (n, *box). Beyond the window, its border carries on."""
        return _resampled(maps, 1 / self.ratio, -self._start / self.ratio, box_shape(self.box))

    def with_outlines(self, distances: np.ndarray) -> Case:
        """The case with the masks of other `distances`."""
        case, window = self.case, self.window
        inside = {r: own < 0 for r, own in zip(window.raters, distances, strict=True)}
        if window.structures:
            drawn = {
                rater: {
                    n: Region.of(inside[rater][window.structures.index(n)], self.box) for n in own
                }
                for rater, own in case.structures.items()
            }
            return case.with_structures(drawn, case.structure_names)
        masks = {}
        for rater in case.masks:
            whole, *others = inside[rater]
            masks[rater] = np.zeros(case.image.shape[1:], np.min_scalar_type(max(window.labels)))
            for label, own in zip(window.labels[1:], (whole, *others), strict=True):
                masks[rater][self.box][whole & own] = label
        return replace(case, masks=masks)


def mean_outline(distances: np.ndarray, marked: np.ndarray) -> np.ndarray:
    weights = marked / np.maximum(marked.sum(0), 1)
    mean = np.einsum("mp,mp...->p...", weights.astype(np.float32), distances)
    mean[~marked.any(0)] = FAR
    return mean


def _signed_distance(mask: np.ndarray, pixel: np.ndarray) -> np.ndarray:
    padded = np.pad(mask, 1)  # A mask that fills its box has a border too.
    outside, inside = (ndimage.distance_transform_edt(each, pixel) for each in (~padded, padded))
    half = pixel.min() / 2
    plain = np.where(padded, half - inside, outside - half)[(slice(1, -1),) * mask.ndim]
    # Unsmoothed, a whole ring of pixels has one value, and an outline would grow in jumps.
    smooth = (plain + ndimage.gaussian_filter(plain, 1, mode="nearest")) / 2
    return np.where(mask, smooth.clip(None, -half / 10), smooth.clip(half / 10, FAR))


def _resampled(
    maps: np.ndarray, ratio: np.ndarray, start: np.ndarray, shape: Sequence[int]
) -> np.ndarray:
    """Linearly, at `start + ratio * index` along each axis."""
    for axis, (step, first, count) in enumerate(zip(ratio, start, shape, strict=True), 1):
        places = (first + step * np.arange(count)).clip(0, maps.shape[axis] - 1)
        below = maps.take(places.astype(int), axis)
        above = maps.take(np.ceil(places).astype(int), axis)
        share = (places % 1).astype(np.float32).reshape(-1, *[1] * (maps.ndim - axis - 1))
        maps = below + share * (above - below)
    return maps.astype(np.float32)
