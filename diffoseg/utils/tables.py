"""Rows of cells as aligned text, CSV, Markdown or LaTeX. Text never becomes markup."""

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


def as_latex(rows: Rows) -> str:
    escapes = str.maketrans(_LATEX)
    header, *body = (
        " & ".join(_one_line(cell).translate(escapes) for cell in row) + r" \\" for row in rows
    )
    opening = rf"\begin{{tabular}}{{l{'c' * (len(rows[0]) - 1)}}}"
    lines = (opening, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}")
    return "\n".join(lines) + "\n"


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)
