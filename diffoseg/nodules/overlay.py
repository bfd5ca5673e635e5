"""The picture of a point's result: where it is in the scan, and its outlines in three planes.

Pillow draws it in a small part of the time that Matplotlib takes, which counts for a cohort.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from diffoseg.nodules.measuring import Measurement
from diffoseg.nodules.outlining import Outliner
from diffoseg.report.colours import INK, PALETTE, PAPER
from diffoseg.utils.boxes import Box

_SMALLEST_SIDE_MM, _CONTEXT = 40, 1.8
_PLANES = ("Sagittal", "Coronal", "Axial")
# The patient's sides at the low and the high end of each LPS axis.
_SIDES = (("R", "L"), ("A", "P"), ("I", "S"))
_SCALE_BARS_MM = (1, 2, 5, 10, 20, 50, 100, 200)
_THIN, _BOLD, _POINT = PALETTE[0], PALETTE[4], PALETTE[5]
RATER_COLOURS = (PALETTE[2], PALETTE[3], PALETTE[1], "white")
# In pixels.
_PANEL, _GAP, _LINE = 264, 8, 20
_WIDTH = 4 * _PANEL + 5 * _GAP


@dataclass(frozen=True)
class Outlines:
    """(N, *box) masks in a (slice, row, column) box of the scan."""

    name: str
    box: Box
    masks: np.ndarray
    colour: str = _THIN
    width: int = 1


def save_overlay(
    folder: Path, found: Measurement, drawn: Sequence[Outlines], title: str, caption: str
) -> None:
    """The measured outline lies over the first of `drawn`. That, else the point, is centred."""
    scan, first = found.outliner.scan, drawn[0]
    measured = Outlines("Measured outline", found.outline.box, found.outline.inside[None], _BOLD, 2)
    layers = [first, measured, *drawn[1:]]
    lines = [*caption.splitlines(), *(f"Warning: {warning}." for warning in found.warnings)]
    spacing = np.linalg.norm(scan.geometry.affine[:3, :3], axis=0)
    votes, middle = np.count_nonzero(first.masks, 0), found.outliner.index
    if votes.any():
        middle = np.add(ndimage.center_of_mass(votes), [side.start for side in first.box])
    side = max(_SMALLEST_SIDE_MM, _CONTEXT * (spacing * votes.shape).max())
    picture = Image.new("RGB", (_WIDTH, _PANEL + (len(lines) + 3) * _LINE + 2 * _GAP), PAPER)
    pen = ImageDraw.Draw(picture)
    pen.text((_GAP, 3), " ".join(title.split()), INK, _font(15))
    for number, normal in enumerate([0, 0] if scan.image.ndim == 3 else [0, 0, 1, 2]):
        view = _View(found.outliner, normal, middle, side if number else None)
        for layer in layers if number else ():
            view.outline(layer)
        view.annotate(found.outliner.index, boxed=not number)
        left = _GAP + number * (_PANEL + _GAP)
        picture.paste(view.picture, (left, 2 * _LINE + 2))
        pen.text((left, _LINE + 5), view.name if number else "Whole slice", INK, _font(12))
    x, y = float(_GAP), 2 * _LINE + _PANEL + _GAP
    for name, colour in [*((layer.name, layer.colour) for layer in layers), ("Point", _POINT)]:
        pen.line((x, y + 8, x + 16, y + 8), colour, 3)
        pen.text((x + 22, y), " ".join(name.split()), INK, _font(12))
        x += 40 + pen.textlength(" ".join(name.split()), _font(12))
    for number, line in enumerate(lines, start=1):
        pen.text((_GAP, y + number * _LINE), line, INK, _font(12))
    picture.save(folder / "overlay.png", compress_level=1)


class _View:
    """One plane through `middle`, turned as radiologists view it, `side` millimetres wide."""

    def __init__(
        self, outliner: Outliner, normal: int, middle: np.ndarray, side: float | None
    ) -> None:
        scan, scans = outliner.scan, outliner.model.profile.scans
        steps = scan.geometry.affine[:3, :3]
        self._world, self._normal, self._at = np.abs(steps).argmax(0), normal, round(middle[normal])
        self.name = _PLANES[self._world[normal]]
        # The later LPS axis runs down the picture, and z runs up it.
        self._axes = sorted({0, 1, 2} - {normal}, key=lambda axis: -self._world[axis])
        signs = np.sign(steps[self._world, range(3)]) * np.where(self._world == 2, -1, 1)
        signed = (signs * np.linalg.norm(steps, axis=0))[self._axes]
        shape = np.array(scan.volume_shape)
        if side is None:
            middle, side = (shape - 1) / 2, np.abs(signed * shape[self._axes]).max()
        self._side, self._voxels_per_pixel = side, side / _PANEL / signed
        self._corner = middle[self._axes] + 0.5 - self._voxels_per_pixel * _PANEL / 2
        box = [slice(self._at, self._at + 1)] * 3
        edges = np.sort([self._corner, self._corner + self._voxels_per_pixel * _PANEL], 0)
        for axis, (first, last) in zip(self._axes, edges.T, strict=True):
            box[axis] = slice(max(int(first) - 1, 0), int(last) + 2)
        plane = self._plane(scan.block(tuple(box))[0], 0).astype(np.float32)
        low, high = scans.display_window if scans else (plane.min(), plane.max())
        grey = (plane.clip(low, high) - low) * (255 / max(high - low, 1e-12))
        start = [box[axis].start for axis in self._axes]
        self.picture = self._placed(grey.astype(np.uint8), start).convert("RGB")

    def outline(self, layer: Outlines) -> None:
        cut, edges = layer.box[self._normal], np.zeros((_PANEL, _PANEL), bool)
        start = [layer.box[axis].start - 1 for axis in self._axes]
        for mask in layer.masks if cut.start <= self._at < cut.stop else ():
            plane = self._plane(mask, self._at - cut.start) > 0
            if plane.any():
                inside = np.asarray(self._placed(np.pad(plane, 1) * np.uint8(255), start)) > 127
                edges[1:] |= inside[1:] != inside[:-1]
                edges[:, 1:] |= inside[:, 1:] != inside[:, :-1]
        edges = ndimage.maximum_filter(edges, layer.width)
        self.picture.paste(layer.colour, mask=Image.fromarray(edges))

    def annotate(self, index: np.ndarray, *, boxed: bool) -> None:
        pen = ImageDraw.Draw(self.picture)
        y, x = (index[self._axes] + 0.5 - self._corner) / self._voxels_per_pixel
        if boxed:
            pen.rectangle((x - 12, y - 12, x + 12, y + 12), outline=_POINT, width=2)
        else:
            pen.line((x - 4, y, x + 4, y), _POINT)
            pen.line((x, y - 4, x, y + 4), _POINT)
        style: dict = {"fill": INK, "font": _font(12), "stroke_width": 1, "stroke_fill": PAPER}
        left, right = _SIDES[self._world[self._axes[1]]]
        pen.text((4, _PANEL / 2), left, anchor="lm", **style)
        pen.text((_PANEL - 4, _PANEL / 2), right, anchor="rm", **style)
        bar = min(_SCALE_BARS_MM, key=lambda length: abs(length - self._side / 5))
        end = 8 + bar / self._side * _PANEL
        pen.rectangle((8, _PANEL - 11, end, _PANEL - 7), INK, PAPER)
        pen.text((8, _PANEL - 13), f"{bar} mm", anchor="ld", **style)

    def _plane(self, volume: np.ndarray, at: int) -> np.ndarray:
        return volume.transpose(self._normal, *self._axes)[at]

    def _placed(self, plane: np.ndarray, start: Sequence[int]) -> Image.Image:
        (down, across), (top, left) = self._voxels_per_pixel, self._corner - start
        mapping = Image.Transform.AFFINE, (across, 0, left, 0, down, top)
        source = Image.fromarray(np.ascontiguousarray(plane))
        return source.transform((_PANEL, _PANEL), *mapping, Image.Resampling.BILINEAR)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """Matplotlib's, without importing it. Pillow's own lacks most letters that names have."""
    package = Path(getattr(find_spec("matplotlib"), "origin", "")).parent
    return ImageFont.truetype(package / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)
