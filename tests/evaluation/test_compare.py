import copy
import json

import pytest

import diffoseg
from diffoseg import DiffosegError
from diffoseg.utils.tables import as_csv, as_latex, as_markdown


@pytest.fixture
def save(study, tmp_path):
    """Store the study's scores under a name, with GED shifted or only some cases kept."""

    def save(name, shift=0.0, cases=slice(None), **changes):
        scores = copy.deepcopy(study.scores) | changes
        table = scores["per_case"]
        table["total"]["ged"] = [
            total + shift * count
            for total, count in zip(table["total"]["ged"], table["count"]["ged"], strict=True)
        ]
        for part in (table, table["total"], table["count"]):
            part |= {key: value[cases] for key, value in part.items() if isinstance(value, list)}
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "scores.json").write_text(json.dumps(scores))
        return tmp_path / name

    return save


def test_the_verdict_is_plain_and_knows_that_lower_ged_is_better(save, run, study):
    old, new = save("old"), save("new", shift=-0.01)
    first, second = diffoseg.compare(old, new / "scores.json")["runs"]
    assert first["metrics"]["ged"] == pytest.approx(study.scores["metrics"]["ged"], rel=0.05)
    assert first["metrics"]["ged"]["mean"] == pytest.approx(study.scores["metrics"]["ged"]["mean"])
    ged = second["differences"]["ged"]
    assert [ged[key] for key in ("mean", "low", "high")] == pytest.approx([-0.01] * 3)
    assert ged["verdict"] == "new is better"
    assert second["differences"]["soft_dice"]["verdict"] == "no detectable difference"
    printed = run("compare", new, old).stdout
    assert "+0.010 (+0.010, +0.010)  new is better" in printed
    assert "10 samples per case, standard convention" in printed
    assert "better" not in run("compare", old, old).stdout


def test_folds_add_cases_and_seeds_are_averaged(save, tmp_path):
    for seed, shift in enumerate((0.01, 0.03)):
        for fold, cases in enumerate((slice(5), slice(5, None))):
            save(f"pooled/seed{seed}/fold{fold}", shift, cases)
    result = diffoseg.compare(save("whole"), tmp_path / "pooled")
    pooled = result["runs"][1]
    assert (result["cases"], pooled["name"], len(pooled["files"])) == (12, "pooled", 4)
    assert pooled["differences"]["ged"]["mean"] == pytest.approx(0.02)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cases": slice(1, None)}, "different cases: 1 only in .*-case0"),
        ({"convention": "diffoseg"}, "convention diffoseg"),
        ({"labels": [0, 1]}, "labels"),
        ({"tolerance": 1}, "tolerance"),
        ({"format": 2}, "Upgrade"),
        ({"samples": None}, "whole scores"),
    ],
)
def test_unlike_or_broken_runs_are_refused(save, changes, message):
    with pytest.raises(DiffosegError, match=message):
        diffoseg.compare(save("a"), save("b", **changes), measures=["ged", "surface_dice"])


def test_the_same_ids_on_other_masks_are_different_cases(save, study):
    table = copy.deepcopy(study.scores["per_case"])
    table["fingerprint"].reverse()
    with pytest.raises(DiffosegError, match="raters' masks"):
        diffoseg.compare(save("a"), save("b", per_case=table))


def test_sample_counts_may_differ_between_runs_but_not_within_a_pool(save):
    a, b = save("a", warnings=["Trained on them."]), save("b", samples=1)
    first, second = diffoseg.compare(a, b)["warnings"]
    assert (first, "sample counts differ" in second) == ("a: Trained on them.", True)
    with pytest.raises(DiffosegError, match="same samples"):
        diffoseg.compare([a, b])


def test_the_table_is_written_in_each_format_and_never_overwritten(save, run, tmp_path, read_csv):
    a, b = save("=a"), save("b_50%", shift=0.5)
    for suffix in ("md", "tex", "csv"):
        assert run("compare", a, b, "--out", tmp_path / f"t.{suffix}").exit_code == 0
    assert (
        r"| b\_50% minus =a |  |  |  | +0.500 (+0.500, +0.500) |" in (tmp_path / "t.md").read_text()
    )
    assert r"b\_50\% & standard & 10 & 12 & " in (tmp_path / "t.tex").read_text()
    row = next(row for row in read_csv(tmp_path / "t.csv") if row["verdict"])
    assert (float(row["difference"]), row["verdict"]) == (pytest.approx(0.5), "'=a is better")
    for words, message in [
        (("--out", tmp_path / "t.md"), "--force"),
        (("--out", tmp_path / "t.xlsx"), ".md, .csv or .tex"),
        (("--measure", "gde"), "Did you mean 'ged'"),
        ((tmp_path / "absent",), "no such file"),
        ((tmp_path / "t.md",), "not valid JSON"),
    ]:
        result = run("compare", a, *words)
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_text_never_becomes_markup():
    assert as_csv([[" =1", "\t1", "a;=1", -1.5]]) == '"\' =1","\'\t1","a;=1",-1.5\n'
    assert as_markdown([["a|b\n<i>[x](y)"]]).startswith(r"| a\|b \<i\>\[x\](y) |")
    assert r"{[}1{]}\textbackslash{}input\{x\} \& \$ \\" in as_latex([[r"[1]\input{x} & $"]])
