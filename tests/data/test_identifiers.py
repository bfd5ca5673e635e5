import csv
from string import ascii_lowercase

import pytest
from hypothesis import given
from hypothesis import strategies as st

import diffoseg
from diffoseg.bundle.patients import Patients
from diffoseg.data.opening import open_data
from diffoseg.data.tables import read_table
from diffoseg.evaluation.authorship import seen_patients
from diffoseg.utils.names import identity, tidied
from tests.data.builders import problems_of, save_case, save_cases

AWKWARD = ["dose 50%", "a%3Ab", "=1+1", "-x;=2", 'who? <"me">', "a/b", ".hidden", "刘洋", "010"]


def save_table(root, rows, columns="case,rater", encoding="utf-8"):
    """Each row starts with the number of its image and the name of its mask."""
    save_cases(root, 1 + max(row[0] for row in rows))
    with (root / "t.csv").open("w", newline="", encoding=encoding) as file:
        writer = csv.writer(file)
        writer.writerow(["image", "mask", *columns.split(",")])
        for number, mask, *rest in rows:
            writer.writerow([f"case{number:02d}/{n}.nii.gz" for n in ("image", mask)] + rest)
    return root / "t.csv"


@given(st.text(ascii_lowercase, max_size=3), st.integers(0, 999), st.integers(0, 999))
def test_spelling_joins_names_and_nothing_else_does(word, number, other):
    assert identity(f" {word.upper()}\N{NO-BREAK SPACE}{number:05d}") == identity(f"{word}{number}")
    assert (identity(f"{word}{number}") == identity(f"{word}{other}")) == (number == other)
    assert identity(f"1.0{number}") != identity(f"1.{number}")


@pytest.mark.parametrize(("one", "other"), [("P01", "p1"), ("007", "7"), ("ID 12", "id12")])
def test_a_patient_spelled_twice_is_never_on_both_sides(tmp_path, one, other):
    rows = [[0, "bob", "a", "bob", one, "train"], [1, "bob", "b", "bob", other, "test"]]
    (problem,) = problems_of(save_table(tmp_path, rows, "case,rater,patient,split"))
    assert "two splits" in problem
    cohort = open_data(save_table(tmp_path, rows, "case,rater,patient,note"), None)
    assert [entry.patient for entry in cohort.entries] == [one, one]
    assert repr(other) in cohort.warnings[0]
    trained = Patients().with_trained({other}, [])
    assert seen_patients(trained, cohort, cohort.entries) == {one}


def test_cases_raters_and_groups_are_joined_across_spellings(tmp_path):
    rows = [
        [0, "alice", "07", "Reader 1", "Site A"],
        [0, "bob", "7", "reader2", "site a"],
        [1, "alice", "8", "READER01", "SITEA"],
    ]
    cohort = open_data(save_table(tmp_path, rows, "case,rater,site"))
    assert set(cohort.raters) == {"Reader 1", "reader2"}
    assert [(e.id, e.attributes["site"]) for e in cohort.entries] == [
        ("07", "Site A"),
        ("8", "Site A"),
    ]


def test_case_folders_that_differ_by_zeros_share_a_split(tmp_path):
    for seed, name in enumerate(["p1", "p01", "p2", "p3", "p4", "p5"]):
        save_case(tmp_path / name, seed=seed)
    patients = {entry.id: entry.patient for entry in open_data(tmp_path).entries}
    assert patients["p1"] == patients["p01"]


def test_names_survive_prepare_twice_and_stay_text(tmp_path):
    raters = [*AWKWARD, "image", "task2_x", "task1_x", "ct"]
    rows = [[n, "bob", name, rater] for n, name in enumerate(AWKWARD) for rater in raters]

    def names(path):
        cohort = open_data(path)
        cases = {e.id: (e.patient, e.split, set(e.load().masks)) for e in cohort.select("all")}
        return cohort.raters, cases

    source = save_table(tmp_path / "data", rows)
    diffoseg.prepare(source, out=tmp_path / "once")
    diffoseg.prepare(tmp_path / "once", out=tmp_path / "twice")
    assert names(source) == names(tmp_path / "once") == names(tmp_path / "twice")
    assert set(names(source)[0]) == set(raters)
    with (tmp_path / "twice/splits.csv").open(encoding="utf-8") as file:
        assert not [row for row in csv.reader(file) if row[0][0] in "=+-@"]


@given(st.text(st.characters(categories=["L", "Sm"]), min_size=1, max_size=6))
def test_valid_utf8_is_read_as_utf8(tmp_path_factory, word):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    path.write_text(f"case,site\nc1,{word}\n", encoding="utf-8")
    assert read_table(path, ["case"])[0].cells["site"] == tidied(word)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_spreadsheets_encodings_give_the_same_names(tmp_path, encoding):
    table = save_table(tmp_path, [[0, "bob", "c", "Zoë"]], encoding=encoding)
    assert open_data(table).raters == ("Zoë",)
