"""Which rows are one lesion of one patient."""

from datetime import date

import pytest

from diffoseg.nodules.points import ListedPoint
from diffoseg.nodules.scans import ScanHeader
from diffoseg.nodules.visits import histories

ANA, BO, NOBODY = ScanHeader("ana"), ScanHeader("bo"), ScanHeader()


def positions(rows):
    return [list(map(rows.index, history)) for history in histories(rows)]


def visits(headers, patients=None, dates=None):
    dates = dates or [f"202{n}-01-01" for n in range(len(headers))]
    rows = zip(headers, patients or [""] * len(headers), dates, strict=True)
    return [ListedPoint("", "", "", "n", who, day, header=header) for header, who, day in rows]


@pytest.mark.parametrize(
    ("headers", "patients", "lesions", "refused"),
    [
        ([ANA, BO, ANA, BO], None, [[0, 2], [1, 3]], 0),
        ([ANA, BO], None, [], 0),
        ([ANA, BO], ["p", "p"], [[0, 1]], 0),
        ([ANA, ANA], ["p", "q"], [], 0),
        ([None, None, None], ["p", "q", "p"], [[0, 2]], 0),
        ([ANA, None], None, [[0, 1]], 0),
        ([ANA, BO, None, ANA], None, [[0, 3]], 1),
        ([ScanHeader(name="ana"), ScanHeader(name="bo")], None, [], 2),
        ([ScanHeader("study", sex="F"), ScanHeader("study", sex="M")], None, [], 2),
        ([ScanHeader(sex="F"), ScanHeader(sex="M")], ["p", "p"], [[0, 1]], 0),
        ([ScanHeader("ana", "doe^ana"), ScanHeader("ana", "roe^ana")], None, [[0, 1]], 0),
    ],
)
def test_a_lesion_belongs_to_one_patient(headers, patients, lesions, refused):
    rows = visits(headers, patients)
    assert positions(rows) == lesions
    problems = [row.problem for row in rows if row.problem]
    assert len(problems) == refused
    assert all("column `patient`" in problem.fix for problem in problems)


def test_a_blank_id_is_pointed_out():
    rows = visits([NOBODY, NOBODY])
    histories(rows)
    assert all("column `patient`" in row.notes[0] for row in rows)


@pytest.mark.parametrize(
    ("years", "dates", "lesions"),
    [
        ((2021, 2020), ["", ""], [[1, 0]]),
        ((2000, 2000), ["", ""], []),
        ((2000, 2001), ["2024-01-01", ""], []),
    ],
)
def test_the_headers_give_the_dates_only_if_they_differ_and_the_table_has_none(
    years, dates, lesions
):
    rows = visits([ANA._replace(day=date(year, 1, 1)) for year in years], dates=dates)
    assert positions(rows) == lesions
