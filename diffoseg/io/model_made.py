"""Masks that a model drew. The mark is in a file's name or header, so it goes with the file."""

import gzip
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from diffoseg.io import read_raster
from diffoseg.io.raster import decoding
from diffoseg.utils.problems import collect

MARK = "model-made"
# Anywhere in the name, because copying a file may add to it.
_MARKED = re.compile(r"[-_. ]*model[-_ ]made", re.IGNORECASE)
_IN_HEADER = re.compile(rb"diffoseg model-made (\d+)")
_HEADER_BYTES = 1024

# One case's mask files, by rater and by whether the file is model-made.
MaskFiles = Mapping[tuple[str, bool], Path]


def is_marked(name: str) -> bool:
    return bool(_MARKED.search(name))


def marked(stem: str) -> str:
    return f"{stem}.{MARK}"


def unmarked(name: str) -> str:
    """Whose mask it stands for: alice.model-made is the model's guess at alice's."""
    if not is_marked(name):
        return name
    return _MARKED.sub("", name).strip("-_. ") or "model"


def one_each(files: MaskFiles) -> dict[str, Path]:
    """Each rater's file. A real mask takes the place of a model-made one."""
    return {rater: files.get((rater, False), path) for (rater, _), path in files.items()}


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
