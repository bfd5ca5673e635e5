"""Lists of points in scans: a table, LUNA16's annotations, or 3D Slicer's markups."""

import csv
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from diffoseg.data.identifiers import Spellings
from diffoseg.data.io import split_suffix
from diffoseg.data.io.raster import decoding
from diffoseg.data.listing import existing, list_tree, tidied
from diffoseg.data.tables import NoHeader, read_table
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import read_at_most
from diffoseg.utils.problems import collect

MOST_POINTS = 100_000
_MOST_MARKUP_BYTES = 2**26
_COLUMNS, _LUNA = ("scan", "x", "y", "z"), ("seriesuid", "coordx", "coordy", "coordz")
_MARKUP_SUFFIX = re.compile(r"(\.mrk)?\.json$|\.fcsv$", re.IGNORECASE)
_SPACES = {"lps": 1, "1": 1, "ras": -1, "0": -1}
_MILLIMETRES = {"mm": 1, "um": 1e-3}
_FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label"
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y")
_SLASHED_DATES = ("%d/%m/%Y", "%m/%d/%Y")


@dataclass
class ListedPoint:
    """`point` is in LPS millimetres. `scan` is None where it cannot be measured.

    Attributes:
        place: Where the list has it, such as "line 4".
        scan_name: As the list gives it.
    """

    place: str
    id: str
    scan_name: str
    lesion: str = ""
    scan: Path | None = None
    point: tuple[float, ...] = ()
    day: date | None = None
    problem: DiffosegError | None = None


def read_points(path: Path, scans: Path | None) -> list[ListedPoint]:
    """A row that cannot be used is kept, with its `problem`."""
    existing(path)
    if path.is_dir() or path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        cause = "is a folder." if path.is_dir() else "is a spreadsheet."
        raise DiffosegError(cause, "Give the points as CSV, or as Slicer's markups.", path)
    is_markup = bool(_MARKUP_SUFFIX.search(path.name))
    finder = _ScanFinder(existing(scans) if scans else path.parent)
    if is_markup:
        marks = _fcsv(path) if path.suffix.lower() == ".fcsv" else _markups(path)
        name = finder.name_for(_MARKUP_SUFFIX.sub("", path.name))
        if name is None and scans is None:
            raise DiffosegError("does not say which scan it is of.", "Name it with --scans.", path)
        scan = {"scan": name or str(Path(scans or "").absolute())}
        rows = [(f"point {n}", cells | scan) for n, cells in enumerate(marks, start=1)]
    else:
        rows = _table(path)
    if not 0 < len(rows) <= MOST_POINTS:
        raise DiffosegError(f"lists {len(rows):,} points.", f"Give 1 to {MOST_POINTS:,}.", path)
    lesions, numbers, points = Spellings("lesion"), Counter[str](), []
    formats = _date_formats([cells.get("date", "") for _, cells in rows])
    for place, cells in rows:
        stem = split_suffix(Path(cells["scan"].replace("\\", "/")).name)[0]
        numbers[stem] += 1
        name, lesion = cells.get("id") or f"{stem}-{numbers[stem]}", cells.get("lesion", "")
        points.append(listed := ListedPoint(place, name, cells["scan"], lesions.first(lesion)))
        problems: list[DiffosegError] = []
        with collect(problems):
            listed.point = tuple(_coordinate(cells, axis) for axis in "xyz")
            listed.scan = finder.find(cells["scan"])
        with collect(problems):
            listed.day = _date(cells["date"], formats) if cells.get("date") else None
        listed.problem = next(iter(problems), None)
    for warning in lesions.warnings():
        log.warning(warning)
    return points


def _table(path: Path) -> list[tuple[str, dict[str, Any]]]:
    try:
        rows, names = read_table(path, _COLUMNS), _COLUMNS
    except NoHeader as error:
        try:
            rows, names = read_table(path, _LUNA), _LUNA
        except NoHeader:
            raise error from None
    renamed = list(zip(_COLUMNS, names, strict=True))
    return [
        (f"line {row.line}", row.cells | {new: row.cells[old] for new, old in renamed})
        for row in rows
    ]


def _markups(path: Path) -> list[dict[str, Any]]:
    with decoding(path, "a markups file of 3D Slicer"):
        marks = []
        for markup in json.loads(read_at_most(path, _MOST_MARKUP_BYTES, "Split it."))["markups"]:
            if (kind := markup.get("type", "Fiducial")) != "Fiducial":
                raise DiffosegError(f"holds a {kind} markup.", "Give a point list.", path)
            units = markup.get("coordinateUnits", "mm")
            scale = _MILLIMETRES[units if isinstance(units, str) else units[0]]
            sign = _sign(markup.get("coordinateSystem", "LPS"), path)
            for point in markup.get("controlPoints", ()):
                if point.get("positionStatus", "defined") != "defined":
                    log.warning(
                        f"{path}: {point.get('label')} has not been placed, so it is skipped."
                    )
                    continue
                position = map(str, point.get("position", ()))
                cells = {"id": tidied(str(point.get("label", ""))), "Sign": sign, "Scale": scale}
                marks.append(cells | dict(zip("xyz", position, strict=False)))
        return marks


def _fcsv(path: Path) -> Iterator[dict[str, Any]]:
    with decoding(path, "a markups file of 3D Slicer in UTF-8"):
        lines = read_at_most(path, _MOST_MARKUP_BYTES, "Split it.").decode("utf-8-sig").splitlines()
        rows = list(csv.reader(line for line in lines if line.strip() and line[0] != "#"))
    pairs = (line[1:].partition("=") for line in lines if line.startswith("#"))
    header = {key.strip().lower(): value.strip(" ,") for key, _, value in pairs}
    sign = _sign(header.get("coordinatesystem", ""), path)
    for row in rows:
        cells = dict(zip(header.get("columns", _FCSV_COLUMNS).split(","), row, strict=False))
        yield cells | {"id": tidied(cells.get("label", "")), "Sign": sign}


def _sign(space: str, path: Path) -> int:
    if space.lower() not in _SPACES:
        cause = f"gives its coordinate system as {space!r}, and not as LPS or RAS."
        raise DiffosegError(cause, "Save it again from 3D Slicer.", path)
    return _SPACES[space.lower()]


def _coordinate(cells: dict[str, Any], axis: str) -> float:
    text = cells.get(axis, "")
    with suppress(ValueError):
        # No scan is a metre wide, so a comma is a decimal one.
        value = float(text.replace("\N{MINUS SIGN}", "-").replace(",", ".").replace("_", "?"))
        if math.isfinite(value):
            # A table's columns are in lower case, so it cannot set these two.
            return value * cells.get("Scale", 1) * (cells.get("Sign", 1) if axis != "z" else 1)
    raise DiffosegError(f"{axis} is {text!r}." if text else f"has no {axis}.", "Give millimetres.")


def _date_formats(texts: list[str]) -> tuple[str, ...]:
    """03/04/2020 is read only if the other dates show which of the two is the month."""
    slashed = [text for text in texts if any(_parsed(text, form) for form in _SLASHED_DATES)]
    fitting = [form for form in _SLASHED_DATES if all(_parsed(text, form) for text in slashed)]
    return (*_DATES, *fitting) if len(fitting) == 1 else _DATES


def _parsed(text: str, form: str) -> date | None:
    day = re.split(r"[ T]\d+:", text)[0]
    with suppress(ValueError):
        return datetime.strptime(re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", day), form).date()
    return None


def _date(text: str, formats: tuple[str, ...]) -> date:
    for form in formats:
        if found := _parsed(text, form):
            return found
    cause = f"the date {text!r} is not clear, so it is left out of growth.csv."
    raise DiffosegError(cause, "Write it as year-month-day, such as 2024-03-31.")


class _ScanFinder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def name_for(self, markups: str) -> str | None:
        """The name of a markups file, if a scan has it too."""
        return markups if markups in self._by_name else None

    def find(self, name: str) -> Path:
        if not name:
            raise DiffosegError("names no scan.", "Give its file or its DICOM folder.")
        root = self._root if self._root.is_dir() else self._root.parent
        with suppress(OSError):
            for path in (root / name, root / name.replace("\\", "/")):
                if path.exists():
                    return path
        found = self._by_name.get(name, [])
        if len(found) != 1:
            count = "are several scans" if found else "is no scan"
            cause = f"there {count} {name} under {root.absolute()}."
            raise DiffosegError(cause, "Correct the path, or name the scans' folder with --scans.")
        return found[0]

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        """Files without their suffix, and folders, at any depth, as LUNA16's subsets need."""
        found = defaultdict(list)
        for parts, names in list_tree(self._root).items() if self._root.is_dir() else ():
            folder = self._root.joinpath(*parts)
            found[folder.name].append(folder)
            for name in names:
                stem, kind = split_suffix(name)
                if kind not in (None, "DICOM", "picture"):
                    found[stem].append(folder / name)
        return dict(found)
