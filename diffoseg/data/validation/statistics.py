"""A case in a few numbers, cheap enough to take for every slice of a large data set."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import ndimage

from diffoseg.data.case import Case
from diffoseg.utils.boxes import bounding_box

_MAX_SAMPLE = 2**20
# As a fraction of the largest piece.
_SPECK = 0.05
_RATERS_COMPARED = 4
_FOREGROUND_QUANTILES = np.array([0.005, 0.995])


@dataclass(frozen=True, slots=True)
class CaseStats:
    """Intensity figures have one value per channel.

    Attributes:
        foreground_range: The 0.5 and 99.5 percentiles under the union of the masks.
        raters: Those who read the case.
        box: The bounding box of the union of the masks.
        disputed_size: Pixels on which the raters differ.
        largest_disputed_slice: The most of them in one slice.
        empty: The raters whose mask is empty.
        objects: The connected pieces of the union, leaving out specks.
        object_size: Their median count of pixels.
        thickness: Four times the union's area over its outline, in plane: a disc's diameter.
        crossings: Of two raters, in how many separate places each marks what the other does not.
            It is 0 if their masks are nested. Of a volume, the lesion's middle slice counts.
    """

    id: str
    patient: str
    split: str
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    physical: bool
    dtype: str
    minimum: tuple[float, ...]
    maximum: tuple[float, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    foreground_range: tuple[tuple[float, float], ...] | None
    raters: tuple[str, ...]
    box: tuple[slice, ...] | None
    union_size: int
    disputed_size: int
    largest_disputed_slice: int
    empty: tuple[str, ...] = ()
    model_made: frozenset[str] = frozenset()
    objects: int = 0
    object_size: float = 0
    thickness: float = 0
    crossings: float = 0
    has_image: bool = True


def measure(case: Case, split: str) -> CaseStats:
    shape = case.image.shape[1:]
    pixels = case.image.reshape(len(case.image), -1) if case.has_image else np.zeros((1, 1))
    sample = _sample(pixels).astype(np.float64)
    union = np.zeros(shape, bool)
    for mask in case.masks.values():
        np.logical_or(union, mask, out=union)
    box = bounding_box(union) if union.any() else None
    foreground, by_slice, shapes = None, [0], (0, 0.0, 0.0)
    if box is not None:
        inside = np.sort(_sample(case.image[:, *box][:, union[box]]), axis=1)
        places = np.rint(_FOREGROUND_QUANTILES * (inside.shape[1] - 1)).astype(int)
        foreground = tuple((float(low), float(high)) for low, high in inside[:, places])
        first, *others = (mask[box] for mask in case.masks.values())
        disputed = np.zeros(first.shape, bool)
        for mask in others:
            disputed |= mask != first
        planes = disputed if disputed.ndim == 3 else disputed[None]
        by_slice = [int(np.count_nonzero(plane)) for plane in planes]
        shapes = _objects(union[box])
    return CaseStats(
        id=case.id,
        patient=case.patient,
        split=split,
        shape=shape,
        spacing=case.geometry.spacing,
        physical=case.geometry.physical,
        dtype=case.image.dtype.name,
        minimum=tuple(map(float, pixels.min(axis=1))),
        maximum=tuple(map(float, pixels.max(axis=1))),
        mean=tuple(sample.mean(axis=1).tolist()),
        std=tuple(sample.std(axis=1).tolist()),
        foreground_range=foreground,
        raters=tuple(case.masks),
        box=box,
        union_size=int(np.count_nonzero(union)),
        disputed_size=sum(by_slice),
        largest_disputed_slice=max(by_slice),
        empty=tuple(rater for rater, mask in case.masks.items() if not mask.any()),
        model_made=case.model_made,
        objects=shapes[0],
        object_size=shapes[1],
        thickness=shapes[2],
        crossings=_crossings([mask[box] for mask in case.masks.values()]) if box else 0,
        has_image=case.has_image,
    )


def _objects(marked: np.ndarray) -> tuple[int, float, float]:
    pieces = ndimage.label(marked, np.ones((3,) * marked.ndim))[0]
    sizes = np.bincount(pieces[marked])[1:]
    sizes = sizes[sizes >= _SPECK * sizes.max()]
    edges = sum(
        np.count_nonzero(np.diff(marked, axis=axis, prepend=False, append=False))
        for axis in (-2, -1)
    )
    # Pixel edges overstate a round outline by 4 / pi.
    return len(sizes), float(np.median(sizes)), 16 / np.pi * np.count_nonzero(marked) / edges


def _crossings(masks: list[np.ndarray]) -> float:
    planes = [(m[len(m) // 2] if m.ndim == 3 else m) > 0 for m in masks[:_RATERS_COMPARED]]
    counts = [
        min(ndimage.label(own, np.ones((3, 3)))[1] for own in (first > second, second > first))
        for first, second in pairwise(planes)
    ]
    return sum(counts) / max(len(counts), 1)


def _sample(pixels: np.ndarray) -> np.ndarray:
    # An odd stride does not fall on the same few columns of a power-of-two image.
    return pixels[:, :: pixels.shape[1] // _MAX_SAMPLE | 1]
