"""Reading CSV and TSV files as people and spreadsheets save them."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from bs4 import UnicodeDammit

from diffoseg.io.raster import decoding
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import folded, tidied

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
MAX_TABLE_BYTES = 2**28
_WINDOWS = "windows-1252"
_HEADER_SEARCH_ROWS = 50

Naming = Callable[[list[str]], list[str]]


class NoHeader(DiffosegError):
    """The file is not the kind of table that was asked for."""


class NearHeader(NoHeader):
    """It lacks just one column, so it may well be meant as that table."""


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]


def read_table(
    path: Path, required: Sequence[str], *, quiet: bool = False, naming: Naming = list
) -> list[Row]:
    """The rows under the first line that names every `required` column, by lower-case name.

    Args:
        naming: Gives the columns' names for a header's lower-case cells.
    """
    with decoding(path, "a CSV or TSV table"):
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise NoHeader(f"is over the limit of {MAX_TABLE_BYTES:,} bytes.", "Split it.", path)
        text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", _WINDOWS])
        nearest: list[str] = []
        for delimiter in ",;\t|":
            reader = csv.reader(
                io.StringIO(text.unicode_markup, newline=None),
                delimiter=delimiter,
                skipinitialspace=True,
            )
            header = _find_header(reader, required, naming)
            present = [name for name in required if name in header]
            if len(present) == len(required):
                if not (quiet or (text.original_encoding or "").startswith("utf")):
                    log.warning(
                        f"{path} is not UTF-8, so it is read as {text.original_encoding}. "
                        "If names come out wrong, save it as CSV in UTF-8."
                    )
                return _rows(header, [(reader.line_num, row) for row in reader], naming)
            nearest = max(nearest, present, key=len)
    missing = [name for name in required if name not in nearest]
    raise (NearHeader if len(missing) == 1 else NoHeader)(
        f"has no column named {', '.join(missing)}.",
        f"Give it a header line with the columns {', '.join(required)}.",
        path,
    )


def _find_header(lines: Iterator[list[str]], required: Sequence[str], naming: Naming) -> list[str]:
    """The first line with all of `required`, else the nearest."""
    best: set[str] = set()
    with suppress(csv.Error):  # Text that is no table at all.
        for cells in islice(lines, _HEADER_SEARCH_ROWS):
            header = naming([folded(cell) for cell in cells])
            if set(required) <= set(header):
                return header
            best = max(best, set(required) & set(header), key=len)
    return list(best)


def _rows(header: list[str], lines: list[tuple[int, list[str]]], naming: Naming) -> list[Row]:
    for name in header:
        if name and header.count(name) > 1:
            raise DiffosegError(f"has two columns named {name}.", "Remove or rename one.")
    rows = []
    for line, raw in lines:
        cells = [tidied(cell) for cell in raw]
        if any(cells[len(header) :]):
            raise DiffosegError(
                f"line {line} has more cells than the header.",
                "Put quotes around values that hold the separator.",
            )
        cells = (cells + [""] * len(header))[: len(header)]
        if any(cells) and naming([folded(cell) for cell in cells]) != header:
            rows.append(Row(line, {k: v for k, v in zip(header, cells, strict=True) if k}))
    return rows
