"""Close-ups of the best, typical and worst cases, chosen in one pass and in bounded memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from diffoseg.metrics.packing import PackedMasks, join
from diffoseg.report.closeups import (
    CloseUp,
    channel_to_show,
    close_up,
    disputed_slices,
    with_detail,
)

_SHOWN = 3
_MIDDLING_KEPT = 15
_SLICES_OF_A_VOLUME = 2


@dataclass(frozen=True)
class GalleryCase:
    case: str
    score: float
    rows: Sequence[CloseUp]


class Gallery:
    """Keeps the lowest and highest scores so far, and those nearest the running median."""

    def __init__(self, shown: int = _SHOWN) -> None:
        self._shown = shown
        self._scores: dict[str, float] = {}
        self._kept: dict[str, GalleryCase] = {}

    def __len__(self) -> int:
        return len(self._scores)

    def offer(self, case: str, score: float, draw: Callable[[], Sequence[CloseUp]]) -> None:
        """`draw` is called only if the case is kept."""
        self._scores[case] = score
        ranked = sorted([*self._kept, case], key=self._scores.__getitem__)
        inner = ranked[self._shown : -self._shown]
        dropped = self._by_distance_from_median(inner)[_MIDDLING_KEPT:]
        if case not in dropped:
            self._kept[case] = GalleryCase(case, score, draw())
        for name in dropped:
            self._kept.pop(name, None)

    def ranking(self) -> list[str]:
        """Every case offered, from the highest score down."""
        return sorted(self._scores, key=self._scores.__getitem__)[::-1]

    def highest(self) -> list[GalleryCase]:
        return [self._kept[case] for case in self.ranking()[: self._shown]]

    def thirds(self) -> list[list[GalleryCase]]:
        """The lowest, the typical and the highest. With few cases, some lists are empty."""
        ranked = sorted(self._kept, key=self._scores.__getitem__)
        ends = min(self._shown, (len(ranked) + 1) // 3)
        inner = self._by_distance_from_median(ranked[ends : len(ranked) - ends])
        groups = (ranked[:ends], inner[: self._shown], ranked[::-1][:ends])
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
) -> list[CloseUp]:
    """A row or two for a (C, *S) slice, and a row for each of a volume's most disputed slices."""
    shape = image.shape[-2:]

    def row(name: str, pixels: np.ndarray, rows: slice) -> CloseUp:
        raters_here, prompted_here = (
            {name: mask.labels(0, rows).reshape(shape) for name, mask in masks.items()}
            for masks in (raters, prompted or {})
        )
        drawn = [samples.labels(i, rows) for i in range(len(samples))] if samples else []
        return close_up(name, pixels, raters_here, np.reshape(drawn, (-1, *shape)), prompted_here)

    if image.ndim == 3:
        return with_detail(row(title, channel_to_show(image), slice(None)))
    span = join(list(raters.values())).box()[0]
    span = span if span.stop else slice(0, None)
    found = disputed_slices((mask.labels(0, span) for mask in raters.values()), slices)
    return [
        row(f"{title}, slice {at}", image[0, at], slice(at, at + 1))
        for at in (span.start + at for at in found)
    ]
