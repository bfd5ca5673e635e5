"""Tables of estimates, in which every figure has its number of patients."""

from collections.abc import Mapping, Sequence

from diffoseg.evaluation.measures import shown
from diffoseg.report.headline import Rows, Scores

# A title, the digits, and "+" if the sign always shows.
Column = tuple[str, int, str]


def table(corner: str, rows: Sequence[tuple[str, Scores]], columns: Mapping[str, Column]) -> Rows:
    """A figure of fewer patients than its row has says so itself."""
    body = []
    for name, figures in rows:
        counts = {key: figures[key]["patients"] for key in columns if key in figures}
        most = max(counts.values(), default=0)
        cells = (
            shown(figures.get(key), digits, sign)
            + (f" (n={counts[key]})" if counts.get(key, most) < most else "")
            for key, (_, digits, sign) in columns.items()
        )
        body.append([name, str(most), *cells])
    return [[corner, "Patients", *(title for title, *_ in columns.values())], *body]
