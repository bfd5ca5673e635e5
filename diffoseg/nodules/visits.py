"""Which rows of a point list are one lesion of one patient, and on which days it was scanned."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime
from itertools import accumulate

from diffoseg.nodules.points import ListedPoint
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import identity

_NAME_THEM = "Say whose each scan is in a column `patient`."

# For a date with its separators as hyphens.
_FORMS = (
    *("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d"),
    *("%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y", "%Y-%b-%d", "%d-%b-%y"),
)
_WRITE_ISO = "Write it as year-month-day, such as 2024-03-31."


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
    lesions = (own for name, rows in by_name.items() for own in _by_patient(name, rows))
    dated = (_by_date(own) for own in lesions if _is_one_person(own))
    return [own for own in dated if len(own) > 1]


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


def _is_one_person(rows: list[ListedPoint]) -> bool:
    """An anonymiser may give everyone one id, so the rest of the headers must not disagree."""
    if len(rows) < 2 or all(visit.given_patient for visit in rows):
        return True
    for column in rows[0].personal:
        if len({identity(visit.personal[column]) for visit in rows} - {""}) > 1:
            for visit in rows:
                visit.refuse(
                    f"the rows of the lesion {visit.lesion!r} differ in the column "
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
                f"the scans of the lesion {visit.lesion!r} differ in {differing[0]}, so "
                "they may be of several patients, and it has no growth.",
                _NAME_THEM,
            )
        elif visit.header and not visit.patient:
            visit.notes.append("its PatientID is blank or a placeholder: add a column `patient`")
    return not differing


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
