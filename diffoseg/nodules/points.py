"""Points in millimetres: one as typed, or a table, LUNA16's annotations or 3D Slicer's markups."""

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import date
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.data.case import Case
from diffoseg.data.listing import existing
from diffoseg.data.tables import read_table
from diffoseg.io import split_suffix
from diffoseg.io.geometry import LPS_TO_RAS
from diffoseg.io.raster import decoding
from diffoseg.nodules.scans import ScanFinder, ScanHeader, ScanPlace
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import read_at_most
from diffoseg.utils.names import Spellings, tidied
from diffoseg.utils.problems import collect, some

Point = tuple[float, ...]
Points = str | Sequence[float] | Sequence[str | Sequence[float]]
Voxel = tuple[int, ...]

MOST_POINTS = 100_000
_MOST_MARKUP_BYTES = 2**26
_MARKUP_SUFFIX = re.compile(r"(\.mrk)?\.json$|\.fcsv$", re.IGNORECASE)
_SPACES = {"lps": 1, "1": 1, "ras": -1, "0": -1}
_MILLIMETRES = {"mm": 1, "um": 1e-3}
_FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label"


def parse_point(at: str | Sequence[float]) -> Point:
    """Three numbers, or the text X,Y,Z, perhaps in the brackets that viewers copy with it."""
    parts = at.replace("\N{MINUS SIGN}", "-").strip().strip("()[]") if isinstance(at, str) else at
    try:
        point = tuple(map(float, parts.split(",") if isinstance(parts, str) else parts))
    except (TypeError, ValueError):
        point = ()
    if len(point) != 3 or not np.isfinite(point).all():
        raise DiffosegError(
            f"{at!r} is not a point.",
            "Give three numbers in millimetres, with decimal points, as in --at -12.5,40,-180.",
        )
    return point


def parse_points(at: Any) -> tuple[Point, ...]:
    """One point, or a list of them. Repeats count once."""
    try:
        return (parse_point(at),)
    except DiffosegError:
        if isinstance(at, str) or not np.iterable(at) or not all(map(np.iterable, at)):
            raise
    return tuple(dict.fromkeys(map(parse_point, at)))


def point_text(point: Sequence[float]) -> str:
    return ",".join(f"{round(value, 2) + 0:g}" for value in point)


def from_ras(point: Point) -> Point:
    return tuple((LPS_TO_RAS.diagonal()[:3] * point).tolist())


@dataclass(frozen=True)
class Clicks:
    """Points that a lesion's outline must hold, and points that it must leave out."""

    inside: Sequence[Point] = ()
    outside: Sequence[Point] = ()


def voxels_of(scan: Case, clicks: Clicks) -> dict[Voxel, bool]:
    """Whether each clicked (slice, row, column) is inside."""
    voxels: dict[Voxel, bool] = {}
    for is_inside, flag in ((True, "--inside"), (False, "--outside")):
        for point in clicks.inside if is_inside else clicks.outside:
            voxel = tuple(np.rint(index_in(scan, point, flag)).astype(int).tolist())
            if voxels.setdefault(voxel, is_inside) != is_inside:
                cause = f"the voxel at {point_text(point)} is both inside and outside."
                raise DiffosegError(cause, "Remove one of the two points.", scan.path)
    return voxels


def point_at(scan: Case, index: Sequence[float] | np.ndarray) -> Point:
    """Of a (slice, row, column), or of a 2-D image's (row, column)."""
    return tuple((scan.geometry.affine[:3] @ [0, *index, 1][-4:]).tolist())


def index_in(scan: Case, point: Point, given_as: str = "--at") -> np.ndarray:
    """The fractional (slice, row, column) of a point, which must lie in the scan.

    Args:
        given_as: What stands before a corrected point in an error's fix.
    """
    geometry, shape = scan.geometry, np.array(scan.volume_shape)
    if not geometry.physical:
        raise DiffosegError(
            "has no position or pixel size in millimetres, so a point cannot be placed in it.",
            "Give the scan as DICOM or NIfTI. For a centred crop, use `predict` without --at.",
            scan.path,
        )

    def inside(candidate: Point) -> bool:
        return bool((np.abs(geometry.index_at(candidate) + 0.5 - shape / 2) <= shape / 2).all())

    if inside(point):
        return np.clip(geometry.index_at(point), 0, shape - 1)
    corners = np.array(list(product(*[(-0.5, size - 0.5) for size in shape], [1])))
    extent = ", ".join(
        f"{name} {values.min():.1f} to {values.max():.1f}"
        for name, values in zip("xyz", geometry.affine[:3] @ corners.T, strict=True)
    )
    fix = "Give millimetres, not voxel numbers, in LPS: x grows leftwards, y backwards, z upwards."
    if inside(from_ras(point)):
        fix = (
            "It would be inside if it is RAS, as 3D Slicer and NIfTI viewers show points. "
            f"If so, give it as LPS: {given_as} {point_text(from_ras(point))}"
        )
    raise DiffosegError(
        f"the point {point_text(point)} lies outside the scan, which spans {extent} mm.",
        fix,
        scan.path,
    )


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


@dataclass(eq=False)
class ListedPoint:
    """A row of the list, and what `measure` finds out about it.

    Attributes:
        place: Where the list has it, such as "line 4".
        personal: Its cells in the columns that are not read, but may tell patients apart.
        has_own_id: The list gives its id. Any other is numbered by its place in the list.
        request: All that its files depend on. Like `header`, it is known once the scan is read.
        result: The content of its measurement.json. None while it has not been measured.
        notes: Why it has no growth, or what its growth rests on, where that is no error.
    """

    place: str
    id: str
    scan_name: str
    lesion: str = ""
    given_patient: str = ""
    given_date: str = ""
    personal: dict[str, str] = field(default_factory=dict)
    has_own_id: bool = True
    point: Point = ()
    scan: ScanPlace | None = None
    header: ScanHeader | None = None
    day: date | None = None
    folder: str = ""
    request: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    problem: DiffosegError | None = None

    @property
    def patient(self) -> str:
        return self.given_patient or (self.header.patient if self.header else "")

    def refuse(self, cause: str, fix: str) -> None:
        self.problem = self.problem or DiffosegError(cause, fix)


@contextmanager
def trying(*points: ListedPoint) -> Iterator[None]:
    """What the block raises becomes these rows' problem, so that it stops no other row."""
    problems: list[DiffosegError] = []
    with collect(problems):
        yield
    for point in points if problems else ():
        point.problem = point.problem or problems[0]


def problems_of(points: Iterable[ListedPoint], table: Path) -> list[DiffosegError]:
    """Each names its row of the table."""
    problems = []
    for point in points:
        if error := point.problem:
            cause = f"{error.path}: {error.cause}" if error.path else error.cause
            problems.append(DiffosegError(f"{point.place} ({point.id}): {cause}", error.fix, table))
    return problems


def read_points(path: Path, scans: Path | None) -> list[ListedPoint]:
    """A row that cannot be used is kept, with its `problem`."""
    existing(path)
    if path.is_dir() or path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        cause = "is a folder." if path.is_dir() else "is a spreadsheet."
        raise DiffosegError(cause, "Give the points as CSV, or as Slicer's markups.", path)
    is_markup = bool(_MARKUP_SUFFIX.search(path.name))
    finder = ScanFinder(existing(scans) if scans else path.parent)
    if is_markup:
        marks = _fcsv(path) if path.suffix.lower() == ".fcsv" else list(_markups(path))
        name = _MARKUP_SUFFIX.sub("", path.name)
        if scans is None and name not in finder.by_name:
            raise DiffosegError("does not say which scan it is of.", "Name it with --scans.", path)
        scan = {"scan": name if name in finder.by_name else str(Path(scans or "").absolute())}
        rows = [(f"point {n}", cells | scan) for n, cells in enumerate(marks, start=1)]
    else:
        rows = _table(path)
    if not 0 < len(rows) <= MOST_POINTS:
        raise DiffosegError(f"lists {len(rows):,} points.", f"Give 1 to {MOST_POINTS:,}.", path)
    lesions, patients = Spellings("lesion"), Spellings("patient")
    numbers, points = Counter[str](), []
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
        with trying(listed):
            listed.point = tuple(_coordinate(cells, axis) for axis in "xyz")
            listed.scan = finder.find(cells["scan"])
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


def _markups(path: Path) -> Iterator[dict[str, Any]]:
    with decoding(path, "a markups file of 3D Slicer"):
        for markup in json.loads(read_at_most(path, _MOST_MARKUP_BYTES, "Split it."))["markups"]:
            if (kind := markup.get("type", "Fiducial")) != "Fiducial":
                raise DiffosegError(f"holds a {kind} markup.", "Give a point list.", path)
            units = markup.get("coordinateUnits", "mm")
            scale = _MILLIMETRES[units if isinstance(units, str) else units[0]]
            sign = _sign(markup.get("coordinateSystem", "LPS"), path)
            for point in markup.get("controlPoints", ()):
                if point.get("positionStatus", "defined") != "defined":
                    label = point.get("label")
                    log.warning(f"{path}: {label} has not been placed, so it is skipped.")
                    continue
                position = map(str, point.get("position", ()))
                cells = {"id": tidied(str(point.get("label", ""))), "Sign": sign, "Scale": scale}
                yield cells | dict(zip("xyz", position, strict=False))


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
