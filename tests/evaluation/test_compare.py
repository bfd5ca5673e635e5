import copy
import json
import shutil
import subprocess

import numpy as np
import pytest

import diffoseg
from diffoseg import DiffosegError
from diffoseg.evaluation.comparison import _standings
from diffoseg.evaluation.measures import shown
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.utils.tables import as_csv, as_markdown, latex_text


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
        for part in (table, table["total"], table["count"], table["attributes"]):
            part |= {key: value[cases] for key, value in part.items() if isinstance(value, list)}
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "scores.json").write_text(json.dumps(scores))
        return tmp_path / name

    return save


def test_the_verdict_is_plain_and_knows_that_lower_ged_is_better(save, run, study):
    old, new = save("old"), save("new", shift=-0.01)
    first, second = diffoseg.compare(old, new / "scores.json")["runs"]
    assert first["metrics"]["ged"] == pytest.approx(study.scores["metrics"]["ged"])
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
        ({"format": 3}, "Upgrade"),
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
    assert "\nb\\_50\\% & " in (tmp_path / "t.tex").read_text()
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
    assert latex_text(r"[1]\input{x} & $") == r"{[}1{]}\textbackslash{}input\{x\} \& \$"


@pytest.fixture
def latex(save, tmp_path):
    runs = [save("worse_&#%", shift=0.5), save('bést {$^~}"'), save(r"\also [best]")]
    diffoseg.compare(*runs, out=tmp_path / "t.tex", measures=["ged"])
    return (tmp_path / "t.tex").read_text(encoding="utf-8")


def test_latex_has_rules_arrows_and_the_best_in_bold(latex):
    header, worse, *best = (
        line for line in latex.splitlines() if " & " in line[1:] and "scriptsize" not in line
    )
    assert header == r"Method & GED $\downarrow$ \\"
    assert [r"\textbf" in line for line in (worse, *best)] == [False, True, True]
    assert "dagger" not in worse
    assert all(rule in latex for rule in (r"\toprule", r"\midrule", r"\bottomrule"))


def test_a_run_that_is_not_detectably_behind_is_marked_as_tied():
    totals = np.array([[0.2, 0.2 + (-0.1, 0.11)[n % 2], 0.9] for n in range(12)])
    bootstrap = Bootstrap(list(map(str, range(12))), totals, np.ones_like(totals))
    assert _standings(bootstrap, {0: 0, 1: 1, 2: 2}, "ged") == {0: "best", 1: "tied"}
    assert _standings(bootstrap, {0: 0, 1: 1, 2: 2}, "dice") == {2: "best"}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")
def test_latex_compiles(latex, tmp_path):
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{t}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stdout[-1000:]


def test_a_detectable_difference_keeps_the_sign_of_a_tiny_bound():
    difference = {"mean": -0.1, "low": -0.2, "high": -1e-5, "detectable": True}
    assert shown(difference, sign="+") == "-0.100 (-0.200, -0.000)"


@pytest.mark.parametrize("order", [1, -1])
def test_cases_that_any_run_gives_to_one_patient_count_as_one(save, study, order):
    table = copy.deepcopy(study.scores["per_case"])
    table["patient"] = [f"P{index // 3}" for index in range(12)]
    runs = [
        save("by-folder", leakage="no"),
        save("by-header", -0.01, per_case=table, leakage="no"),
    ][::order]
    result = diffoseg.compare(*runs)
    assert result["patients"] == diffoseg.compare(runs)["patients"] == 4
    assert result["runs"][1]["differences"]["ged"]["verdict"] == "no detectable difference"
    assert [run["leakage"] for run in result["runs"]] == ["possible", "no"][::order]
    assert any("different patients" in warning for warning in result["warnings"])


def test_more_samples_of_one_model_do_not_make_it_better(save):
    few, many = save("few"), save("many", shift=-0.01, samples=50)
    later = diffoseg.compare(few, many)["runs"][1]
    assert later["differences"]["ged"]["verdict"] == "no verdict: the sample counts differ"
    assert later["differences"]["ged_unbiased"]["verdict"] == "no detectable difference"
    assert "ged" not in later["standing"]
    lone = diffoseg.compare(save("lone", samples=1), many)["runs"][1]
    assert lone["differences"]["ged"]["verdict"] == "many is better"
