"""The table of measures, and the paired differences from the reference rows."""

import subprocess
import sys

import numpy as np
import pytest

import diffoseg
from diffoseg import metrics
from diffoseg.evaluation.measures import MEASURES, OF_PAIRS, Measure


def test_the_model_is_set_against_each_reference_case_by_case(study):
    scores = study.scores
    for row in ("nothing", "majority"):
        expected = scores["metrics"]["ged"]["mean"] - scores["references"][row]["ged"]["mean"]
        assert scores["differences"][row]["ged"]["mean"] == pytest.approx(expected)
    nothing = scores["differences"]["nothing"]["ged"]
    assert nothing["detectable"] and nothing["high"] < 0

    dice = metrics.dice_matrix(study.raters.clip(0), study.raters, 3).numpy()
    dice[(study.raters < 0).all((2, 3))] = np.nan
    dice[:, range(4), range(4)] = np.nan
    read = (study.raters >= 0).all((2, 3))
    between = np.nanmean(dice.swapaxes(1, 2)[read], axis=1).mean()
    assert scores["references"]["between_raters"]["dice"]["mean"] == pytest.approx(between)
    assert scores["differences"]["between_raters"]["dice"]["mean"] == pytest.approx(
        scores["metrics"]["dice"]["mean"] - between
    )


def test_one_entry_adds_a_measure_everywhere(study, tmp_path, monkeypatch, read_csv, no_report):
    iou = Measure("IoU", "higher", "Overlap.", lambda pairs: pairs.overlap.iou("standard"))
    for table in (OF_PAIRS, MEASURES):
        monkeypatch.setitem(table, "iou", iou)
    scores = diffoseg.score(study.root / "masks", study.root / "table.csv", out=tmp_path)
    for part in (scores["metrics"], scores["classes"]["5"]["metrics"]):
        assert 0 < part["iou"]["mean"] < part["dice"]["mean"]
    assert scores["references"]["majority"]["iou"]["mean"] > scores["metrics"]["iou"]["mean"]
    assert "iou" in read_csv(tmp_path / "cases.csv")[0]
    compared = diffoseg.compare(tmp_path, measures=["iou"])["runs"][0]["metrics"]
    assert compared["iou"] == pytest.approx(scores["metrics"]["iou"])


def test_scoring_saved_masks_and_comparing_need_no_pytorch():
    code = "import sys, diffoseg; diffoseg.score, diffoseg.compare; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
