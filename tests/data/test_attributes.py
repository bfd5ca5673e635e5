"""`data.attributes`, and the groups that values fall into."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, strategies

from diffoseg import DiffosegError, check
from diffoseg.data import write_phantoms
from diffoseg.data.case_lists import groups_of
from diffoseg.data.opening import open_data
from diffoseg.data.options import DataOptions
from diffoseg.evaluation.subgroups import splittable
from diffoseg.utils.groups import Groups, why_no_groups


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("data"), cases=3, shape=(8, 8))


def joined(data, path, text, encoding="utf-8", **options):
    path.write_bytes(text.encode(encoding))
    return open_data(data, DataOptions(attributes=path, **options))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_spreadsheet_is_joined_and_what_does_not_match_is_told(data, tmp_path, encoding):
    text = "Patient ;Site;Age\r\nPHANTOM0;Århus;61,5\r\nphantom0001;århus;NA\r\nnobody;Oslo;3\r\n;;"
    found = joined(data, tmp_path / "t.csv", text, encoding)
    assert [entry.attributes for entry in found.entries] == [
        {"site": "Århus", "age": "61,5"},
        {"site": "Århus"},
        {},
    ]
    assert "t.csv has 1 row that no case matches: 'nobody' (line 4)." in found.warnings
    assert "t.csv has no row for 1 case: phantom0002." in found.warnings


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("case,age\nphantom0001,4\nphantom0001,4.0\nphantom0001,5", "'4.0' in line 3, and '5'"),
        ("case,age\nother,4", "names none of the data's cases"),
        ("name,age\nphantom0001,4", "no column named case or patient"),
        ("case\nphantom0001", "holds no attributes"),
        ("case,patient,age\nphantom0,p,4\nphantom1,p,4", "could fall into different splits"),
    ],
)
def test_a_table_that_cannot_be_right_is_refused(data, tmp_path, text, words):
    with pytest.raises(DiffosegError, match=f"t.csv: .*{words}"):
        joined(data, tmp_path / "t.csv", text)


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ("1.1 1.10 1.2", "1.1 and 1.10, which may be one number or two codes"),
        ("1,200 3,400 900", "1,200, whose comma may mark decimals or thousands"),
        ("750.5 1,150.5 1,900.5", "1,150.5, whose thousands are marked"),
        ("750,5 1.150,5 1'900", "whose thousands are marked"),
        ("v1.1 v1.10 v1.2", None),
        ("1.0 1.00 1.1", None),
        ("0,625 1,250 2,500", None),
    ],
)
def test_numbers_that_could_mean_something_else_make_no_groups(data, tmp_path, values, said):
    rows = [f"phantom{n};{value}" for n, value in enumerate(values.split())]
    (tmp_path / "t.csv").write_text("\n".join(["case;version", *rows]))
    listed = str(check(data, overrides={"data.attributes": tmp_path / "t.csv"}))
    names, warnings = splittable({"version": values.split()})
    assert [said in warning for warning in warnings] == [True] * bool(said)
    assert (names == [], "version: no groups" in listed) == (bool(said), bool(said))
    if said:
        with pytest.raises(DiffosegError, match=said):
            groups_of("version", values.split())


def test_a_list_of_cases_leaves_no_row_unmatched(data, tmp_path):
    (tmp_path / "cases.csv").write_text("case\nphantom0")
    text = "case,age\nphantom0,1\nphantom1,2\nphantom2,3"
    assert not joined(data, tmp_path / "t.csv", text, cases=tmp_path / "cases.csv").warnings


def test_lidc_is_joined_by_nodule(real_data):
    patient = real_data / "LIDC-IDRI-slices/LIDC-IDRI-0003"
    found = open_data(patient, DataOptions(attributes=real_data / "lidc-nodules.csv"))
    textures = {e.id.split("_")[1]: e.attributes["texture"] for e in found.entries}
    assert (textures["nodule-0"], len(set(textures.values())) > 1) == ("1.0", True)
    assert "nodule" not in found.entries[0].attributes


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ("1 1.5 2.25 3 4.5 5 5 5", ("under 2", "2 to under 3", "3 to under 4", "4 and over")),
        ("2,5 1.25 2.50 NA - 5", ("1.25", "2.5", "5")),
        ("0 1 2 3 4 5 6 10", ("0", "1", "2", "3", "4", "5", "6", "10")),
        (
            "-0.31 -0.2 -0.15 0.01 0.1 0.33",
            ("under -0.2", "-0.2 to under 0", "0 to under 0.2", "0.2 and over"),
        ),
        ("007 012 104 250 310 NA 920", ("007", "012", "104", "250", "310", "920")),
        ("07 7 12", ("7", "12")),
        ("+ - n/a T10 T2", ("+", "-", "T2", "T10")),
    ],
)
def test_groups_follow_the_stated_rule(values, names):
    assert (Groups.of(values.split()).names, why_no_groups(values.split())) == (names, None)


@given(strategies.lists(strategies.floats(-1e9, 1e9, width=32), min_size=1, max_size=60))
def test_every_number_is_in_one_of_a_few_groups_that_keep_their_order(numbers):
    groups = Groups.of(map(repr, numbers))
    places = [groups.names.index(groups.name_of(repr(number))) for number in sorted(numbers)]
    assert places == sorted(places)
    assert len(groups.names) <= (5 if groups.edges else 21)


def test_an_outlier_does_not_push_all_others_into_one_bin():
    ages = [*map(str, np.random.default_rng(0).integers(21, 80, 200)), "999"]
    assert max(Counter(map(Groups.of(ages).name_of, ages)).values()) < 90
