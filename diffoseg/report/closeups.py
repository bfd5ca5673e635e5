"""What is kept for pictures: the best, typical and worst cases, each zoomed to its masks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import maximum_filter, uniform_filter
from scipy.special import entr

from diffoseg.metrics.packing import PackedMasks, join
from diffoseg.utils.boxes import bounding_box

_SAMPLES_SHOWN = 4
_SMALLEST_SIDE = 24
_CONTEXT = 1.6
# About the pixels of a tile, and the share of a crowded image that is marked.
_DETAIL_SIDE = 160
_SCATTERED = 0.2
_SLICES_OF_A_VOLUME = 2
_CASES_SHOWN, _MIDDLING_KEPT = 3, 15


@dataclass(frozen=True)
class CloseUp:
    """A row of a picture. Arrays are (row, column). The two entropy maps run from 0 to 1."""

    title: str
    image: np.ndarray
    raters: Mapping[str, np.ndarray]
    prompted: Mapping[str, np.ndarray]
    samples: np.ndarray
    uncertainty: np.ndarray | None
    disagreement: np.ndarray
    classes: int
    labels: Sequence[int] = ()

    def label(self, index: int) -> int:
        """What the user's files call a class."""
        return self.labels[index] if self.labels else index


@dataclass(frozen=True)
class GalleryCase:
    case: str
    score: float
    rows: Sequence[CloseUp]


class Gallery:
    """Keeps the lowest and highest scores so far, and those nearest the running median.

    So cases are chosen in one pass, and in bounded memory.
    """

    def __init__(self) -> None:
        self._scores: dict[str, float] = {}
        self._kept: dict[str, GalleryCase] = {}

    def __len__(self) -> int:
        return len(self._scores)

    def offer(self, case: str, score: float, draw: Callable[[], Sequence[CloseUp]]) -> None:
        """`draw` is called only if the case is kept."""
        self._scores[case] = score
        ranked = sorted([*self._kept, case], key=self._scores.__getitem__)
        inner = ranked[_CASES_SHOWN:-_CASES_SHOWN]
        dropped = self._by_distance_from_median(inner)[_MIDDLING_KEPT:]
        if case not in dropped:
            self._kept[case] = GalleryCase(case, score, draw())
        for name in dropped:
            self._kept.pop(name, None)

    def thirds(self) -> list[list[GalleryCase]]:
        """The lowest, the typical and the highest. With few cases, some lists are empty."""
        ranked = sorted(self._kept, key=self._scores.__getitem__)
        ends = min(_CASES_SHOWN, (len(ranked) + 1) // 3)
        inner = self._by_distance_from_median(ranked[ends : len(ranked) - ends])
        groups = (ranked[:ends], inner[:_CASES_SHOWN], ranked[::-1][:ends])
        return [[self._kept[name] for name in group] for group in groups]

    def _by_distance_from_median(self, names: list[str]) -> list[str]:
        median = np.median(np.fromiter(self._scores.values(), float))
        return sorted(names, key=lambda name: abs(self._scores[name] - median))


def close_ups(
    title: str,
    image: np.ndarray,
    raters: Mapping[str, PackedMasks],
    samples: PackedMasks | None = None,
    prompted: Mapping[str, PackedMasks] | None = None,
    slices: int = _SLICES_OF_A_VOLUME,
    of_methods: bool = False,
    labels: Sequence[int] = (),
) -> list[CloseUp]:
    """A row or two for a (C, *S) slice, and a row for each of a volume's most disputed slices.

    Args:
        of_methods: The samples are several methods', so all are kept, and none chooses the view.
    """
    shape = image.shape[-2:]

    def row(name: str, pixels: np.ndarray, rows: slice) -> CloseUp:
        outlines, as_raters = (
            {name: mask.labels(0, rows).reshape(shape) for name, mask in masks.items()}
            for masks in (raters, prompted or {})
        )
        drawn = [samples.labels(i, rows) for i in range(len(samples))] if samples else []
        stack = np.reshape(drawn, (-1, *shape))
        zoomed = close_up(name, pixels, outlines, stack, as_raters, of_methods=of_methods)
        return replace(zoomed, labels=labels)

    if image.ndim == 3:
        # The red of a colour photograph alone can hide what was outlined.
        is_photograph = len(image) == 3 and image.dtype == np.uint8
        return _with_detail(row(title, image.mean(0) if is_photograph else image[0], slice(None)))
    span = join(list(raters.values())).box()[0]
    span = span if span.stop else slice(0, None)
    # With a sample among them, the slices also show where the model departs from the raters.
    disputing = [*raters.values(), *([samples] if samples and not of_methods else [])]
    found = disputed_slices((masks.labels(0, span) for masks in disputing), slices)
    return [
        row(f"{title}, slice {at}", image[0, at], slice(at, at + 1))
        for at in (span.start + at for at in found)
    ]


def disputed_slices(masks: Iterable[np.ndarray], count: int) -> list[int]:
    """Up to `count` slices where most voxels are disputed, else marked, else the middle one."""
    remaining = iter(masks)
    first = next(remaining)
    disputed = np.zeros(first.shape, bool)
    for mask in remaining:
        disputed |= mask != first
    disputes, marks = (np.count_nonzero(volume, axis=(1, 2)) for volume in (disputed, first))
    order = np.lexsort((-marks, -disputes))[:count]
    return [int(at) for at in order if disputes[at] or marks[at]] or [len(first) // 2]


def close_up(
    title: str,
    image: np.ndarray,
    raters: Mapping[str, np.ndarray],
    samples: np.ndarray,
    prompted: Mapping[str, np.ndarray],
    *,
    of_methods: bool = False,
) -> CloseUp:
    """Crop a slice to what anyone marks. `samples` is (N, row, column), and N may be 0."""
    masks = [*raters.values(), *prompted.values(), *samples]
    marked = np.any([mask > 0 for mask in masks], axis=0)
    if of_methods and (by_raters := np.any([m > 0 for m in raters.values()], axis=0)).any():
        marked = by_raters
    window = _window(marked)
    classes = max(2, max(int(mask.max()) for mask in masks) + 1)
    raters, prompted = (
        {name: mask[window].astype(np.uint8) for name, mask in group.items() if mask.min() >= 0}
        for group in (raters, prompted)
    )
    drawn = samples[:, *window]
    grey = _grey(image[window], marked[window])
    return CloseUp(
        title=title,
        image=grey,
        raters=raters,
        prompted=prompted,
        samples=drawn[: None if of_methods else _SAMPLES_SHOWN].astype(np.uint8),
        uncertainty=_entropy(list(drawn), classes, grey.shape) if len(drawn) else None,
        disagreement=_entropy(list(raters.values()), classes, grey.shape),
        classes=classes,
    )


def _with_detail(row: CloseUp) -> list[CloseUp]:
    """`row`, and its most disputed part at full size if small objects would not show in it."""
    marked = np.any([mask > 0 for mask in (*row.raters.values(), *row.samples)], axis=0)
    if max(row.image.shape) < 2 * _DETAIL_SIDE or not marked.any():
        return [row]
    if marked[bounding_box(marked)].mean() > _SCATTERED:
        return [row]
    interest = uniform_filter(row.disagreement + marked / 100, _DETAIL_SIDE, mode="constant")
    centre = np.unravel_index(interest.argmax(), interest.shape)
    rows, columns = box = tuple(
        _span(2 * int(at), _DETAIL_SIDE, size)
        for at, size in zip(centre, marked.shape, strict=True)
    )
    detail = replace(
        row,
        title=f"{row.title}, detail",
        image=_grey(row.image[box], marked[box]),
        raters={name: mask[box] for name, mask in row.raters.items()},
        prompted={name: mask[box] for name, mask in row.prompted.items()},
        samples=row.samples[:, rows, columns],
        uncertainty=None if row.uncertainty is None else row.uncertainty[box],
        disagreement=row.disagreement[box],
    )
    return [row, detail]


def _span(twice_centre: int, side: int, size: int) -> slice:
    start = max(0, min((twice_centre - side) // 2, size - side))
    return slice(start, start + side)


def _window(marked: np.ndarray) -> tuple[slice, ...]:
    if not marked.any():
        return (slice(None), slice(None))
    box = bounding_box(marked)
    side = max(_SMALLEST_SIDE, round(_CONTEXT * max(part.stop - part.start for part in box)))
    sizes = zip(box, marked.shape, strict=True)
    return tuple(_span(part.start + part.stop, side, size) for part, size in sizes)


def _grey(image: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """Windowed on the marks and their surroundings. Air and bone would flatten soft tissue."""
    values = image.astype(np.float64)
    low, high = np.percentile(values, (0.5, 99.5))
    near = values[maximum_filter(marked, max(max(marked.shape) // 8, 5))]
    if near.size and (spread := np.ptp(ends := np.percentile(near, (3, 97)))):
        low, high = max(low, ends[0] - spread / 4), min(high, ends[1] + spread / 4)
    return (255 * np.clip((values - low) / ((high - low) or 1), 0, 1)).astype(np.uint8)


def _entropy(masks: Sequence[np.ndarray], classes: int, shape: tuple[int, ...]) -> np.ndarray:
    """Entropy of the label frequencies in bits, capped at 1: an even split between two labels."""
    entropy = np.zeros(shape, np.float32)
    for label in range(classes if masks else 0):
        entropy += entr(np.mean([mask == label for mask in masks], axis=0)) / np.log(2)
    return entropy.clip(0, 1)
