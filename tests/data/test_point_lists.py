import json
from datetime import date

import pytest

from diffoseg import DiffosegError
from diffoseg.data.point_lists import read_points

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
    assert (point.point, point.scan.name, point.problem) == ((-1.5, 2, 3), "1.3.6.mhd", None)
    assert point.id == ("1.3.6-1" if name == "p.csv" else "n 1")


@pytest.mark.parametrize(
    ("texts", "first"),
    [
        (["2020-04-03"], date(2020, 4, 3)),
        (["20200403"], date(2020, 4, 3)),
        (["2020-04-03 00:00:00"], date(2020, 4, 3)),
        (["3 Apr 2020"], date(2020, 4, 3)),
        (["03.04.2020"], date(2020, 4, 3)),
        (["03/04/2020", "25/04/2020"], date(2020, 4, 3)),
        (["03/04/2020", "04/25/2020"], date(2020, 3, 4)),
        (["03/04/2020", "05/06/2020"], None),
        (["43924"], None),
    ],
)
def test_a_date_is_read_only_if_it_is_clear(read, texts, first):
    rows = "".join(f"1.3.6,1,2,3,{text}\n" for text in texts)
    point = read("p.csv", f"scan,x,y,z,date\n{rows}")[0]
    assert (point.day, point.problem is None) == (first, first is not None)
    assert point.scan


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
