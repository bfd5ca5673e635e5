"""The part of a case worth looking at: one slice, zoomed to the lesion."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import maximum_filter, uniform_filter
from scipy.special import entr

from diffoseg.utils.boxes import bounding_box

_SAMPLES_SHOWN = 4
_SMALLEST_SIDE = 24
_CONTEXT = 1.6
# About the pixels of a tile, and the share of a crowded image that is marked.
_DETAIL_SIDE = 160
_SCATTERED = 0.2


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


def channel_to_show(image: np.ndarray) -> np.ndarray:
    """(C, *S) -> (*S). The red of a colour photograph alone can hide what was outlined."""
    return image.mean(0) if image.shape[:-2] == (3,) and image.dtype == np.uint8 else image[0]


def close_up(
    title: str,
    image: np.ndarray,
    raters: Mapping[str, np.ndarray],
    samples: np.ndarray,
    prompted: Mapping[str, np.ndarray],
    shown: int = _SAMPLES_SHOWN,
) -> CloseUp:
    """Crop a slice to what anyone marks. `samples` is (N, row, column), and N may be 0."""
    masks = [*raters.values(), *prompted.values(), *samples]
    marked = np.any([mask > 0 for mask in masks], axis=0)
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
        samples=drawn[:shown].astype(np.uint8),
        uncertainty=_entropy(list(drawn), classes, grey.shape) if len(drawn) else None,
        disagreement=_entropy(list(raters.values()), classes, grey.shape),
        classes=classes,
    )


def with_detail(row: CloseUp) -> list[CloseUp]:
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
