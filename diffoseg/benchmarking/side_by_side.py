"""A figure for a paper: the image, the raters and each method's samples, a row per case."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from diffoseg.data.case import Case
from diffoseg.report.closeups import (
    CloseUp,
    channel_to_show,
    close_up,
    disputed_slices,
    with_detail,
)
from diffoseg.report.colours import PALETTE
from diffoseg.report.pictures import as_file

SAMPLES_SHOWN = 6
_TILE_INCHES = 1.1

# A case's close-up, whose samples are every method's in turn, and how many each has.
FigureRow = tuple[CloseUp, Mapping[str, int]]


def figure_row(case: Case, labels: Sequence[int], samples: Mapping[str, np.ndarray]) -> FigureRow:
    """`samples` are (N, *S) classes by method. Of a volume, the most disputed slice is taken."""
    image, raters = channel_to_show(case.image), case.stack(list(case.masks), labels)
    drawn, title = np.concatenate(list(samples.values())), case.id
    if image.ndim == 3:
        (at,) = disputed_slices(raters, count=1)
        title, image, raters, drawn = f"{title}, slice {at}", image[at], raters[:, at], drawn[:, at]
    row = close_up(title, image, dict(zip(case.masks, raters, strict=True)), drawn, {}, len(drawn))
    return with_detail(row)[-1], {name: len(masks) for name, masks in samples.items()}


def side_by_side(rows: Sequence[FigureRow]) -> bytes:
    """As a PDF. Each outline is one mask."""

    def figure() -> Figure:
        titles = ["Image", "Raters", *rows[0][1]]
        size = (_TILE_INCHES * len(titles) + 0.4, _TILE_INCHES * len(rows) + 0.4)
        figure = Figure(size, layout="constrained")
        grid = figure.subplots(len(rows), len(titles), squeeze=False)
        for axes, title in zip(grid[0], titles, strict=True):
            axes.set_title(textwrap.fill(title, 16), fontsize=8)
        for tiles, (row, counts) in zip(grid, rows, strict=True):
            methods = np.split(row.samples, np.cumsum(list(counts.values()))[:-1])
            groups = [[], list(row.raters.values()), *map(list, methods)]
            for axes, masks in zip(tiles, groups, strict=True):
                _tile(axes, row.image, masks)
            tiles[0].set_ylabel(textwrap.fill(row.title, 22), fontsize=5)
        figure.supxlabel("Each colour is one rater's mask, or one sample.", fontsize=7)
        return figure

    return as_file(figure, format="pdf", dpi=300, metadata={"CreationDate": None})


def _tile(axes: Axes, image: np.ndarray, masks: Sequence[np.ndarray]) -> None:
    axes.imshow(image, "gray", vmin=0, vmax=255, interpolation="none")
    axes.set(xticks=[], yticks=[], autoscale_on=False)
    # A ring of background closes the outlines at the edge.
    y, x = (np.arange(-1, size + 1) for size in image.shape)
    # Later outlines are thinner, so that outlines that coincide all stay visible.
    widths = np.linspace(0.3, min(0.2 + 0.3 * len(masks), 1.1), len(masks))[::-1]
    for number, (mask, width) in enumerate(zip(masks, widths, strict=True)):
        for label in np.unique(mask[mask > 0]):
            inside = np.pad(mask == label, 1).astype(float)
            colour = PALETTE[number % len(PALETTE)]
            axes.contour(x, y, inside, [0.5], colors=colour, linewidths=width)
    if empty := sum(not mask.any() for mask in masks):
        axes.set_xlabel(f"{empty} of {len(masks)} empty", fontsize=5, labelpad=1)
