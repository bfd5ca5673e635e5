"""Dates as people write them. The order of day and month is never assumed."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime

from diffoseg.utils.errors import DiffosegError

_ISO = "%Y-%m-%d"
# For a date with its separators as hyphens.
_FORMS = (
    *(_ISO, "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d"),
    *("%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y", "%Y-%b-%d", "%d-%b-%y"),
)
_FIX = "Write it as year-month-day, such as 2024-03-31."


def readings(text: str) -> dict[str, date]:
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

    03.04.2020 is read only if its scan's own date, or the others that are written like it, show
    which number is the month.

    Args:
        scanned: The date in the header of each row's scan.
    """
    options = [readings(text) for text in texts]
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
        return DiffosegError(f"the date {text!r} {doubt}, so it is left out of growth.csv.", _FIX)
    (day,) = days
    if header and header != day and (header.year, header.day, header.month) == day.timetuple()[:3]:
        return DiffosegError(
            f"the date {text!r} has its day and month swapped: the scan is of {header}.",
            f"Write it as {header}.",
        )
    return day
