"""Which rows of a point list are one lesion of one patient, and on which days it was scanned."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime
from itertools import accumulate

import numpy as np
from scipy import ndimage

from diffoseg.data.case import Case
from diffoseg.nodules.growth import Measured
from diffoseg.nodules.points import ListedPoint, Point, trying
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import identity

_NAME_THEM = "Say whose each scan is in a column `patient`."

# For a date with its separators as hyphens.
_FORMS = (
    *("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d"),
    *("%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y", "%Y-%b-%d", "%d-%b-%y"),
)
_WRITE_ISO = "Write it as year-month-day, such as 2024-03-31."

# In Hounsfield units. Air outside the body and in the bowel is emptier than lung.
_AIR, _DENSEST_LUNG, _EMPTIEST_LUNG, _SOFT_TISSUE = -1000, -400, -950, 200
# In millimetres: the pixels that lungs are sought in, half of the widest airway or junction that
# joins them, the least between their centroids, and the planes above and below a nodule.
_PIXEL, _BRIDGE, _LUNGS_APART, _LEVELS = 2.0, 5.0, 60.0, (-8.0, 0.0, 8.0)
_LEAST_LUNG_MM2 = 800
# In millimetres: how far a breath may move a nodule, and half the side of its neighbourhood.
_BREATH, _AROUND = 30.0, 16.0
_ALIKE = 0.6


def histories(visits: Sequence[ListedPoint]) -> list[list[ListedPoint]]:
    """For each lesion that has growth, its rows by date. Sets each row's `day`."""
    texts = [visit.given_date for visit in visits]
    days = read_dates(texts, [visit.header and visit.header.day for visit in visits])
    by_name = defaultdict(list)
    for visit, day in zip(visits, days, strict=True):
        if isinstance(day, DiffosegError):
            visit.refuse(day.cause, day.fix)
        else:
            visit.day = day
        if visit.lesion:
            by_name[visit.lesion].append(visit)
    found = []
    for rows in (own for name, named in by_name.items() for own in _by_patient(name, named)):
        with trying(*rows):
            _check_one_person(rows)
            found.append(_by_date(rows))
    return [rows for rows in found if len(rows) > 1]


def _by_patient(name: str, rows: list[ListedPoint]) -> Iterator[list[ListedPoint]]:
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
        if len(own) == 1 and own[0].given_patient and in_header and in_headers[in_header] > 1:
            own[0].notes.append(
                "no growth: the table gives another patient for the other scans of this PatientID"
            )
        elif len(own) == 1 and not own[0].given_patient:
            own[0].notes.append(
                "no growth: the other scans of this lesion name have another PatientID, which a "
                "column `patient` would override"
            )
        yield own


def _check_one_person(rows: list[ListedPoint]) -> None:
    """An anonymiser may give everyone one id, so the rest of the headers must not disagree."""
    if len(rows) < 2 or all(visit.given_patient for visit in rows):
        return
    for column in rows[0].personal:
        if len({identity(visit.personal[column]) for visit in rows} - {""}) > 1:
            raise DiffosegError(
                f"the rows of the lesion {rows[0].lesion!r} differ in the column "
                f"{column!r}, so they may be of several patients, and it has no growth.",
                f"If {column!r} names the patient, rename it to `patient`. If not, remove it, "
                "or add a column `patient`.",
            )
    headers = [visit.header for visit in rows if visit.header]
    has_id = all(header.patient for header in headers)
    facts = {
        "PatientSex": {header.sex for header in headers},
        "PatientBirthDate": {header.birth for header in headers},
        # One person's name is written in many ways, so an id counts for more.
        "PatientName": set() if has_id else {header.name for header in headers},
    }
    if differing := [tag for tag, values in facts.items() if len(values - {""}) > 1]:
        raise DiffosegError(
            f"the scans of the lesion {rows[0].lesion!r} differ in {differing[0]}, so "
            "they may be of several patients, and it has no growth.",
            _NAME_THEM,
        )
    for visit in rows:
        if visit.header and not visit.patient:
            visit.notes.append("its PatientID is blank or a placeholder: add a column `patient`")


def _by_date(rows: list[ListedPoint]) -> list[ListedPoint]:
    # Anonymisers shift dates, so those of the headers are never mixed with those of the table.
    scanned = {visit.header and visit.header.day for visit in rows} - {None}
    if len(scanned) == len(rows) and not any(visit.given_date for visit in rows):
        for visit in rows:
            visit.day = visit.header and visit.header.day
    for visit in rows:
        if not visit.given_date and not visit.day:
            visit.notes.append("no date, so no growth")
    dated = sorted((visit for visit in rows if visit.day), key=lambda visit: str(visit.day))
    counts = Counter(visit.day for visit in dated)
    repeated = [visit for visit in dated if counts[visit.day] > 1]
    for visit in repeated:
        visit.refuse(
            f"the lesion {visit.lesion!r} is listed twice on one date, so it has no growth.",
            f"Give each of a patient's lesions a name of its own. {_NAME_THEM}",
        )
    return [] if repeated else _in_scanned_order(dated)


def _in_scanned_order(dated: list[ListedPoint]) -> list[ListedPoint]:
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
            f"{dated[n].scan_name} as {dated[n].day} (its StudyDate is {day})" for day, n in pair
        )
        dated[number].refuse(
            f"the table dates {first} and {second}, which is the opposite order, so they are left "
            "out of growth.csv.",
            "Correct the dates, or clear this lesion's to use the StudyDates. If those are wrong, "
            "give the scans as NIfTI.",
        )
    return [visit for number, visit in enumerate(dated) if number not in against]


def _readings(text: str) -> dict[str, date]:
    """Every date that `text` can mean, by the form in which it does."""
    day = re.split(r"[ T]\d+:", text)[0].strip(" .")
    day = re.sub(r"^(\d{4})(\d\d)(\d\d)(\.0)?$", r"\1-\2-\3", day)
    day = re.sub(r"^(\d\d?)([A-Za-z]{3})(\d+)$", r"\1-\2-\3", day)
    found = {}
    for form in _FORMS:
        with suppress(ValueError):
            found[form] = datetime.strptime(re.sub(r"[-/.,\s]+", "-", day), form).date()
    return found


def read_dates(
    texts: Sequence[str], scanned: Sequence[date | None]
) -> list[date | DiffosegError | None]:
    """A column's dates, None for its blanks, and an error for each that is not clear.

    The order of day and month is never assumed. 03.04.2020 is read only if its scan's own date, or
    the others that are written like it, show which number is the month.

    Args:
        scanned: The date in the header of each row's scan.
    """
    options = [_readings(text) for text in texts]
    possible = [
        {form: day for form, day in own.items() if day == header} or own
        for own, header in zip(options, scanned, strict=True)
    ]
    styles = [_style(text) for text in texts]
    fitting: dict[str, set[str]] = defaultdict(lambda: set(_FORMS))
    for style, own in zip(styles, possible, strict=True):
        if own:
            fitting[style] &= set(own)
    return [
        _chosen(text, own, fitting[style], header) if text else None
        for text, own, style, header in zip(texts, possible, styles, scanned, strict=True)
    ]


def _style(text: str) -> str:
    """Such as "n/n/Y". One program wrote the dates of a style, and in one order."""
    day = re.sub(r"[A-Za-z]+", "b", re.split(r"[ T]\d+:", text)[0])
    return re.sub(r"\d+", lambda digits: "Y" if len(digits[0]) > 2 else "n", day)


def _chosen(
    text: str, own: dict[str, date], fitting: set[str], header: date | None
) -> date | DiffosegError:
    days = sorted({day for form, day in own.items() if form in fitting} or set(own.values()))
    if len(days) != 1:
        doubt = f"may be {' or '.join(map(str, days))}" if days else "is not clear"
        return DiffosegError(
            f"the date {text!r} {doubt}, so it is left out of growth.csv.", _WRITE_ISO
        )
    (day,) = days
    if header and header != day and (header.year, header.day, header.month) == day.timetuple()[:3]:
        return DiffosegError(
            f"the date {text!r} has its day and month swapped: the scan is of {header}.",
            f"Write it as {header}.",
        )
    return day


def apart(first: Measured, second: Measured, is_one_scan: bool) -> str:
    """Where the two lie, if that shows them to be different nodules.

    Each scan has its own origin, so coordinates alone say nothing. With no clear answer, they pass.
    """
    sides = [lung_at(each.scan, each.middle) for each in (first, second)]
    if all(sides) and sides[0] != sides[1]:
        return f"in the {sides[0]} and the {sides[1]} lung"
    distance = math.dist(first.middle, second.middle)
    if is_one_scan and distance > max(first.diameter, second.diameter):
        return f"{distance:.0f} mm apart in one scan"
    is_one_frame = _frame_of(first.scan) == _frame_of(second.scan) != ""
    if is_one_frame and lies_elsewhere(first.scan, first.middle, second.scan, second.middle):
        return f"{distance:.0f} mm apart in one frame of reference"
    return ""


def lung_at(scan: Case, point: Point) -> str | None:
    """The patient's "left" or "right". None unless the scan shows both lungs near the point."""
    sides = {_side_in_plane(scan, np.add(point, (0, 0, level))) for level in _LEVELS} - {None}
    return sides.pop() if len(sides) == 1 else None


def _frame_of(scan: Case) -> str:
    series = scan.geometry.grid and scan.geometry.grid.series
    return series.frame_of_reference if series else ""


def lies_elsewhere(first: Case, here: Point, second: Case, there: Point) -> bool:
    """For scans in one frame of reference: whether the second shows `here` far from `there`.

    An anonymiser may give one frame to scans with different origins, so the pictures must agree.
    """
    if math.dist(here, there) <= _BREATH:
        return False
    steps = np.arange(-_AROUND, _AROUND + 1, _PIXEL)
    offsets = np.stack(np.meshgrid(steps, steps, steps), -1).reshape(-1, 3)
    own = _densities(first, offsets + here)
    unmoved, moved = (_likeness(own, _densities(second, offsets + at)) for at in (here, there))
    return unmoved > max(moved, _ALIKE)


def _side_in_plane(scan: Case, point: np.ndarray) -> str | None:
    sizes = np.abs(scan.geometry.affine[:2, :3]) @ scan.volume_shape
    middle = scan.geometry.affine[:2] @ [*np.subtract(scan.volume_shape, 1) / 2, 1]
    x, y = (np.arange(-s / 2, s / 2, _PIXEL) + m for s, m in zip(sizes, middle, strict=True))
    places = np.stack(np.meshgrid(x, y, point[2], indexing="ij"), -1)[:, :, 0]
    values = _densities(scan, places.reshape(-1, 3)).reshape(places.shape[:2])
    values = np.nan_to_num(values, nan=_AIR)
    air = ndimage.median_filter(values, 5) < _DENSEST_LUNG
    pieces, count = ndimage.label(ndimage.distance_transform_edt(air, _PIXEL) > _BRIDGE)
    lungs = [
        places[piece][:, :2]
        for piece in (pieces == number for number in range(1, count + 1))
        if piece.sum() * _PIXEL**2 >= _LEAST_LUNG_MM2 and np.median(values[piece]) > _EMPTIEST_LUNG
    ]
    if len(lungs) != 2:
        return None
    right, left = sorted(lungs, key=lambda lung: lung[:, 0].mean())
    across, deep = np.abs(left.mean(0) - right.mean(0))
    to_right, to_left = (np.linalg.norm(lung - point[:2], axis=1).min() for lung in (right, left))
    if across < max(_LUNGS_APART, deep) or abs(to_right - to_left) < 2 * _BRIDGE:
        return None
    return "right" if to_right < to_left else "left"


def _densities(scan: Case, points: np.ndarray) -> np.ndarray:
    """Of the voxels at (n, 3) LPS points, and NaN outside the scan."""
    to_index = np.linalg.inv(scan.geometry.affine)[:3]
    indices = np.rint(points @ to_index[:, :3].T + to_index[:, 3]).astype(int)
    inside = ((indices >= 0) & (indices < scan.volume_shape)).all(1)
    values = np.full(len(points), np.nan)
    if inside.any():
        low, high = indices[inside].min(0), indices[inside].max(0) + 1
        block = scan.block(tuple(map(slice, low, high)))[0]
        values[inside] = block[*(indices[inside] - low).T]
    return values.clip(_AIR, _SOFT_TISSUE)


def _likeness(first: np.ndarray, second: np.ndarray) -> float:
    """Their correlation, or 0 if they have too little in common to tell."""
    both = np.isfinite(first + second)
    if 4 * both.sum() < len(both) or not (first[both].std() and second[both].std()):
        return 0.0
    return float(np.corrcoef(first[both], second[both])[0, 1])
