"""Rows of cells as aligned text, CSV, Markdown or LaTeX. Users' text never becomes markup."""

import csv
import io
import re
from collections.abc import Sequence

Cell = str | int | float | None
Rows = Sequence[Sequence[str]]

_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After \\, these would be read as its optional arguments.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    '"': r"\texttt{\char34}",
}


def as_csv(rows: Sequence[Sequence[Cell]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([inert(c) if isinstance(c, str) else c for c in row] for row in rows)
    return text.getvalue()


def inert(text: str) -> str:
    """`text`, after an apostrophe if a spreadsheet would otherwise run it as a formula."""
    return f"'{text}" if re.match(r"[\t\r]|\s*[=+\-@]", text) else text


def as_text(rows: Rows) -> str:
    cells = [[_one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(lines) + "\n"


def as_markdown(rows: Rows) -> str:
    header, *body = (
        [re.sub(r"([\\`*_\[\]<>|&~$!])", r"\\\1", _one_line(cell)) for cell in row] for row in rows
    )
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))


def latex_text(text: str) -> str:
    return _one_line(text).translate(str.maketrans(_LATEX))


def as_booktabs(rows: Rows, notes: Sequence[str] = ()) -> str:
    """Unlike the others, this takes cells that are markup already."""
    columns = len(rows[0])
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    below = [rf"\multicolumn{{{columns}}}{{l}}{{\footnotesize {note}}} \\" for note in notes]
    opening = rf"\begin{{tabular}}{{l{'c' * (columns - 1)}}}"
    lines = (opening, r"\toprule", header, r"\midrule", *body, r"\bottomrule", *below)
    return "\n".join([*lines, r"\end{tabular}", ""])


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)
