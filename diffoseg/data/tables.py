"""Reading CSV and TSV files as people and spreadsheets save them."""

import csv
import io
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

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
    path: Path,
    required: Sequence[str],
    *,
    quiet: bool = False,
    naming: Naming = list,
    verbatim: Collection[str] = (),
) -> list[Row]:
    """The rows under the first line that names every `required` column, by lower-case name.

    `naming` gives the columns' names for a header's lower-case cells. The `verbatim` columns keep
    their line breaks.
    """
    with decoding(path, "a CSV or TSV table"):
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise NoHeader(f"is over the limit of {MAX_TABLE_BYTES:,} bytes.", "Split it.")
        text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", _WINDOWS])
        header, reader = _find_header(text.unicode_markup, required, naming)
        if not (quiet or (text.original_encoding or "").startswith("utf")):
            log.warning(
                f"{path} is not UTF-8, so it is read as {text.original_encoding}. "
                "If names come out wrong, save it as CSV in UTF-8."
            )
        for name in header:
            if name and header.count(name) > 1:
                raise DiffosegError(f"has two columns named {name}.", "Remove or rename one.")
        rows = []
        for raw in reader:
            line, cells = reader.line_num, [tidied(cell) for cell in raw]
            if any(cells[len(header) :]):
                raise DiffosegError(
                    f"line {line} has more cells than the header.",
                    "Put quotes around values that hold the separator.",
                )
            cells = (cells + [""] * len(header))[: len(header)]
            if any(cells) and naming([folded(cell) for cell in cells]) != header:
                own = {k: v for k, v in zip(header, cells, strict=True) if k}
                own |= {k: v for k, v in zip(header, raw, strict=False) if k in verbatim}
                rows.append(Row(line, own))
        return rows


def _find_header(text: str | None, needed: Sequence[str], naming: Naming) -> tuple[list[str], Any]:
    """The first line with all of `needed`, and a CSV reader of the lines below it."""
    missing = list(needed)
    for delimiter in ",;\t|":
        lines = io.StringIO(text, newline=None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # Text that is no table at all.
            for cells in islice(reader, _HEADER_SEARCH_ROWS):
                header = naming([folded(cell) for cell in cells])
                missing = min(missing, [name for name in needed if name not in header], key=len)
                if not missing:
                    return header, reader
    raise (NearHeader if len(missing) == 1 else NoHeader)(
        f"has no column named {', '.join(missing)}.",
        f"Give it a header line with the columns {', '.join(needed)}.",
    )
