"""The picture of a point's result: where it is in the scan, and its outlines in three planes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from diffoseg.data.case import Case
from diffoseg.evaluation.report.pictures import INK, PALETTE, as_png
from diffoseg.utils.boxes import Box

_SMALLEST_SIDE_MM, _CONTEXT = 40, 1.8
_PLANES = ("Sagittal", "Coronal", "Axial")
_SAMPLE_COLOUR, _CONSENSUS_COLOUR, _POINT_COLOUR = PALETTE[0], PALETTE[4], PALETTE[5]
_RATER_COLOURS = (PALETTE[2], PALETTE[3], PALETTE[1], "white")


@dataclass(frozen=True)
class Overlay:
    """Masks in a (slice, row, column) box of a scan, and the fractional index of the point."""

    scan: Case
    index: np.ndarray
    samples: tuple[Box, np.ndarray]
    consensus: np.ndarray
    raters: Mapping[str, tuple[Box, np.ndarray]]
    window: tuple[float, float] | None

    def save(self, path: Path, caption: str) -> None:
        path.write_bytes(as_png(lambda: self._figure(caption)))

    def _figure(self, caption: str) -> Figure:
        box, samples = self.samples
        styles = {
            "Samples": ([(box, mask) for mask in samples], _SAMPLE_COLOUR, 0.5),
            "Consensus": ([(box, self.consensus)], _CONSENSUS_COLOUR, 1.6),
        }
        for number, (name, mask) in enumerate(self.raters.items()):
            styles[f"As {name}"] = ([mask], _RATER_COLOURS[number % len(_RATER_COLOURS)], 0.9)
        marked = np.argwhere(samples) if samples.any() else None
        start = np.array([side.start for side in box])
        middle = self.index if marked is None else marked[:, 1:].mean(0) + start
        half = max(_SMALLEST_SIDE_MM, _CONTEXT * (self._spacing * samples.shape[1:]).max()) / 2
        normals = [0, 0] if self.scan.image.ndim == 3 else [0, 0, 1, 2]

        figure = Figure(figsize=(12, 4.3))
        figure.subplots_adjust(0.01, 0.24, 0.99, 0.93, 0.03)
        for number, (axes, normal) in enumerate(
            zip(figure.subplots(1, len(normals)), normals, strict=True)
        ):
            view = _View(self.scan, axes, normal, round(middle[normal]))
            view.show_scan(self.window or (None, None))
            if number == 0:
                view.mark(self.index, "s", 22)
                axes.set_title("Whole slice", color=INK, size=10)
                continue
            for masks, colour, width in styles.values():
                for where, mask in masks:
                    view.outline(where, mask, colour, width)
            view.mark(self.index, "+", 8)
            view.zoom(middle, half)
        keys = [Line2D([], [], c=colour, lw=2, label=n) for n, (_, colour, _) in styles.items()]
        keys.append(Line2D([], [], c=_POINT_COLOUR, marker="+", ls="", label="Point"))
        figure.legend(
            handles=keys, loc=(0.005, 0.16), ncols=len(keys), frameon=False, labelcolor=INK
        )
        figure.text(0.012, 0.145, caption, color=INK, size=9, va="top", linespacing=1.4)
        return figure

    @property
    def _spacing(self) -> np.ndarray:
        return np.linalg.norm(self.scan.geometry.affine[:3, :3], axis=0)


class _View:
    """One plane of the scan in millimetres, turned as radiologists view it."""

    def __init__(self, scan: Case, axes: Axes, normal: int, at: int) -> None:
        self._volume = scan.image[0].reshape(-1, *scan.image.shape[-2:])
        self._axes, self._normal, self._at = axes, normal, at
        steps = scan.geometry.affine[:3, :3]
        world = np.abs(steps).argmax(0)
        # The later LPS axis runs down the picture, and z runs up it.
        self._down, self._across = sorted({0, 1, 2} - {normal}, key=lambda axis: -world[axis])
        signs = np.sign(steps[world, range(3)]) * np.where(world == 2, -1, 1)
        self._steps = signs * np.linalg.norm(steps, axis=0)
        axes.set_axis_off()
        axes.set_title(_PLANES[world[normal]], color=INK, size=10)

    def show_scan(self, window: tuple[float | None, float | None]) -> None:
        plane = self._plane(self._volume, self._at)
        left, top = self._place(np.full(3, -0.5))
        right, bottom = self._place(np.array(self._volume.shape) - 0.5)
        low, high = window
        self._axes.imshow(plane, "gray", vmin=low, vmax=high, extent=(left, right, bottom, top))
        self._axes.set(xlim=sorted((left, right)), ylim=sorted((top, bottom), reverse=True))

    def outline(self, box: Box, mask: np.ndarray, colour: str, width: float) -> None:
        cut = box[self._normal]
        if not cut.start <= self._at < cut.stop:
            return
        plane = np.pad(self._plane(mask, self._at - cut.start) > 0, 1)
        if plane.any():
            x, y = (
                np.arange(box[axis].start - 1, box[axis].stop + 1) * self._steps[axis]
                for axis in (self._across, self._down)
            )
            self._axes.contour(x, y, plane.astype(float), [0.5], colors=colour, linewidths=width)

    def mark(self, index: np.ndarray, marker: str, size: float) -> None:
        self._axes.plot(*self._place(index), marker, c=_POINT_COLOUR, ms=size, mfc="none", mew=1.2)

    def zoom(self, middle: np.ndarray, half: float) -> None:
        x, y = self._place(middle)
        self._axes.set(xlim=(x - half, x + half), ylim=(y + half, y - half))

    def _plane(self, volume: np.ndarray, at: int) -> np.ndarray:
        return volume.transpose(self._normal, self._down, self._across)[at]

    def _place(self, index: np.ndarray) -> np.ndarray:
        return (index * self._steps)[[self._across, self._down]]
