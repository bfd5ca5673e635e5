"""Pictures of cases: a row of tiles for each, with the image, the raters and the model's masks."""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from contourpy import contour_generator  # Matplotlib's own, without an artist for each mask.
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import Image

from diffoseg.report.closeups import CloseUp
from diffoseg.report.colours import INK, PALETTE, PAPER

# Yellow and blue come first, as the pair that is easiest to tell apart.
_CLASS_COLOURS = tuple(PALETTE[index] for index in (4, 6, 5, 2, 3, 0, 1))
_DASHES = ("solid", "dashed", "dotted")
_HEAT = "magma"
# Lengths in tiles.
_GAP, _TITLE, _MARGIN, _LINE, _LETTER = 0.04, 0.24, 0.14, 0.14, 0.065
_TILE_INCHES, _DPI = 1.15, 140
_MOST_PROMPTS, _LONGEST_NAME = 8, 80


class _Pen(NamedTuple):
    """A `colour` of None gives each class its own."""

    colour: str | None
    dashes: str = "solid"
    width: float = 0.8


class _Tile(NamedTuple):
    """(rows, columns, 3) bytes, the masks to outline on them, and a few words to print below."""

    pixels: np.ndarray
    outlines: Sequence[tuple[np.ndarray, _Pen]] = ()
    note: str = ""


class Plane(NamedTuple):
    """(rows, columns) bytes, and each rater's mask."""

    image: np.ndarray
    raters: Mapping[str, np.ndarray]


_Row = tuple[str, Iterable[_Tile | None]]


def render(rows: Sequence[CloseUp], raters: Sequence[str] = ()) -> bytes:
    """A PNG with a tile for each prompt and sample, and maps of the doubt.

    Args:
        raters: Fixes the order of colours across several figures.
    """
    prompts = list(dict.fromkeys(name for row in rows for name in row.prompted))[:_MOST_PROMPTS]
    pens = _pens([*(name for row in rows for name in row.raters), *prompts], raters)
    drawn, classes = max(len(row.samples) for row in rows), max(row.classes for row in rows)

    def filled(image: np.ndarray, mask: np.ndarray, colour: str | None = None) -> _Tile:
        pixels = _dimmed(image, 0.7)
        for label in range(1, classes):
            tint = np.array(to_rgb(colour if colour and classes == 2 else _class_colour(label)))
            pixels[mask == label] = 0.35 * pixels[mask == label] + 0.65 * 255 * tint
        return _Tile(pixels, note="" if mask.any() else "empty")

    def tiles(row: CloseUp) -> Iterator[_Tile | None]:
        yield from _image_and_raters(row, pens)
        for name in prompts:
            own = [(row.raters[name], _Pen("white", "dashed"))] if name in row.raters else []
            if name in row.prompted:
                yield filled(row.image, row.prompted[name], pens[name].colour)._replace(
                    outlines=own
                )
            else:
                yield None
        yield from (filled(row.image, mask) for mask in row.samples)
        yield from [None] * (drawn - len(row.samples))
        for doubt in [row.uncertainty] * (drawn > 0) + [row.disagreement]:
            heat = matplotlib.colormaps[_HEAT]
            yield None if doubt is None else _Tile(heat(doubt, bytes=True)[..., :3])

    columns = [f"As {_short(name, 12)}" for name in prompts]
    columns += [f"Sample {number + 1}" for number in range(drawn)]
    columns += ["Uncertainty"] * (drawn > 0) + ["Disagreement"]
    keys = list(pens.items())
    if classes > 2 and drawn:
        for k in range(1, classes):
            keys.append((f"Label {rows[0].label(k)}", _Pen(_class_colour(k), width=7)))
    note = "As a rater: the model's mask, under that rater's own outline in dashes. " * bool(
        prompts
    )
    note += "The maps run from black, where all agree, to pale yellow at an even split."
    return as_png(lambda: _sheet(columns, [(r.title, tiles(r)) for r in rows], keys, note))


def side_by_side(
    rows: Sequence[CloseUp],
    methods: Mapping[str, int],
    raters: Sequence[str] = (),
    *,
    note: str = "",
    ink: str = INK,
) -> Figure:
    """The raters' outlines beside each method's.

    Args:
        methods: How many of a row's samples, in turn, are each method's.
    """
    pens = _pens((name for row in rows for name in row.raters), raters)

    def tiles(row: CloseUp) -> Iterator[_Tile]:
        yield from _image_and_raters(row, pens)
        for masks in np.split(row.samples, np.cumsum(list(methods.values()))[:-1]):
            yield _outlined(row.image, [(mask, _Pen(None)) for mask in masks])

    keys, classes = list(pens.items()), max(row.classes for row in rows)
    for k in range(1, classes):
        name = f"One sample, label {rows[0].label(k)}" if classes > 2 else "One sample"
        keys.append((name, _Pen(_class_colour(k))))
    return _sheet(list(methods), [(row.title, tiles(row)) for row in rows], keys, note, ink)


def before_and_after(rows: Sequence[tuple[str, Plane, Plane]], raters: Sequence[str]) -> bytes:
    """A PNG of real cases, each beside the one that was made from it."""
    pens = _pens((name for _, before, _ in rows for name in before.raters), raters)
    tiles = [(t, [tile for p in pair for tile in _image_and_raters(p, pens)]) for t, *pair in rows]
    return as_png(lambda: _sheet(["Made", "Its masks"], tiles, list(pens.items()), ""))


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


def _pens(shown: Iterable[str], order: Sequence[str]) -> dict[str, _Pen]:
    names, count = dict.fromkeys(shown), len(PALETTE)
    return {
        name: _Pen(PALETTE[number % count], _DASHES[number // count % len(_DASHES)])
        for number, name in enumerate(dict.fromkeys([*order, *names]))
        if name in names
    }


def _image_and_raters(row: CloseUp | Plane, pens: Mapping[str, _Pen]) -> list[_Tile]:
    # Later outlines are thinner, so that outlines that coincide all stay visible.
    count = len(row.raters)
    widths = np.linspace(0.9, min(0.6 + 0.35 * count, 2.2), count)[::-1]
    outlines = [
        (mask, pens[name]._replace(width=width))
        for (name, mask), width in zip(row.raters.items(), widths, strict=True)
    ]
    return [_Tile(_dimmed(row.image, 1)), _outlined(row.image, outlines)]


def _outlined(image: np.ndarray, outlines: Sequence[tuple[np.ndarray, _Pen]]) -> _Tile:
    empty = sum(not mask.any() for mask, _ in outlines)
    return _Tile(_dimmed(image, 0.6), outlines, f"{empty} of {len(outlines)} empty" * (empty > 0))


def _dimmed(image: np.ndarray, brightness: float) -> np.ndarray:
    return np.repeat(brightness * np.arange(256)[:, None], 3, axis=1).astype(np.uint8)[image]


def _sheet(
    columns: Sequence[str],
    rows: Sequence[_Row],
    keys: Sequence[tuple[str, _Pen]],
    note: str,
    ink: str = INK,
) -> Figure:
    """Tiles of side 1 on a single pair of axes, which draws far faster than axes for each."""
    headers = [textwrap.fill(name, 15) for name in ("Image", "Raters", *columns)]
    keys = [(_short(name, _LONGEST_NAME), pen) for name, pen in keys]
    key_width = 0.3 + _LETTER * max((len(name) for name, _ in keys), default=0)
    width = max(len(headers) * (1 + _GAP) - _GAP, key_width)
    per_line, letters = int(width / key_width), int(width / _LETTER)
    below = textwrap.wrap(note, letters)
    top = _MARGIN + _LINE * max(header.count("\n") + 1 for header in headers)
    legend = top + len(rows) * (1 + _TITLE) + 1.2 * _LINE
    notes = legend + -(-len(keys) // per_line) * _LINE
    height = notes + len(below) * _LINE + _MARGIN / 2

    figure = Figure(figsize=((width + 2 * _MARGIN) * _TILE_INCHES, height * _TILE_INCHES))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=(-_MARGIN, width + _MARGIN), ylim=(height, 0), autoscale_on=False)
    axes.set_axis_off()
    style: dict[str, Any] = {"color": ink, "size": 8, "va": "center"}
    for column, header in enumerate(headers):
        axes.text(column * (1 + _GAP) + 0.5, top / 2 + 0.05, header, style, ha="center", weight=700)
    for number, (title, tiles) in enumerate(rows):
        y = top + _TITLE + number * (1 + _TITLE)
        axes.text(0, y - 0.09, _short(title, letters * 8 // 7), style, size=7, alpha=0.75)
        for column, tile in enumerate(tiles):
            if tile is not None:
                _draw(axes, tile, column * (1 + _GAP), y)
    for number, (name, pen) in enumerate(keys):
        line, place = divmod(number, per_line)
        x, y = place * key_width, legend + line * _LINE
        thick = max(pen.width, 2.4)
        axes.plot([x, x + 0.16], [y, y], c=pen.colour, ls=pen.dashes, lw=thick)
        axes.text(x + 0.21, y, name, style)
    for line, text in enumerate(below):
        axes.text(0, notes + line * _LINE, text, style, alpha=0.75)
    return figure


def _draw(axes: Axes, tile: _Tile, left: float, top: float) -> None:
    side = max(tile.pixels.shape[:2])
    tall, wide = np.array(tile.pixels.shape[:2]) / side
    x, y = left + (1 - wide) / 2, top + (1 - tall) / 2
    # Skipping pixels would break thin structures.
    smooth = "antialiased" if side > _TILE_INCHES * _DPI else "nearest"
    box = (x, x + wide, y + tall, y)
    axes.imshow(_reduced(tile.pixels), extent=box, aspect="auto", interpolation=smooth)
    thinning = 0.3 if side > 2 * _TILE_INCHES * _DPI else 1
    for mask, pen in tile.outlines:
        for label in np.unique(mask[mask > 0]):
            lines = [(x, y) + line * (wide, tall) for line in _contours(mask == label)]
            style: dict[str, Any] = {"ls": pen.dashes, "lw": pen.width * thinning}
            colour = pen.colour or _class_colour(int(label))
            axes.add_collection(LineCollection(lines, color=colour, **style), autolim=False)
    if tile.note:
        plate = {"color": PAPER, "pad": 1}
        axes.text(left + 0.5, top + 0.95, tile.note, ha="center", size=6.5, color=INK, bbox=plate)


def _contours(mask: np.ndarray) -> Any:
    """(points, 2) lines around a binary mask, as shares of its width and height."""
    inside = _reduced(mask * np.uint8(255)) > 63
    # Pixel centres, and a ring of background on the tile's edge that closes the outlines.
    y, x = (np.clip((np.arange(size + 2) - 0.5) / size, 0, 1) for size in inside.shape)
    return contour_generator(x, y, np.pad(inside, 1)).lines(0.5)


def _reduced(pixels: np.ndarray) -> np.ndarray:
    """Bytes, near to the size that shows. At full size a large image's tiles take gigabytes."""
    factor = int(max(pixels.shape) / (2 * _TILE_INCHES * _DPI))
    return np.asarray(Image.fromarray(pixels).reduce(factor)) if factor > 1 else pixels


def _class_colour(label: int) -> str:
    return _CLASS_COLOURS[(label - 1) % len(_CLASS_COLOURS)]


def _short(text: str, length: int) -> str:
    text = " ".join(text.split())
    end = length // 2 - 1
    return text if len(text) <= length else f"{text[: length - end - 1]}…{text[-end:]}"
