"""Limiting a data set to the cases that a table lists."""

from contextlib import suppress
from pathlib import Path

from diffoseg.data.layouts.found import Found
from diffoseg.data.tables import NoHeader, Row, read_table
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import case_id, identity
from diffoseg.utils.problems import some

_FIX = "List the ids that `diffoseg check` shows, or set data.cases=null to read all cases."


def keep_listed(found: Found, path: Path) -> None:
    """A row names a case, a patient, or for LIDC a patient's nodule or one slice of it."""
    if not path.is_file():
        raise DiffosegError("data.cases names this, but there is no such file.", _FIX, path)
    groups: dict[tuple[str, str], list[str]] = {}
    for item in found.items:
        nodule = item.id.rpartition("_slice-")[0]
        for key in (("case", item.id), ("nodule", nodule), ("patient", item.patient)):
            groups.setdefault((key[0], identity(key[1])), []).append(item.id)
    for item in found.items:  # A case's folder stands for its patient, as in splits.csv.
        groups.setdefault(("patient", identity(item.id)), groups["patient", identity(item.patient)])
    kept, unknown = set(), []
    for row in _rows(path):
        kind, parts = _named(row)
        # A folder's name is escaped in its case's id, but people type it as they see it.
        spellings = ("_".join(parts), case_id(*parts))
        listed = [case for name in spellings for case in groups.get((kind, identity(name)), ())]
        kept.update(listed)
        if not listed or not any(parts):
            unknown.append(f"{spellings[0]!r} (line {row.line})")
    if unknown or not kept:
        cause = f"lists {some(unknown, 3)}, which the data lacks." if unknown else "lists no case."
        raise DiffosegError(cause, _FIX, path)
    found.notes.append(f"{path.name} keeps {len(kept):,} of the {len(found.items):,} cases.")
    found.items[:] = [item for item in found.items if item.id in kept]


def _rows(path: Path) -> list[Row]:
    for column in ("case", "patient"):
        with suppress(NoHeader):
            return read_table(path, [column])
    raise DiffosegError("has no column named case or patient.", "Give it such a header.", path)


def _named(row: Row) -> tuple[str, list[str]]:
    cells = row.cells
    if "case" in cells:
        return "case", [cells["case"]]
    below = [
        cells[name] if cells[name].casefold().startswith(name) else f"{name}-{cells[name]}"
        for name in ("nodule", "slice")
        if cells.get(name)
    ]
    return ("patient", "nodule", "case")[len(below)], [cells["patient"], *below]
