"""How diffoseg marks what a model drew, and knows it again.

A mask's mark is in its file's name or header, so it goes with the file. A planning system may
rewrite every tag of a structure set that it imports, so each contour also carries a signature: a
zigzag, smaller than a pixel, that passes no pixel's centre.
"""

import gzip
import re
from collections.abc import Mapping, Sequence
from colorsys import hsv_to_rgb
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from diffoseg.io import read_raster
from diffoseg.io.raster import decoding
from diffoseg.utils.problems import collect

MARK = "model-made"
# Anywhere in the name, because copying a file may add to it.
_MARKED = re.compile(r"[-_. ]*model[-_ ]made", re.IGNORECASE)
_IN_HEADER = re.compile(rb"diffoseg model-made (\d+)")
_HEADER_BYTES = 1024

MAKER = "diffoseg"
LABEL = "RESEARCH"
DESCRIPTION = "Made by an algorithm, for research only"
TITLE = f"RESEARCH ONLY, {MAKER}"
# Slicer keeps a segment's tags when it saves the file again.
SLICER_TAG = f"{MAKER}.algorithm:automatic|"

# Along and across an edge, in pixels. It adds no area, and is the same from either end.
_ZIGZAG = np.array(
    [
        [0.05, 0.11, 0.19, 0.29, 0.41, 0.51, 0.59, 0.65],
        [0.0, 0.2, -0.1, 0.14, -0.14, 0.1, -0.2, 0.0],
    ]
).T
# The most that a distance changes when both its ends are rounded to 0.01 mm.
_ROUNDING_MM = 0.018
# On smaller pixels than these, rounding leaves too little of the zigzag to tell it by.
_SMALLEST_PIXEL_MM = 0.2


def is_marked(name: str) -> bool:
    return bool(_MARKED.search(name))


def marked(stem: str) -> str:
    return f"{stem}.{MARK}"


def unmarked(name: str) -> str:
    """Whose mask it stands for: alice.model-made is the model's guess at alice's."""
    if not is_marked(name):
        return name
    return _MARKED.sub("", name).strip("-_. ") or "model"


def header_mark(mask: np.ndarray) -> str:
    """It gives the mask's size, because editors keep the header of a mask that is corrected."""
    return f"diffoseg {MARK} {np.count_nonzero(mask)}"


def has_header_mark(path: Path) -> bool:
    """Whether it is a prediction or a consensus of diffoseg's that nobody has edited."""
    with collect([]), decoding(path, "a mask"):  # A damaged file is reported when it is read.
        with (gzip.open if path.name.lower().endswith(".gz") else open)(path, "rb") as file:
            mark = _IN_HEADER.search(file.read(_HEADER_BYTES))
        return mark is not None and int(mark[1]) == np.count_nonzero(read_raster(path).values)
    return False


def colour(index: int) -> tuple[int, ...]:
    """Hues a golden angle apart, so that neighbours in a list differ."""
    return tuple(round(255 * part) for part in hsv_to_rgb(index * 0.382 % 1, 0.75, 0.95))


def slicer_colour(parts: Sequence[int]) -> str:
    return " ".join(f"{part / 255:.3f}" for part in parts)


def is_slicer_marked(tags: Mapping[str, str], index: int) -> bool:
    """Slicer gives every segment tags. Without any, diffoseg's files are known by their colours."""
    if (own := tags.get(f"Segment{index}_Tags")) is not None:
        return SLICER_TAG in own + "|"
    return tags.get(f"Segment{index}_Color") == slicer_colour(colour(index))


def signed(points: np.ndarray, normal: np.ndarray, pixel: float) -> np.ndarray:
    """(n, 3) millimetres, with the zigzag at the start of the first edge.

    Args:
        normal: The unit normal of the contour's plane.
        pixel: The shorter side of a pixel. The edge must be 0.7 of it long, and keep over 0.2 of
            it away from every centre.
    """
    along = (points[1] - points[0]) / np.linalg.norm(points[1] - points[0])
    zigzag = points[0] + pixel * _ZIGZAG @ [along, np.cross(normal, along)]
    return np.insert(points, 1, zigzag, axis=0)


def is_signed(points: np.ndarray) -> bool:
    """Whether a closed contour has the zigzag, wherever it starts and whichever way it runs."""
    if len(points) < len(_ZIGZAG):
        return False
    wanted = _distances(_ZIGZAG)[0]
    found = _distances(np.concatenate([points, points[: len(_ZIGZAG) - 1]]))
    pixels = found @ wanted / (wanted @ wanted)
    errors = np.abs(found - np.outer(pixels, wanted)).max(axis=1)
    return bool(((errors <= _ROUNDING_MM) & (pixels >= _SMALLEST_PIXEL_MM)).any())


def _distances(points: np.ndarray) -> np.ndarray:
    """For each run of as many points as the zigzag has, the distances between its points."""
    count = len(_ZIGZAG)
    apart = (np.linalg.norm(points[n:] - points[:-n], axis=1) for n in range(1, count))
    return np.hstack([sliding_window_view(each, count - n) for n, each in enumerate(apart, 1)])


def names_maker(texts: Sequence[str]) -> bool:
    """Whether one of a file's labels or descriptions is diffoseg's own."""
    return any(text == DESCRIPTION or text.startswith(TITLE) for text in texts)
