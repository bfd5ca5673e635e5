"""A row that was trained on the scored patients says so wherever it is shown."""

import json
import shutil
from pathlib import Path

import pytest
from matplotlib.text import Text

import diffoseg
from diffoseg.benchmarking import results
from diffoseg.data.phantoms import write_phantoms
from diffoseg.report.comparison import summary

RELEASE_4 = Path(__file__).parents[1] / "stored/release4"
MARK = "trained on scored patients"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The stored model's data, and its masks for all 8 patients. It was trained on 6."""
    root = tmp_path_factory.mktemp("leaks")
    write_phantoms(root / "data", cases=8, shape=(16, 16), raters=("tight", "generous"))
    shutil.copytree(RELEASE_4 / "run", root / "run")
    diffoseg.predict(root / "run", root / "data", root / "masks", num_samples=4)
    return root


@pytest.mark.usefixtures("no_pictures")
def test_one_runs_console_report_and_table_are_marked(folder, tmp_path, run, read_csv):
    result = run("score", folder / "masks", folder / "data", "--out", tmp_path)
    assert f"Model ({MARK})" in result.stdout
    assert f"Model ({MARK})" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert json.loads((tmp_path / "scores.json").read_bytes())["leakage"] == "yes"
    assert [row["leakage"] for row in read_csv(tmp_path / "cases.csv")] == [MARK] * 6 + [""] * 2


@pytest.mark.usefixtures("no_report")
def test_the_mark_outlasts_the_model(folder, tmp_path):
    masks = shutil.copytree(folder / "masks", tmp_path / "masks")
    other = shutil.copytree(RELEASE_4 / "export-run", tmp_path / "other")

    def leakage(model, split, **overrides):
        for path in masks.glob("*/summary.json"):
            content = json.loads(path.read_bytes())
            content["settings"]["model"] = str(model)
            path.write_text(json.dumps(content))
        options = {"out": tmp_path / "out", "split": split, "force": True, "overrides": overrides}
        return diffoseg.score(masks, folder / "data", **options)["leakage"]

    assert leakage(folder / "run", "test") == leakage(tmp_path / "gone", "test") == "no"
    assert leakage(tmp_path / "gone", "all") == leakage(other, "all") == "yes"
    shutil.copytree(folder / "data/phantom0007", tmp_path / "one/phantom0007")
    regrouped = {"out": tmp_path / "regrouped", "overrides": {"data.patient": "^[a-z]+"}}
    assert diffoseg.score(masks, tmp_path / "one", **regrouped)["leakage"] == "possible"


@pytest.mark.parametrize(
    ("field", "value"),
    [("trained_on_patient", "perhaps"), ("legend", ["lesion"]), ("model", 7), ("classes", 1)],
)
def test_a_wrong_field_in_a_summary_is_refused_and_never_hides_the_mark(
    folder, tmp_path, field, value
):
    masks = shutil.copytree(folder / "masks", tmp_path / "masks")
    path = masks / "phantom0001/summary.json"
    content = json.loads(path.read_bytes())
    (content if field == "classes" else content["settings"])[field] = value
    path.write_text(json.dumps(content))
    with pytest.raises(diffoseg.DiffosegError, match=f"has a wrong field, {field}") as refusal:
        diffoseg.score(masks, folder / "data", out=tmp_path / "out")
    assert refusal.value.path == path


@pytest.fixture
def pair(tmp_path):
    """The stored scores, which have leaked, and a worse run that has not."""
    clean = json.loads((RELEASE_4 / "scores/scores.json").read_bytes())
    clean["per_case"]["total"]["ged"] = [ged + 0.1 for ged in clean["per_case"]["total"]["ged"]]
    (tmp_path / "clean.json").write_text(json.dumps(clean | {"warnings": []}))
    return tmp_path / "clean.json", RELEASE_4 / "scores"


def test_every_table_marks_that_row_alone_and_never_as_the_best(pair, tmp_path, read_csv):
    for suffix in ("md", "tex", "csv"):
        comparison = diffoseg.compare(*pair, out=tmp_path / f"t.{suffix}", measures=["ged"])
    clean, leaked = comparison["runs"]
    assert (clean["standing"], leaked["standing"]) == ({"ged": "best"}, {})
    assert leaked["differences"]["ged"]["verdict"] == f"scores is better, but was {MARK}"
    for text in (summary(comparison), (tmp_path / "t.md").read_text()):
        assert f"scores ({MARK})" in text and "clean.json (" not in text
    assert [row["leakage"] for row in read_csv(tmp_path / "t.csv")] == ["", MARK]
    printed = [line for line in (tmp_path / "t.tex").read_text().splitlines() if line[0] != "%"]
    assert [line.split(" & ")[0] for line in printed if "$ & " in line] == [r"scores$^\ddagger$"]
    assert any(rf"$^\ddagger$This model was {MARK}" in line for line in printed)


def test_the_plot_marks_it(pair, monkeypatch):
    monkeypatch.setattr(results.style, "use", lambda _: None)
    seconds = {"independent": {"clean.json": 1, "scores": 2}}
    figure = results.ged_against_time({"independent": diffoseg.compare(*pair)}, seconds)
    labels = [" ".join(text.get_text().split()) for text in figure.legends[0].findobj(Text)]
    assert [label for label in labels if label] == ["clean.json", f"scores ({MARK})"]


@pytest.mark.usefixtures("no_report")
def test_a_measure_is_never_compared_across_its_definitions(folder, tmp_path):
    old = RELEASE_4 / "scores"
    diffoseg.evaluate(folder / "run", folder / "data", out=tmp_path, split="all", num_samples=4)
    mixed = diffoseg.compare(old, tmp_path)
    assert mixed["measures"] == ["ged", "soft_dice", "hm_iou", "rater_dice"]
    assert any("Left out: dice" in warning for warning in mixed["warnings"])
    stored = json.loads((old / "scores.json").read_bytes())
    alone = diffoseg.compare(old, measures=list(stored["per_case"]["total"]))
    for name, estimate in alone["runs"][0]["metrics"].items():
        assert estimate == pytest.approx(stored["metrics"][name])
    assert "not as today: uncertainty_correlation, dice" in alone["warnings"][-1]
    for name in ("dice", "surface_dice", "rater_hd95", "uncertainty_correlation", "prompt_gain"):
        with pytest.raises(diffoseg.DiffosegError, match=f"defined '{name}' differently"):
            diffoseg.compare(tmp_path, old, measures=[name])
    assert "dice" not in diffoseg.compare([old, tmp_path])["measures"]
