"""Tables whose rows name cases: which ones to read, and their attributes."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from diffoseg.data.case import CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.tables import NoHeader, Row, read_table
from diffoseg.utils.console import counted
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.groups import Groups, is_missing, is_same_value, why_no_groups
from diffoseg.utils.names import case_id, folded, identity
from diffoseg.utils.problems import some
from diffoseg.utils.tables import inert

_LIST_FIX = "List the ids that `diffoseg check` shows, or set data.cases=null to read all cases."
_JOIN_FIX = "Give it a case or a patient column with the ids that the data has, such as {}."


class _Index:
    """Finds the cases of a row, which names a case, a patient, or LIDC's nodule or slice."""

    def __init__(self, entries: Sequence[CaseFiles]) -> None:
        self._cases: dict[tuple[str, str], list[CaseFiles]] = {}
        for case in entries:
            nodule = case.id.rpartition("_slice-")[0]
            for kind, name in (("case", case.id), ("nodule", nodule), ("patient", case.patient)):
                self._cases.setdefault((kind, identity(name)), []).append(case)
        for case in entries:  # A case's folder stands for its patient, whose DICOM id few know.
            own = self._cases["patient", identity(case.patient)]
            self._cases.setdefault(("patient", identity(case.id)), own)
        self.levels = ("nodule", "slice") * any("_slice-" in case.id for case in entries)

    def find(self, row: Row, levels: Sequence[str]) -> tuple[str, list[CaseFiles]]:
        """The id as the row spells it, and its cases."""
        if "case" in (cells := row.cells):
            kind, parts = "case", [cells["case"]]
        else:
            below = [(name, cells[name]) for name in levels if cells.get(name)]
            kind, parts = ("patient", "nodule", "case")[len(below)], [cells["patient"]]
            parts += [c if c.casefold().startswith(name) else f"{name}-{c}" for name, c in below]
        # A folder's name is escaped in its case's id, but people type it as they see it.
        typed = "_".join(parts)
        spellings = (typed, case_id(*parts), _as_text(typed)) if any(parts) else ()
        found = (self._cases.get((kind, identity(name))) for name in spellings)
        return typed, next(filter(None, found), [])


def _as_text(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it."""
    return cell[1:] if cell and inert(cell[1:]) == cell else cell


def _rows(setting: str, file: str, fix: str) -> tuple[Path, list[Row]]:
    if not (path := Path(file)).is_file():
        raise DiffosegError(f"data.{setting} names this, but there is no such file.", fix, path)
    for column in ("case", "patient"):
        with suppress(NoHeader):
            return path, read_table(path, [column])
    raise DiffosegError("has no column named case or patient.", "Give it such a header.", path)


def keep_listed(dataset: Dataset) -> None:
    if dataset.options.cases is None:
        return
    path, rows = _rows("cases", dataset.options.cases, _LIST_FIX)
    index, kept, unknown = _Index(dataset.entries), set[str](), []
    for row in rows:
        name, cases = index.find(row, ("nodule", "slice"))
        kept.update(case.id for case in cases)
        if not cases:
            unknown.append(f"{name!r} (line {row.line})")
    if unknown or not kept:
        cause = f"lists {some(unknown, 3)}, which the data lacks." if unknown else "lists no case."
        raise DiffosegError(cause, _LIST_FIX, path)
    dataset.notes.append(f"{path.name} keeps {len(kept):,} of the {len(dataset.entries):,} cases.")
    dataset.entries = [case for case in dataset.entries if case.id in kept]


def join_attributes(dataset: Dataset) -> None:
    """Add the columns of data.attributes to the cases' own. A synthetic case keeps its own."""
    if dataset.options.attributes is None:
        return
    path, rows = _rows("attributes", dataset.options.attributes, "Check the path.")
    index, entries = _Index(dataset.entries), dataset.entries
    keys = {"case", "patient", *index.levels, *["source"] * any(e.source for e in entries)}
    if not (columns := [name for row in rows[:1] for name in row.cells if name not in keys]):
        raise DiffosegError("holds no attributes.", "Give it a column and a row for each.", path)
    lines: dict[tuple[str, str], int] = {}
    matched, unknown, patients = set(), [], dict[str, CaseFiles]()
    for row in rows:
        name, cases = index.find(row, index.levels)
        if not cases:
            unknown.append(f"{name!r} (line {row.line})")
        values = {key: _as_text(row.cells[key]) for key in columns}
        values = {key: value for key, value in values.items() if not is_missing(value)}
        for case in (case for case in cases if "case" in row.cells or not case.source):
            matched.add(case.id)
            _check_patient(case, row, patients, path)
            for key in values.keys() & case.attributes.keys():
                _check_value(case, key, values[key], row.line, lines.get((case.id, key)), path)
            lines |= {(case.id, key): row.line for key in values}
            case.attributes = {**case.attributes, **values}
    if not matched:
        cause = f"names none of the data's cases. It lists {some(unknown, 3)}."
        raise DiffosegError(cause, _JOIN_FIX.format(some([e.id for e in entries], 2)), path)
    if unknown:
        dataset.warnings.append(
            f"{path.name} has {counted(len(unknown), 'row')} that no case matches: "
            f"{some(unknown, 3)}."
        )
    if bare := [case.id for case in entries if case.id not in matched and not case.source]:
        dataset.warnings.append(
            f"{path.name} has no row for {counted(len(bare), 'case')}: {some(bare, 3)}."
        )


def _check_patient(case: CaseFiles, row: Row, firsts: dict[str, CaseFiles], path: Path) -> None:
    if "case" not in row.cells or is_missing(patient := row.cells.get("patient", "")):
        return
    first = firsts.setdefault(identity(patient), case)
    if identity(first.patient) != identity(case.patient):
        raise DiffosegError(
            f"gives {first.id} and {case.id} to the one patient {patient}, but the data has them "
            "as two, who could fall into different splits.",
            "Name the patients with data.patient, or with a patient column in the data's table.",
            path,
        )


def _check_value(
    case: CaseFiles, key: str, value: str, line: int, earlier_line: int | None, path: Path
) -> None:
    if not (is_missing(earlier := case.attributes[key]) or is_same_value(earlier, value)):
        where = f"line {earlier_line}" if earlier_line else "the data's own table"
        raise DiffosegError(
            f"{key} has conflicting values for {case.id}: {earlier!r} in {where}, and {value!r} "
            f"in line {line}.",
            "Correct one. If a patient's cases differ, give a row for each, in a case column.",
            path,
        )


def attribute_named(name: str, known: Iterable[str]) -> str:
    """The one of `known` that a user means."""
    if (key := folded(name)) in (known := list(dict.fromkeys(known))):
        return key
    fix = suggest(key, known) if known else "Give their table with --set data.attributes=FILE."
    raise DiffosegError(f"the cases have no attribute {name!r}.", fix)


def groups_of(name: str, values: Sequence[str]) -> Groups:
    """Of the training cases' `values`, or an error if they are not fit to learn from."""
    groups = Groups.of(values)
    if not groups.names:
        raise DiffosegError(f"no training case has a value of {name}.", "Add some to its table.")
    if why := why_no_groups(values):
        raise DiffosegError(f"{name} {why.cause}.", why.fix)
    return groups


def refuse_empty_groups(name: str, groups: Groups, values: Iterable[str]) -> None:
    """`groups` are those of the training cases, and `values` those of all."""
    named = () if groups.of_numbers else map(groups.name_of, values)
    if empty := sorted(set(named) - {"", *groups.names}):
        raise DiffosegError(
            f"there is no training case whose {name} is {some([*map(repr, empty)], 3)}.",
            "Move some of those patients to train in splits.csv, or join that group to another.",
        )
    if len(groups.names) < 2:
        cause = f"{name} is {groups.names[0]} in every training case that has it."
        raise DiffosegError(cause, "Choose an attribute with two groups or more.")
