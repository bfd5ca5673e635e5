"""A table with a row per mask: case, image, rater, mask, and perhaps patient and split."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from diffoseg.data.case import CaseFiles, MaskFile
from diffoseg.data.dataset import Dataset, split_named
from diffoseg.data.layouts.discovery import Search
from diffoseg.data.splits import SPLITS_FILE, parse_split
from diffoseg.data.tables import TABLE_SUFFIXES, NearHeader, NoHeader, Row, read_table
from diffoseg.io.model_made import is_marked, unmarked
from diffoseg.io.raster import about
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import Spellings, case_id, folded, identity, natural
from diffoseg.utils.problems import collect, some

ORDER = 10

_COLUMNS = ("case", "image", "rater", "mask")
_OF_MASKS = ("case", "rater", "mask")
_OPTIONAL = ("patient", "split")
_STRUCTURE = "structure"
_PATIENT_LIKE = re.compile(r"(patient|pat|subject|participant)s?[-_ .]*(id|no|nr|number|name)?|pid")
_NO_FILE = ("na", "n/a", "nan", "none", "null", "-")


def find(search: Search) -> Dataset | None:
    need_masks, need_images = search.need_masks, search.need_images
    if search.path.is_file():
        path = next(iter(search.files(TABLE_SUFFIXES)), None)
    else:
        path = _table_in(search.path, search.listing.get((), []), need_images=need_images)
    if path is None:
        return None
    dataset = Dataset(f"the table {path.name}", path.parent, [], names_raters=True)
    required = _COLUMNS[:2] if not need_masks else _COLUMNS if need_images else _OF_MASKS
    cases: dict[str, list[Row]] = {}
    table, names = read_table(path, required), Spellings("case")
    if need_masks and table:
        dataset.problems += _misnamed_columns(table, path)
    for row in table:
        # A rater with no mask did not read the case.
        needed = ["case", "image"] if need_images else ["case"]
        needed += ["rater"] if need_masks and row.cells["mask"] else []
        if empty := [column for column in needed if not row.cells[column]]:
            fix = "Fill it in, or remove the line."
            dataset.problems.append(DiffosegError(f"line {row.line} has no {empty[0]}.", fix, path))
        else:
            name = names.first(row.cells["case"], within=_file_key(row.cells.get("image", "")))
            cases.setdefault(name, []).append(row)
    locate = partial(_locate, path.parent, cache(_names_in))
    # A column that says the same throughout each case describes it, as any other column does.
    named = any(len({row.cells.get(_STRUCTURE) for row in rows}) > 1 for rows in cases.values())
    for name in sorted(cases, key=natural):
        rows = cases[name]
        case = CaseFiles(case_id(name), patient=name, attributes=_attributes(rows))
        listed = {row.cells.get(column, "") for row in rows for column in ("image", "mask")}
        case.files = tuple(map(locate, listed - {""}))
        problems: list[DiffosegError] = []
        with collect(problems), about(path):
            image = _agreed(rows, "image", _file_key)
            if not (image or any(row.cells["mask"] for row in rows)):
                cause = f"the case {name} on line {rows[0].line} has neither an image nor a mask."
                raise DiffosegError(cause, "Fill one in, or remove the line.")
            case.mask_files = _masks(rows, locate, named, path) if need_masks else ()
            case.image = [locate(image)] if image else []
        case.problems = tuple(problems)
        with collect(dataset.problems if need_masks else []), about(path):
            patient = _agreed(rows, "patient", identity)
            case.patient, case.own_patient = patient or name, not patient
            splits = {parse_split(r.cells["split"], r.line) for r in rows if r.cells.get("split")}
            if len(splits) > 1:
                raise DiffosegError(
                    f"the patient {case.patient} is in two splits, {' and '.join(sorted(splits))}.",
                    f"Give every line of the case {rows[0].cells['case']} the same split.",
                )
            case.split = next(iter(splits), "")
        dataset.entries.append(case)
    dataset.warnings += names.warnings()
    return dataset


def _misnamed_columns(rows: list[Row], path: Path) -> list[DiffosegError]:
    """Passing over the user's patients or split would put one patient in two splits."""

    def holds_splits(column: str) -> bool:
        values = {row.cells[column] for row in rows} - {""}
        return bool(values) and all(map(split_named, values))

    columns = [column for column in rows[0].cells if column not in _COLUMNS + _OPTIONAL]
    lookalikes = {
        "patient": filter(_PATIENT_LIKE.fullmatch, columns),
        "split": filter(holds_splits, columns),
    }
    return [
        DiffosegError(
            f"has no column named {wanted}, but {column!r} looks like one.",
            f"Rename it to {wanted}. If it means something else, add a {wanted} column.",
            path,
        )
        for wanted, found in lookalikes.items()
        if wanted not in rows[0].cells and (column := next(found, None))
    ]


def _file_key(text: str) -> str:
    return text.replace("\\", "/")


def _agreed(rows: list[Row], column: str, key: Callable[[str], str]) -> str:
    """The one value that a case's rows give in `column`, or nothing."""
    given: dict[str, Row] = {}
    for row in rows:
        if row.cells.get(column):
            given.setdefault(key(row.cells[column]), row)
    if len(given) > 1:
        places = " and ".join(f"{row.cells[column]!r} on line {row.line}" for row in given.values())
        raise DiffosegError(
            f"the case {rows[0].cells['case']} has more than one {column}: {places}.",
            f"Give each case one {column}, and different cases different names.",
        )
    return next((row.cells[column] for row in given.values()), "")


def _masks(
    rows: list[Row], locate: Callable[[str], Path], named: bool, path: Path
) -> list[MaskFile]:
    """If the rows are `named`, each is one structure, and a rater may have several."""
    masks: list[MaskFile] = []
    for row in (row for row in rows if row.cells["mask"]):
        file, written = locate(row.cells["mask"]), row.cells["rater"]
        rater, made = unmarked(written), is_marked(file.name) or is_marked(written)
        earlier = [] if named else masks
        if any((identity(m.rater), m.model_made) == (identity(rater), made) for m in earlier):
            raise DiffosegError(
                f"line {row.line} is a duplicate: the case {row.cells['case']} already has a mask "
                f"by {rater}.",
                "Remove the line, or rename its case or rater.",
            )
        if folded(row.cells["mask"]) in _NO_FILE and not file.exists():
            raise DiffosegError(
                f"line {row.line} has the mask {row.cells['mask']!r}.",
                "Where a rater did not read a case, leave the cell empty or remove the line.",
            )
        if twin := next((each.rater for each in earlier if each.path == file), None):
            log.warning(f"{path}: line {row.line} gives {rater} the mask file that {twin} has.")
        structure = row.cells[_STRUCTURE] if named else ""
        masks.append(MaskFile(rater, file, made, structure or None))
    return masks


def _attributes(rows: list[Row]) -> dict[str, str]:
    """The further columns that describe the case and not one of its masks."""
    values = {
        column: {identity(text): text for row in reversed(rows) if (text := row.cells[column])}
        for column in rows[0].cells
        if column not in _COLUMNS + _OPTIONAL
    }
    return {column: given.popitem()[1] for column, given in values.items() if len(given) == 1}


def _locate(base: Path, names_in: Callable[[Path], dict[str, list[str]]], text: str) -> Path:
    """Find a file as Windows and macOS do, whatever its letter case and form of accents."""
    written = Path(_file_key(text))
    with suppress(OSError, ValueError):
        if not (base / written).exists():
            path = base
            for part in written.parts:
                matches = names_in(path).get(folded(part), [])
                path /= matches[0] if len(matches) == 1 else part
            return path
    return base / written


def _names_in(folder: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for child in folder.iterdir():
        names.setdefault(folded(child.name), []).append(child.name)
    return names


def _table_in(folder: Path, names: list[str], *, need_images: bool) -> Path | None:
    """The table of masks among a folder's files, if there is one."""
    tables = []
    for name in names:
        if name.lower().endswith(TABLE_SUFFIXES) and name.lower() != SPLITS_FILE:
            try:
                read_table(folder / name, _COLUMNS if need_images else _OF_MASKS, quiet=True)
                tables.append(name)
            except NoHeader as error:
                if isinstance(error, NearHeader):
                    log.warning(f"{error.path} is not read as a table of masks: it {error.cause}")
    if len(tables) > 1:
        raise DiffosegError(
            f"holds several tables of masks: {some(tables)}.", "Give the path of one.", folder
        )
    return folder / tables[0] if tables else None
