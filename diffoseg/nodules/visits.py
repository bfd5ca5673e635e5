"""Which rows of a point list are one lesion of one patient, and on which days it was scanned."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from itertools import accumulate
from typing import NamedTuple

import pydicom

from diffoseg.data.case import Case
from diffoseg.io.dicom_headers import parsing, text_of
from diffoseg.nodules.point_dates import read_dates, readings
from diffoseg.nodules.point_lists import ListedPoint
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import identity, is_placeholder

_TAGS = (
    "PatientID",
    "PatientName",
    "PatientSex",
    "PatientBirthDate",
    "StudyDate",
    "SliceThickness",
)
_THICKEST = 10.0
_NAME_THEM = "Say whose each scan is in a column `patient`."


class ScanHeader(NamedTuple):
    """What DICOM says of a scan. A text is empty where it is missing, or a placeholder."""

    patient: str = ""
    name: str = ""
    sex: str = ""
    birth: str = ""
    day: date | None = None
    thickness: float | None = None


def header_of(scan: Case) -> ScanHeader | None:
    """None for a scan that is not DICOM."""
    series = scan.geometry.grid and scan.geometry.grid.series
    if not series:
        return None
    with parsing(series.files[0]):
        tags = pydicom.dcmread(series.files[0], stop_before_pixels=True, force=True)
        *person, day, thickness = (text_of(tags, name) for name in _TAGS)
    patient, name, sex, birth = ("" if is_placeholder(text) else text for text in person)
    sex = sex if sex in ("F", "M") else ""
    header = ScanHeader(patient, identity(name), sex, birth, readings(day).get("%Y-%m-%d"))
    with suppress(ValueError):
        # A case's slices need not be those of its files.
        if scan.geometry.axes[0] == 2 and 0 < float(thickness) <= _THICKEST:
            return header._replace(thickness=float(thickness))
    return header


@dataclass
class Visit:
    """A row of the list.

    Attributes:
        notes: Why it has no growth, or what its growth rests on, where that is no error.
    """

    listed: ListedPoint
    header: ScanHeader | None = None
    day: date | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def patient(self) -> str:
        return self.listed.patient or (self.header.patient if self.header else "")

    def refuse(self, cause: str, fix: str) -> None:
        self.listed.problem = self.listed.problem or DiffosegError(cause, fix)


def histories(visits: Sequence[Visit]) -> list[list[int]]:
    """For each lesion that has growth, its rows' positions by date. Sets each row's `day`."""
    texts = [visit.listed.date for visit in visits]
    days = read_dates(texts, [visit.header and visit.header.day for visit in visits])
    by_name = defaultdict(list)
    for visit, day in zip(visits, days, strict=True):
        if isinstance(day, DiffosegError):
            visit.refuse(day.cause, day.fix)
        else:
            visit.day = day
        if visit.listed.lesion:
            by_name[visit.listed.lesion].append(visit)
    position = {id(visit): number for number, visit in enumerate(visits)}
    lesions = (own for name, rows in by_name.items() for own in _by_patient(name, rows))
    dated = (_by_date(own) for own in lesions if _is_one_person(own))
    return [[position[id(visit)] for visit in own] for own in dated if len(own) > 1]


def _by_patient(name: str, rows: list[Visit]) -> Iterator[list[Visit]]:
    """A row with no patient belongs to the only patient who has a lesion of that name."""
    patients = defaultdict(list)
    for visit in rows:
        patients[visit.patient].append(visit)
    unknown = patients.pop("", [])
    if len(patients) < 2:
        yield rows
        return
    for visit in unknown:
        cause = f"several patients have a lesion {name!r}, and nothing says whose this one is."
        visit.refuse(cause, _NAME_THEM)
    in_headers = Counter(visit.header and visit.header.patient for visit in rows)
    for own in patients.values():
        in_header = own[0].header and own[0].header.patient
        if len(own) == 1 and own[0].listed.patient and in_header and in_headers[in_header] > 1:
            own[0].notes.append(
                "no growth: the table gives another patient for the other scans of this PatientID"
            )
        elif len(own) == 1 and not own[0].listed.patient:
            own[0].notes.append(
                "no growth: the other scans of this lesion name have another PatientID, which a "
                "column `patient` would override"
            )
        yield own


def _is_one_person(rows: list[Visit]) -> bool:
    """An anonymiser may give everyone one id, so the rest of the headers must not disagree."""
    if len(rows) < 2 or all(visit.listed.patient for visit in rows):
        return True
    for column in rows[0].listed.personal:
        if len({identity(visit.listed.personal[column]) for visit in rows} - {""}) > 1:
            for visit in rows:
                visit.refuse(
                    f"the rows of the lesion {visit.listed.lesion!r} differ in the column "
                    f"{column!r}, so they may be of several patients, and it has no growth.",
                    f"If {column!r} names the patient, rename it to `patient`. If not, remove it, "
                    "or add a column `patient`.",
                )
            return False
    headers = [visit.header for visit in rows if visit.header]
    has_id = all(header.patient for header in headers)
    facts = {
        "PatientSex": {header.sex for header in headers},
        "PatientBirthDate": {header.birth for header in headers},
        # One person's name is written in many ways, so an id counts for more.
        "PatientName": set() if has_id else {header.name for header in headers},
    }
    differing = [tag for tag, values in facts.items() if len(values - {""}) > 1]
    for visit in rows:
        if differing:
            visit.refuse(
                f"the scans of the lesion {visit.listed.lesion!r} differ in {differing[0]}, so "
                "they may be of several patients, and it has no growth.",
                _NAME_THEM,
            )
        elif visit.header and not visit.patient:
            visit.notes.append("its PatientID is blank or a placeholder: add a column `patient`")
    return not differing


def _by_date(rows: list[Visit]) -> list[Visit]:
    # Anonymisers shift dates, so those of the headers are never mixed with those of the table.
    scanned = {visit.header and visit.header.day for visit in rows} - {None}
    if len(scanned) == len(rows) and not any(visit.listed.date for visit in rows):
        for visit in rows:
            visit.day = visit.header and visit.header.day
    for visit in rows:
        if not visit.listed.date and not visit.day:
            visit.notes.append("no date, so no growth")
    dated = sorted((visit for visit in rows if visit.day), key=lambda visit: str(visit.day))
    counts = Counter(visit.day for visit in dated)
    repeated = [visit for visit in dated if counts[visit.day] > 1]
    for visit in repeated:
        visit.refuse(
            f"the lesion {visit.listed.lesion!r} is listed twice on one date, so it has no growth.",
            f"Give each of a patient's lesions a name of its own. {_NAME_THEM}",
        )
    return [] if repeated else _in_scanned_order(dated)


def _in_scanned_order(dated: list[Visit]) -> list[Visit]:
    """Without the rows whose order the headers contradict. Shifted dates keep their order."""
    known = [(v.header.day, n) for n, v in enumerate(dated) if v.header and v.header.day]
    latest, earliest = accumulate(known, max), list(accumulate(known[::-1], min))[::-1]
    against = {}
    for (day, number), before, after in zip(known, latest, earliest, strict=True):
        if before[0] > day:
            against[number] = before, (day, number)
        elif after[0] < day:
            against[number] = (day, number), after
    for number, pair in against.items():
        first, second = (
            f"{dated[n].listed.scan_name} as {dated[n].day} (its StudyDate is {day})"
            for day, n in pair
        )
        dated[number].refuse(
            f"the table dates {first} and {second}, which is the opposite order, so they are left "
            "out of growth.csv.",
            "Correct the dates, or clear this lesion's to use the StudyDates. If those are wrong, "
            "give the scans as NIfTI.",
        )
    return [visit for number, visit in enumerate(dated) if number not in against]
