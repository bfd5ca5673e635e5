import json
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from diffoseg import DiffosegError
from diffoseg.nodules.points import read_points
from diffoseg.nodules.scans import ScanHeader
from diffoseg.nodules.visits import read_dates
from tests.nodules.test_visits import positions

FCSV = (
    "# Markups fiducial file version = 4.11\n# CoordinateSystem = {}\nv1,{},3,0,0,0,1,1,1,0,n 1,,\n"
)


def markups(space, position):
    points = [{"label": "n 1", "position": position}]
    return json.dumps({"markups": [{"coordinateSystem": space, "controlPoints": points}]})


@pytest.fixture
def read(tmp_path):
    (tmp_path / "subset0").mkdir()
    (tmp_path / "subset0/1.3.6.mhd").touch()

    def read(name, text, scans=None, encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return read_points(tmp_path / name, scans and tmp_path / scans)

    return read


@pytest.mark.parametrize(
    ("name", "text", "scans"),
    [
        ("p.csv", "scan,x,y,z\nsubset0/1.3.6.mhd,-1.5,2,3", None),
        ("p.csv", "\ufeffScan;X;Y;Z\r\nsubset0\\1.3.6.mhd;\N{MINUS SIGN}1,5;2;3\r\n;;;\r\n", None),
        ("p.csv", "seriesuid,coordX,coordY,coordZ,diameter_mm\n1.3.6,-1.5,2,3,5", "."),
        ("p.mrk.json", markups("LPS", [-1.5, 2, 3]), "subset0/1.3.6.mhd"),
        ("1.3.6.mrk.json", markups("RAS", [1.5, -2, 3]), "."),
        ("p.fcsv", FCSV.format("0", "1.5,-2"), "subset0/1.3.6.mhd"),
        ("p.fcsv", FCSV.format("LPS", "-1.5,2"), "subset0/1.3.6.mhd"),
    ],
)
def test_every_form_gives_the_same_point(read, name, text, scans):
    (point,) = read(name, text, scans)
    assert (point.point, point.scan.path.name, point.problem) == ((-1.5, 2, 3), "1.3.6.mhd", None)
    assert point.id == ("1.3.6-1" if name == "p.csv" else "n 1")


@pytest.mark.parametrize(
    "header",
    [
        "scan,x,y,z,patient,lesion,date,Date of birth",
        "Series UID,X (mm),Y (mm),Z (mm),Patient ID,Lesion ID,Study Date,Birth date",
        "image_path,coord_x,coord_y,coord_z,subject_id,nodule_no,scan_date,Download date",
        "SeriesInstanceUID,PosX,PosY,PosZ,MRN,Finding #,Date of exam,x (px)",
        "Scan,x [mm],y [mm],z [mm],PatientID,LesionID,Date,Study Date",
    ],
)
def test_columns_go_by_their_usual_names(read, header):
    (point,) = read("p.csv", f"{header}\n1.3.6,1,2,3,ana,n1,2024-03-01,1950-01-01\n{header}")
    assert (point.scan.path.name, point.point) == ("1.3.6.mhd", (1, 2, 3))
    assert (point.patient, point.lesion, point.given_date) == ("ana", "n1", "2024-03-01")


def two_visits(read, column, first="ana", second="bob"):
    rows = f"1.3.6,1,2,3,n,2020-01-01,{first}\n1.3.6,1,2,3,n,2021-01-01,{second}"
    return read("p.csv", f"scan,x,y,z,lesion,date,{column}\n{rows}")


@pytest.mark.parametrize("column", ["Patienten-ID", "PatID", "Pat.-Nr.", "Case", "Subj", "pt_id"])
def test_other_names_of_the_patient_are_read(read, column):
    visits = two_visits(read, column)
    assert ([visit.patient for visit in visits], positions(visits)) == (["ana", "bob"], [])


@pytest.mark.parametrize("column", ["Pseudonym", "Hospital no", "Paciente", "Last name", "DOB"])
def test_rows_that_differ_in_a_column_that_may_name_patients_have_no_growth(read, column):
    visits = two_visits(read, column)
    assert positions(visits) == []
    assert f"{column.lower()!r} names the patient, rename it" in visits[1].problem.fix
    assert positions(two_visits(read, column, "Ana", "ana")) == [[0, 1]]
    assert positions(two_visits(read, f"{column},patient", "a,p", "b,p")) == [[0, 1]]


@pytest.mark.parametrize(
    "column", ["diameter_mm", "Patient age", "Solid", "Slice no", "Reader ID", "Pathology", "No"]
)
def test_other_columns_may_differ(read, column):
    assert positions(two_visits(read, column)) == [[0, 1]]


@pytest.mark.parametrize(
    ("scanned", "kept"),
    [
        ((1991, 1992, 1993), [[0, 1, 2]]),
        ((2000, 2000, 2000), [[0, 1, 2]]),
        ((2022, None, 2020), []),
        ((2021, 2020, 2022), []),
        ((2020, 2022, 2021, 2023), [[0, 3]]),
    ],
)
def test_dates_may_be_shifted_against_the_headers_but_not_reordered(read, scanned, kept):
    rows = "".join(f"1.3.6,1,2,3,n,{2020 + n}-01-01\n" for n in range(len(scanned)))
    points = read("p.csv", f"scan,x,y,z,lesion,date\n{rows}")
    for point, year in zip(points, scanned, strict=True):
        point.header = ScanHeader("P", day=year and date(year, 1, 1))
    assert positions(points) == kept
    causes = [point.problem.cause for point in points if point.problem]
    assert [cause.count("its StudyDate is") for cause in causes] == (
        [] if scanned == tuple(sorted(scanned, key=str)) else [2, 2]
    )


def test_lung_masks_of_the_same_name_are_no_scans_but_a_second_scan_is(read, tmp_path):
    def add(folder):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "1.3.6.mhd").touch()
        return read("p.csv", "seriesuid,coordX,coordY,coordZ\n1.3.6,1,2,3")[0]

    assert add("seg-lungs-LUNA16/seg-lungs-LUNA16").scan.path.parent.name == "subset0"
    assert "subset0/1.3.6.mhd, subset1/1.3.6.mhd" in add("subset1").problem.cause


APRIL_3, MARCH_4 = date(2020, 4, 3), date(2020, 3, 4)


@pytest.mark.parametrize(
    ("texts", "scanned", "first"),
    [
        *(
            ([text], None, APRIL_3)
            for text in ("2020-04-03", "20200403", "2020/4/3 00:00:00", "3 Apr 2020", "03APR2020")
        ),
        (["April 3, 2020"], None, APRIL_3),
        (["04.04.2020"], None, date(2020, 4, 4)),
        (["03.04.2020"], None, None),
        (["03/04/2020", "05/06/2020"], None, None),
        (["03/04/2020", "25/04/2020"], None, APRIL_3),
        (["03.04.2020", "4.25.2020"], None, MARCH_4),
        (["03-04-2020", "25-04-2020", "04-25-2020"], None, None),
        (["03/04/2020", "25.04.2020"], None, None),
        (["03/04/20", "25/04/20"], None, None),
        (["43924"], None, None),
        (["03-04-2020"], MARCH_4, MARCH_4),
        (["03/04/20"], APRIL_3, APRIL_3),
        (["03/04/2020", "25/04/2020"], MARCH_4, MARCH_4),
        (["03/04/2020"], date(2000, 1, 1), None),
        (["2020-04-03"], date(2000, 1, 1), APRIL_3),
        (["2020-04-03"], MARCH_4, None),
    ],
)
def test_a_date_is_read_only_if_it_is_clear(texts, scanned, first):
    found = read_dates(texts, [scanned, *[None] * len(texts[1:])])[0]
    assert found == first if first else isinstance(found, DiffosegError)


@given(st.lists(st.dates(date(1990, 1, 1), date(2040, 1, 1)), min_size=1, max_size=4), st.data())
def test_no_way_of_writing_dates_gives_a_wrong_one(days, data):
    order = data.draw(st.sampled_from(["dmY", "mdY", "Ymd", "dmy", "mdy", "ymd"]))
    form = data.draw(st.sampled_from("./- ")).join(f"%{part}" for part in order)
    texts = [day.strftime(form) for day in days]
    for day, found in zip(days, read_dates(texts, [None] * len(days)), strict=True):
        assert found == day or isinstance(found, DiffosegError)
    assert read_dates(texts, days) == days


@pytest.mark.parametrize(
    ("name", "text", "scans", "words"),
    [
        ("p.csv", "scan,x,y\na,1,2", None, "no column named z"),
        ("p.csv", "scan,x,y,z\n", None, "0 points"),
        ("p.fcsv", FCSV.format("0", "1,2"), None, "--scans"),
        ("p.fcsv", FCSV.format("IJK", "1,2"), ".", "LPS or RAS"),
        ("p.mrk.json", "{}", ".", "markups file"),
    ],
)
def test_a_list_that_cannot_be_read_says_why(read, name, text, scans, words):
    with pytest.raises(DiffosegError, match=words):
        read(name, text, scans)
