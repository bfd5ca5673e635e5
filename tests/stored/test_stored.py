"""Files written by released versions still open whole. Never regenerate them."""

from pathlib import Path

import pytest

import diffoseg

STORED = Path(__file__).parent / "format1"


def test_a_stored_model_still_draws_each_rater(tmp_path):
    model = diffoseg.load(STORED / "run")
    assert model.raters == ["generous", "tight"]
    assert len(model.training_patients) == 28
    scores = diffoseg.evaluate(model, STORED / "prepared", out=tmp_path, split="all")
    comparison = diffoseg.compare(STORED / "scores", tmp_path)
    assert scores["metrics"]["rater_dice"]["mean"] > 0.8
    assert comparison["runs"][1]["differences"]["rater_dice"]["mean"] == pytest.approx(0, abs=0.02)


def test_stored_predictions_still_score_as_they_did(tmp_path):
    diffoseg.score(STORED / "masks", STORED / "prepared", out=tmp_path)
    differences = diffoseg.compare(STORED / "scores", tmp_path)["runs"][1]["differences"]
    assert [differences[name]["mean"] for name in ("ged", "rater_dice")] == pytest.approx(
        [0, 0], abs=1e-5
    )
