"""A table with a row per mask: case, image, rater, mask, and perhaps patient and split."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from diffoseg.data.layouts.found import Found, Item, MaskFile, refuse
from diffoseg.data.reading.images import read_files
from diffoseg.data.splits import SPLITS_FILE, parse_split, split_named
from diffoseg.data.tables import TABLE_SUFFIXES, NearHeader, NoHeader, Row, read_table
from diffoseg.io.model_made import MaskFiles, is_marked, one_each, unmarked
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import Spellings, case_id, folded, identity, natural
from diffoseg.utils.problems import collect, some

_COLUMNS = ("case", "image", "rater", "mask")
_OF_MASKS = ("case", "rater", "mask")
_OPTIONAL = ("patient", "split")
_STRUCTURE = "structure"
_PATIENT_LIKE = re.compile(r"(patient|pat|subject|participant)s?[-_ .]*(id|no|nr|number|name)?|pid")
_NO_FILE = ("na", "n/a", "nan", "none", "null", "-")


def table_in(folder: Path, names: list[str], *, need_images: bool) -> Path | None:
    """The table of masks among a folder's files, if there is one."""
    tables = []
    for name in names:
        if name.lower().endswith(TABLE_SUFFIXES) and name.lower() != SPLITS_FILE:
            try:
                read_table(folder / name, _COLUMNS if need_images else _OF_MASKS, quiet=True)
            except NearHeader as error:
                log.warning(f"{error.path} is not read as a table of masks: it {error.cause}")
                continue
            except NoHeader:
                continue
            tables.append(name)
    if len(tables) > 1:
        raise DiffosegError(
            f"holds several tables of masks: {some(tables)}.", "Give the path of one.", folder
        )
    return folder / tables[0] if tables else None


def find(path: Path, *, need_masks: bool, need_images: bool) -> Found:
    found = Found(f"the table {path.name}", path.parent, [], [], names_raters=True)
    required = _COLUMNS[:2] if not need_masks else _COLUMNS if need_images else _OF_MASKS
    cases: dict[str, list[Row]] = {}
    table, names = read_table(path, required), Spellings("case")
    if need_masks and table:
        found.problems += _misnamed_columns(table, path)
    for row in table:
        # A rater with no mask did not read the case.
        needed = ["case", "image"] if need_images else ["case"]
        needed += ["rater"] if need_masks and row.cells["mask"] else []
        if empty := [column for column in needed if not row.cells[column]]:
            fix = "Fill it in, or remove the line."
            found.problems.append(DiffosegError(f"line {row.line} has no {empty[0]}.", fix, path))
        else:
            name = names.first(row.cells["case"], within=_file_key(row.cells.get("image", "")))
            cases.setdefault(name, []).append(row)
    raters = Spellings("rater")
    files = _Files(path.parent)
    # A column that says the same throughout each case describes it, as any other column does.
    named = any(len({row.cells.get(_STRUCTURE) for row in rows}) > 1 for rows in cases.values())
    for name in sorted(cases, key=natural):
        rows = cases[name]
        item = Item(case_id(name), name, partial(read_files, [], {}), attributes=_attributes(rows))
        listed = {row.cells.get(column) for row in rows for column in ("image", "mask")}
        item.files = tuple(files.locate(name) for name in listed if name)
        try:
            image = _agreed(rows, "image", _file_key, path)
            masks = _masks(rows, raters, files, path) if need_masks and not named else {}
            if not (image or any(row.cells["mask"] for row in rows)):
                cause = f"the case {name} on line {rows[0].line} has neither an image nor a mask."
                raise DiffosegError(cause, "Fill one in, or remove the line.", path)
            item.images = [files.locate(image)] if image else []
            item.mask_files = [
                _mask_file(r, files, named) for r in rows if r.cells.get("mask") and need_masks
            ]
            item.read, item.masks = partial(read_files, item.images, one_each(masks)), tuple(masks)
        except DiffosegError as error:
            item.read = partial(refuse, error)
        with collect(found.problems if need_masks else []):
            patient = _agreed(rows, "patient", identity, path)
            item.patient, item.own_patient = patient or name, not patient
            item.split = _split(rows, item.patient, path)
        found.items.append(item)
    found.raters = sorted(raters.names, key=natural)
    found.warnings += names.warnings() + raters.warnings()
    return found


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


def _agreed(rows: list[Row], column: str, key: Callable[[str], str], path: Path) -> str:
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
            path,
        )
    return next((row.cells[column] for row in given.values()), "")


def _split(rows: list[Row], patient: str, path: Path) -> str | None:
    splits = {parse_split(r.cells["split"], r.line, path) for r in rows if r.cells.get("split")}
    if len(splits) > 1:
        raise DiffosegError(
            f"the patient {patient} is in two splits, {' and '.join(sorted(splits))}.",
            f"Give every line of the case {rows[0].cells['case']} the same split.",
            path,
        )
    return next(iter(splits), None)


def _mask_file(row: Row, files: "_Files", named: bool) -> MaskFile:
    file, rater = files.locate(row.cells["mask"]), row.cells["rater"]
    structure = (row.cells[_STRUCTURE] or None) if named else None
    return MaskFile(unmarked(rater), file, is_marked(file.name) or is_marked(rater), structure)


def _masks(rows: list[Row], raters: Spellings, files: "_Files", path: Path) -> MaskFiles:
    masks: dict[tuple[str, bool], Path] = {}
    for row in rows:
        if not row.cells["mask"]:
            continue
        name, file, model_made, *_ = _mask_file(row, files, False)
        rater = raters.first(name)
        if (rater, model_made) in masks:
            raise DiffosegError(
                f"line {row.line} is a duplicate: the case {row.cells['case']} already has a mask "
                f"by {rater}.",
                "Remove the line, or rename its case or rater.",
                path,
            )
        if folded(row.cells["mask"]) in _NO_FILE and not file.exists():
            raise DiffosegError(
                f"line {row.line} has the mask {row.cells['mask']!r}.",
                "Where a rater did not read a case, leave the cell empty or remove the line.",
                path,
            )
        if twin := next((name for (name, _), other in masks.items() if other == file), None):
            log.warning(f"{path}: line {row.line} gives {rater} the mask file that {twin} has.")
        masks[rater, model_made] = file
    return masks


def _attributes(rows: list[Row]) -> dict[str, str]:
    """The further columns that describe the case and not one of its masks."""
    values = {
        column: {identity(text): text for row in reversed(rows) if (text := row.cells[column])}
        for column in rows[0].cells
        if column not in _COLUMNS + _OPTIONAL
    }
    return {column: given.popitem()[1] for column, given in values.items() if len(given) == 1}


class _Files:
    """Finds files as Windows and macOS do, whatever their letter case and form of accents."""

    def __init__(self, base: Path) -> None:
        self._base = base
        self._folders: dict[Path, dict[str, list[str]]] = {}

    def locate(self, text: str) -> Path:
        written = Path(text.replace("\\", "/"))
        with suppress(OSError, ValueError):
            if (self._base / written).exists():
                return self._base / written
            path = self._base
            for part in written.parts:
                matches = self._names(path).get(folded(part), [])
                path /= matches[0] if len(matches) == 1 else part
            return path
        return self._base / written

    def _names(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._folders:
            names: dict[str, list[str]] = {}
            for child in folder.iterdir():
                names.setdefault(folded(child.name), []).append(child.name)
            self._folders[folder] = names
        return self._folders[folder]
