"""A figure of cases: the image, the raters' outlines, the model's masks and the uncertainty."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import Image

from diffoseg.report.closeups import CloseUp, close_up, disputed_slices
from diffoseg.report.colours import INK, PALETTE, PAPER
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, atomic

# Yellow and blue come first, as the pair that is easiest to tell apart.
_CLASS_COLOURS = tuple(PALETTE[index] for index in (4, 6, 5, 2, 3, 0, 1))
_DASHES = ("solid", "dashed", "dotted")
_FAINT = "#a5adba"
_HEAT = "magma"
# Lengths in tiles.
_GAP, _GROUP_GAP, _TITLE, _MARGIN, _HEADER, _LEGEND_LINE = 0.03, 0.12, 0.24, 0.14, 0.2, 0.17
_TILE_INCHES, _DPI = 1.15, 140
_MOST_PROMPTS = 8
_LETTER, _LONGEST_NAME = 0.075, 80


@dataclass(frozen=True)
class CasePicture:
    """One case to draw. Masks hold class indices, with 0 as the background.

    Attributes:
        image: (C, *S). The first channel is shown.
        raters: (*S) masks by rater name.
        samples: (N, *S). The first few are shown, and all give the uncertainty.
        prompted: The model's (*S) mask for each rater.
    """

    title: str
    image: np.ndarray
    raters: Mapping[str, np.ndarray]
    samples: np.ndarray
    prompted: Mapping[str, np.ndarray] = field(default_factory=dict)


def draw_cases(path: StrPath, cases: Sequence[CasePicture]) -> None:
    """Write a PNG with a row per case, zoomed to the lesion, on a volume's most disputed slice."""
    if not cases:
        raise DiffosegError("there are no cases to draw.", "Pass at least one.", path)
    png = render([_close_up(case) for case in cases])
    with atomic(Path(path)) as scratch:
        scratch.write_bytes(png)


def _close_up(case: CasePicture) -> CloseUp:
    title, image, samples = case.title, np.asarray(case.image[0]), np.asarray(case.samples)
    raters, prompted = (
        {name: np.asarray(mask) for name, mask in masks.items()}
        for masks in (case.raters, case.prompted)
    )
    if image.ndim == 3:
        (at,) = disputed_slices(list(raters.values()) or list(samples), count=1)
        title, image, samples = f"{title}, slice {at}", image[at], samples[:, at]
        raters, prompted = (
            {name: mask[at] for name, mask in masks.items()} for masks in (raters, prompted)
        )
    return close_up(title, image, raters, samples, prompted)


def render(rows: Sequence[CloseUp], raters: Sequence[str] = ()) -> bytes:
    """The figure as PNG bytes. `raters` fixes the order of colours across several figures."""
    return as_png(lambda: _Montage(rows, raters).figure)


def as_png(make: Callable[[], Figure]) -> bytes:
    return as_file(make, format="png", dpi=_DPI, facecolor=PAPER)


def as_file(make: Callable[[], Figure], **options: Any) -> bytes:
    # The settings of whoever calls must not turn names into TeX, or change the layout.
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams["text.parse_math"] = False
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        # Journals refuse Type 3 fonts.
        matplotlib.rcParams["pdf.fonttype"] = 42
        file = io.BytesIO()
        make().savefig(file, **options)
    return file.getvalue()


def _reduced(pixels: np.ndarray) -> np.ndarray:
    """Bytes, near to the size that shows. At full size a large image's tiles take gigabytes."""
    factor = int(max(pixels.shape) / (2 * _TILE_INCHES * _DPI))
    return np.asarray(Image.fromarray(pixels).reduce(factor)) if factor > 1 else pixels


def _greys(brightness: float) -> np.ndarray:
    """(256, 3): the bytes of each grey."""
    return np.repeat(brightness * np.arange(256)[:, None], 3, axis=1).astype(np.uint8)


class _Montage:
    """Tiles of side 1 on a single pair of axes, which draws far faster than axes for each."""

    def __init__(self, rows: Sequence[CloseUp], raters: Sequence[str]) -> None:
        self.prompts = list(dict.fromkeys(n for row in rows for n in row.prompted))[:_MOST_PROMPTS]
        shown = dict.fromkeys([*(name for row in rows for name in row.raters), *self.prompts])
        self.index = {name: i for i, name in enumerate(dict.fromkeys([*raters, *shown]))}
        self.classes = max(row.classes for row in rows)
        drawn = max(len(row.samples) for row in rows)
        groups = [
            ["Image", "Raters"],
            [f"As {_short(name, 12)}" for name in self.prompts],
            [f"Sample {i + 1}" for i in range(drawn)],
            ["Uncertainty"] * (drawn > 0) + ["Disagreement"],
        ]
        self.lefts: list[float] = []
        right = _MARGIN
        for group in filter(None, groups):
            self.lefts += [right + i * (1 + _GAP) for i in range(len(group))]
            right = self.lefts[-1] + 1 + _GROUP_GAP
        self.width = self.lefts[-1] + 1 + _MARGIN
        legend = [
            (_short(n, _LONGEST_NAME), self._colour(n), self._dashes(n), 2.4)
            for n in self.index
            if n in shown
        ]
        if self.classes > 2 and drawn:
            legend += [(f"Class {k}", _class_colour(k), "solid", 7) for k in range(1, self.classes)]
        self.key_width = max(1, 0.35 + _LETTER * max((len(key[0]) for key in legend), default=0))
        self.per_line = max(1, int((self.width - 1.3) / self.key_width))
        self.width = max(self.width, self.key_width + 1.3) if self.key_width > 1 else self.width
        bottom = _MARGIN + _HEADER + len(rows) * (1 + _TITLE)
        height = bottom + (-(-len(legend) // self.per_line) + 1) * _LEGEND_LINE + _MARGIN

        self.figure = Figure(figsize=(self.width * _TILE_INCHES, height * _TILE_INCHES))
        self.axes = self.figure.add_axes((0, 0, 1, 1))
        self.axes.set(xlim=(0, self.width), ylim=(height, 0), autoscale_on=False)
        self.axes.set_axis_off()
        for left, name in zip(self.lefts, (n for group in groups for n in group), strict=True):
            self._text(left + 0.5, _MARGIN + 0.07, name, ha="center", weight="bold", size=8)
        for number, row in enumerate(rows):
            self._row(row, _MARGIN + _HEADER + _TITLE + number * (1 + _TITLE))
        self._legend(legend, bottom + _LEGEND_LINE)

    def _row(self, row: CloseUp, top: float) -> None:
        self._text(_MARGIN, top - 0.09, _short(row.title, int(13 * self.width)), color=_FAINT)
        grey = row.image.astype(np.uint8)
        lefts = iter(self.lefts)
        self._tile(_greys(1)[grey], next(lefts), top)
        box = self._tile(_greys(0.55)[grey], next(lefts), top)
        # Later outlines are thinner, so that outlines that coincide all stay visible.
        marked = {name: mask for name, mask in row.raters.items() if mask.any()}
        widths = np.linspace(1.1, min(0.7 + 0.4 * len(marked), 2.6), len(marked))[::-1]
        widths = widths * (0.3 if max(row.image.shape) > 2 * _TILE_INCHES * _DPI else 1)
        for (name, mask), width in zip(marked.items(), widths, strict=True):
            self._outline(mask, box, self._colour(name), width, self._dashes(name))
        for name in self.prompts:
            left = next(lefts)
            if name in row.prompted:
                box = self._mask(grey, row.prompted[name], left, top, self._colour(name))
                if name in row.raters:
                    self._outline(row.raters[name], box, "white", 0.8, "dashed")
        *rest, last = lefts
        for left, mask in zip(rest, row.samples, strict=False):
            self._mask(grey, mask, left, top, _class_colour(1))
        heat = matplotlib.colormaps[_HEAT]
        if row.uncertainty is not None:
            self._tile(heat(row.uncertainty, bytes=True)[..., :3], rest[-1], top)
        self._tile(heat(row.disagreement, bytes=True)[..., :3], last, top)

    def _tile(self, pixels: np.ndarray, left: float, top: float) -> tuple[float, ...]:
        tall, wide = np.array(pixels.shape[:2]) / max(pixels.shape[:2])
        x, y = left + (1 - wide) / 2, top + (1 - tall) / 2
        box = (x, x + wide, y + tall, y)
        # Skipping pixels would break thin structures.
        smooth = "antialiased" if max(pixels.shape) > _TILE_INCHES * _DPI else "nearest"
        self.axes.imshow(_reduced(pixels), extent=box, aspect="auto", interpolation=smooth)
        return box

    def _mask(
        self, grey: np.ndarray, mask: np.ndarray, left: float, top: float, colour: str
    ) -> tuple[float, ...]:
        pixels = _greys(0.7)[grey]
        for label in range(1, self.classes):
            tint = to_rgb(colour if self.classes == 2 else _class_colour(label))
            pixels[mask == label] = 0.35 * pixels[mask == label] + 0.65 * 255 * np.array(tint)
        box = self._tile(pixels, left, top)
        if not mask.any():
            self._text(left + 0.5, top + 0.9, "empty", ha="center", size=7, backgroundcolor=PAPER)
        return box

    def _outline(
        self, mask: np.ndarray, box: tuple[float, ...], colour: str, width: float, dashes: str
    ) -> None:
        left, right, bottom, top = box
        for label in np.unique(mask[mask > 0]):
            inside = _reduced((mask == label) * np.uint8(255)) > 63
            if not inside.any():
                continue
            # Pixel centres, and a ring of background on the tile's edge that closes the outlines.
            y, x = (np.clip((np.arange(size + 2) - 0.5) / size, 0, 1) for size in inside.shape)
            self.axes.contour(
                left + x * (right - left),
                top + y * (bottom - top),
                np.pad(inside, 1).astype(float),
                levels=[0.5],
                colors=colour,
                linewidths=width,
                linestyles=dashes,
            )

    def _legend(self, keys: Sequence[tuple[str, str, str, float]], top: float) -> None:
        for number, (name, colour, dashes, width) in enumerate(keys):
            line, place = divmod(number, self.per_line)
            x, y = _MARGIN + place * self.key_width, top + line * _LEGEND_LINE
            self.axes.plot(
                [x, x + 0.16], [y, y], c=colour, ls=dashes, lw=width, solid_capstyle="butt"
            )
            self._text(x + 0.21, y, name)
        if self.prompts:
            below = top + -(-len(keys) // self.per_line) * _LEGEND_LINE
            note = "As a rater: the model's mask, under that rater's own outline in dashes."
            self._text(_MARGIN, below, note, color=_FAINT, size=8)
        left = self.lefts[-1]
        ramp = np.linspace(0, 1, 64)[None]
        self.axes.imshow(ramp, _HEAT, extent=(left, left + 1, top, top - 0.07), aspect="auto")
        self._text(left, top + 0.09, "agreed", color=_FAINT, size=8)
        self._text(left + 1, top + 0.09, "split", ha="right", color=_FAINT, size=8)

    def _colour(self, name: str) -> str:
        return PALETTE[self.index[name] % len(PALETTE)]

    def _dashes(self, name: str) -> str:
        return _DASHES[self.index[name] // len(PALETTE) % len(_DASHES)]

    def _text(self, x: float, y: float, text: str, **style: str | float) -> None:
        self.axes.text(x, y, text).set(**{"color": INK, "size": 9, "va": "center", **style})


def _class_colour(label: int) -> str:
    return _CLASS_COLOURS[(label - 1) % len(_CLASS_COLOURS)]


def _short(text: str, length: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= length else f"{text[: length - 4]}…{text[-3:]}"
