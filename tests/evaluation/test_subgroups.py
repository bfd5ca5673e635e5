"""Each group's scores, through `score` and `compare`."""

import numpy as np
import pytest

import diffoseg
from diffoseg.evaluation.subgroups import split_scores, splittable

SITES = ["=north"] * 6 + ["south"] * 7 + [""]


@pytest.fixture(scope="module")
def scored(phantoms, predict, tmp_path_factory):
    """Two tools, of which the second fails in the south, and each half of the first apart."""
    root = tmp_path_factory.mktemp("groups")
    rows = "".join(f"phantom{n},{site},{21 + 4.5 * n}\n" for n, site in enumerate(SITES))
    (root / "t.csv").write_text(f"case,site,age\n{rows}")

    def score(name, shift, cases=range(14)):
        def masks(case):
            is_south = SITES[int(case.id[-4:])] == "south"
            return {"sample_00": np.roll(case.masks["tight"], shift * is_south, 0)}

        (root / "c.csv").write_text("case\n" + "\n".join(f"phantom{n}" for n in cases))
        settings = {"data.attributes": root / "t.csv", "data.cases": root / "c.csv"}
        folder = predict(phantoms, root / f"masks-{name}", masks)
        for other in set(range(14)) - set(cases):
            (folder / f"phantom{other:04d}/sample_00.nii.gz").unlink()
            (folder / f"phantom{other:04d}").rmdir()
        diffoseg.score(folder, phantoms, out=root / name, split="all", overrides=settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("diffoseg.scoring.results.scores_page", lambda *_: "")
        score("good", 0)
        score("poor", 4)
        score("folds/0", 0, range(6))
        score("folds/1", 0, range(6, 14))
    return root


def test_groups_csv_has_the_means_of_the_cases_the_worst_and_the_gap(scored, read_csv, tmp_path):
    diffoseg.compare(scored / "good", scored / "poor", out=tmp_path / "table.md")
    rows = [row for row in read_csv(tmp_path / "groups.csv") if row["attribute"] == "site"]
    geds = {
        name: np.array([float(row["ged"]) for row in read_csv(scored / name / "cases.csv")])
        for name in ("good", "poor")
    }
    north, south, blank = (row for row in rows if row["model"] == "poor")
    assert [(row["group"], row["cases"]) for row in (north, south, blank)] == [
        ("'=north", "6"),
        ("south", "7"),
        ("(blank)", "1"),
    ]
    assert float(south["ged"]) == pytest.approx(geds["poor"][6:13].mean())
    assert float(south["ged_low"]) < float(south["ged"]) < float(south["ged_high"])
    assert float(south["ged_gap"]) == pytest.approx(float(south["ged"]) - geds["poor"][:6].mean())
    assert float(south["ged_difference"]) == pytest.approx(
        (geds["poor"] - geds["good"])[6:13].mean()
    )
    assert (float(north["ged_difference"]), float(south["ged_difference_low"]) > 0) == (0, True)
    assert [(row["ged_worst"], row["dice_worst"]) for row in (north, south)] == [
        ("no", "no"),
        ("yes", "yes"),
    ]
    assert "| site | poor | south (7 cases, 7 patients)" in (tmp_path / "table.md").read_text()


def test_folds_are_binned_together(scored):
    whole, pooled = diffoseg.compare(scored / "good", scored / "folds")["runs"]
    assert list(pooled["groups"]["age"]["values"]) == ["under 40", "40 to under 60", "60 and over"]
    assert pooled["groups"]["age"]["gap"] == whole["groups"]["age"]["gap"]


def test_a_second_table_in_the_folder_leaves_the_first_ones_groups(scored, tmp_path):
    diffoseg.compare(scored / "good", out=tmp_path / "one.md")
    first = (tmp_path / "groups.csv").read_text()
    diffoseg.compare(scored / "good", out=tmp_path / "one.tex")
    diffoseg.compare(scored / "poor", out=tmp_path / "two.md")
    assert (tmp_path / "groups.csv").read_text() == first
    assert [path.name for path in tmp_path.glob("*-groups.csv")] == ["two-groups.csv"]


def test_runs_that_differ_in_an_attribute_are_not_split_by_it(scored, tmp_path):
    text = (scored / "poor/scores.json").read_text()
    (tmp_path / "scores.json").write_text(text.replace('"south"', '"east"'))
    compared = diffoseg.compare(scored / "good", tmp_path)
    assert list(compared["runs"][0]["groups"]) == ["age"]
    assert any("site (phantom0006: south and east)" in each for each in compared["warnings"])


def test_a_gap_to_a_few_patients_has_no_interval_and_a_stray_word_makes_no_groups():
    patients, scores = list("abcdefghij"), {"ged": np.stack([np.arange(10.0), np.ones(10)], 1)}
    gap = split_scores(patients, list("xxxxxxxyyy"), scores)["gap"]["ged"]
    assert (gap["mean"], gap["low"], gap["worst"]) == (5, None, "y")
    kept, warnings = splittable({"age": [*map(str, range(60, 69)), ">89"], "site": patients})
    assert (kept, "holds numbers, but also '>89'" in warnings[0]) == (["site"], True)
