"""Scores of representative sets are labelled, and never mixed with those of independent draws."""

import json
import shutil

import pytest

import diffoseg
from diffoseg import DiffosegError

NEED_INDEPENDENCE = {"ged_unbiased", "ged_10", "soft_dice_10"}


@pytest.mark.usefixtures("no_pictures")
def test_score_reads_the_kind_and_refuses_a_mixture(study, tmp_path, run, read_csv):
    masks = shutil.copytree(study.root / "masks", tmp_path / "masks")
    command = ("score", masks, study.root / "table.csv", "--out", tmp_path / "spread")
    summary = json.dumps({"format": 1, "settings": {"sampling": "representative"}})
    first, *rest = masks.iterdir()
    (first / "summary.json").write_text(summary)
    result = run(*command)
    assert (result.exit_code, "Predict every case with" in result.stderr) == (2, True)
    for case in rest:
        (case / "summary.json").write_text(summary)
    assert "representative sampling" in run(*command).stdout
    scores = json.loads((tmp_path / "spread/scores.json").read_bytes())
    assert (scores["sampling"], study.scores["sampling"]) == ("representative", "independent")
    assert set(study.scores["metrics"]) - set(scores["metrics"]) == NEED_INDEPENDENCE
    assert {row["sampling"] for row in read_csv(tmp_path / "spread/cases.csv")} == {
        "representative"
    }
    assert "not\ncomparable" in (tmp_path / "spread/report.html").read_text(encoding="utf-8")


def test_compare_never_mixes_kinds_and_takes_older_scores_as_independent(study, tmp_path):
    new, old, spread = study.root / "out", tmp_path / "old.json", tmp_path / "spread.json"
    old.write_text(json.dumps({k: v for k, v in study.scores.items() if k != "sampling"}))
    spread.write_text(json.dumps(study.scores | {"sampling": "representative"}))
    assert diffoseg.compare(old, new)["sampling"] == "independent"
    for runs in ((old, spread), (spread, new), ([new, spread],)):
        with pytest.raises(DiffosegError, match="both with --representative"):
            diffoseg.compare(*runs)
    for name, label in (("t.md", "| 10 representative |"), ("t.csv", ',"representative",')):
        diffoseg.compare(spread, out=tmp_path / name)
        assert label in (tmp_path / name).read_text()
