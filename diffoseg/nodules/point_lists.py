"""Lists of points in scans: a table, LUNA16's annotations, or 3D Slicer's markups."""

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from diffoseg.data.listing import existing
from diffoseg.data.tables import read_table
from diffoseg.io import split_suffix
from diffoseg.io.raster import decoding
from diffoseg.nodules.scan_finding import ScanFinder, ScanPlace
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import read_at_most
from diffoseg.utils.names import Spellings, tidied
from diffoseg.utils.problems import collect, some

MOST_POINTS = 100_000
_MOST_MARKUP_BYTES = 2**26
_MARKUP_SUFFIX = re.compile(r"(\.mrk)?\.json$|\.fcsv$", re.IGNORECASE)
_SPACES = {"lps": 1, "1": 1, "ras": -1, "0": -1}
_MILLIMETRES = {"mm": 1, "um": 1e-3}
_FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label"


def _joined(*choices: str) -> list[str]:
    """Every name made of one word from each choice, where "-" stands for none."""
    names = product(*(choice.split() for choice in choices))
    return ["".join(words).replace("-", "") for words in names]


_NUMBERED = "- id name label number no nr"
# Each column's usual names, without spaces and punctuation. Of several, the first here counts.
_NAMES = {
    "scan": [
        *("scan", "seriesuid", "seriesinstanceuid"),
        *_joined("scan image ct series dicom file", "path folder file location"),
        *("path", "filename", "file", "folder", "image", "ct", "scanid", "scanname", "series"),
    ],
    **{
        axis: _joined("- coord pos position world centre center lps", axis, "- coord lps", "- mm")
        for axis in "xyz"
    },
    "id": ["id", "pointid", "measurementid"],
    "lesion": [*_joined("lesion nodule finding tumour tumor", _NUMBERED), "trackingid"],
    "patient": [
        *_joined("patient subject participant", _NUMBERED),
        *("pid", "mrn", "medicalrecordnumber"),
        *_joined("patient patienten pat pt subject subj proband", f"{_NUMBERED} nummer code"),
        *_joined("case", _NUMBERED),
    ],
    "date": [
        *_joined("- study scan ct exam examination acquisition series visit", "date datetime"),
        *_joined("dateof", "study scan ct exam examination"),
    ],
}

# Any other column may tell patients apart if it is named for a person or as an identifier, unless
# it is named for something that changes between one patient's scans.
_PERSONAL = re.compile(
    r"pa[tcz][ij][eë]nt|subje[ck]t|particip|proband|person|pseudonym|mrn|nhs|ssn|birth|geburt"
    r"|患者|病人|пациент|initials|^(pat(?!h|tern)|case|fall)|^(dob|sex|gender|nom|nombre|nome)$"
    r"|((?<!sol)(?<!val)(?<!ro)id|identifier|name|code|.(no|nr|num|number|nummer))$"
)
_CHANGING = re.compile(
    r"age$|alter$|weight|height|size|position|orientation|comment|note|uid$|accession|visit|exam"
    r"|series|scan|image|file|folder|slice|instance|protocol|kernel|model|lesion|nodule|finding"
    r"|point|^(row|line)|reader|rater|radiologist|observer|annotat"
)


@dataclass
class ListedPoint:
    """`point` is in LPS millimetres. `scan` is None where it cannot be measured.

    Attributes:
        place: Where the list has it, such as "line 4".
        scan_name, date: As the list gives them.
        personal: Its cells in the columns that are not read, but may tell patients apart.
        has_own_id: The list gives its id. Any other is numbered by its place in the list.
    """

    place: str
    id: str
    scan_name: str
    lesion: str = ""
    patient: str = ""
    date: str = ""
    personal: dict[str, str] = field(default_factory=dict)
    has_own_id: bool = True
    scan: ScanPlace | None = None
    point: tuple[float, ...] = ()
    problem: DiffosegError | None = None


def read_points(path: Path, scans: Path | None) -> list[ListedPoint]:
    """A row that cannot be used is kept, with its `problem`."""
    existing(path)
    if path.is_dir() or path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        cause = "is a folder." if path.is_dir() else "is a spreadsheet."
        raise DiffosegError(cause, "Give the points as CSV, or as Slicer's markups.", path)
    is_markup = bool(_MARKUP_SUFFIX.search(path.name))
    finder = ScanFinder(existing(scans) if scans else path.parent)
    if is_markup:
        marks = _fcsv(path) if path.suffix.lower() == ".fcsv" else _markups(path)
        name = _MARKUP_SUFFIX.sub("", path.name)
        if scans is None and not finder.has(name):
            raise DiffosegError("does not say which scan it is of.", "Name it with --scans.", path)
        scan = {"scan": name if finder.has(name) else str(Path(scans or "").absolute())}
        rows = [(f"point {n}", cells | scan) for n, cells in enumerate(marks, start=1)]
    else:
        rows = _table(path)
    if not 0 < len(rows) <= MOST_POINTS:
        raise DiffosegError(f"lists {len(rows):,} points.", f"Give 1 to {MOST_POINTS:,}.", path)
    lesions, patients, numbers, points = (
        Spellings("lesion"),
        Spellings("patient"),
        Counter[str](),
        [],
    )
    personal = [] if is_markup else [name for name in rows[0][1] if _may_name_patients(name)]
    for place, cells in rows:
        stem = split_suffix(Path(cells["scan"].replace("\\", "/")).name)[0]
        numbers[stem] += 1
        listed = ListedPoint(
            place,
            cells.get("id") or f"{stem}-{numbers[stem]}",
            cells["scan"],
            lesions.first(cells.get("lesion", "")),
            patients.first(cells.get("patient", "")),
            cells.get("date", ""),
            {name: cells[name] for name in personal},
            bool(cells.get("id")),
        )
        problems: list[DiffosegError] = []
        with collect(problems):
            listed.point = tuple(_coordinate(cells, axis) for axis in "xyz")
            listed.scan = finder.find(cells["scan"])
        listed.problem = next(iter(problems), None)
        points.append(listed)
    for warning in lesions.warnings() + patients.warnings():
        log.warning(warning)
    return points


def _table(path: Path) -> list[tuple[str, dict[str, Any]]]:
    rows = read_table(path, ("scan", "x", "y", "z"), naming=_usual_names)
    if unread := [name for row in rows[:1] for name in row.cells if name not in _NAMES]:
        log.info(f"{path}: not read: {some(unread)}. The columns are {', '.join(_NAMES)}.")
    return [(f"line {row.line}", row.cells) for row in rows]


def _key(column: str) -> str:
    return re.sub(r"[\W_]", "", column)


def _may_name_patients(column: str) -> bool:
    key = _key(column)
    return column not in _NAMES and bool(_PERSONAL.search(key)) and not _CHANGING.search(key)


def _usual_names(header: list[str]) -> list[str]:
    keys = [_key(cell) for cell in header]
    chosen = {
        min(found, key=names.index): column
        for column, names in _NAMES.items()
        if (found := set(keys).intersection(names))
    }
    return [chosen.get(key, cell) for key, cell in zip(keys, header, strict=True)]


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
