"""Files written by released versions still open whole. Never regenerate them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import diffoseg
from diffoseg.data.phantoms import make_phantom

STORED = Path(__file__).parent / "format1"
FORMAT_2 = Path(__file__).parent / "format2"
FORMAT_3 = Path(__file__).parent / "format3"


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


def test_an_unfinished_run_still_resumes_as_the_network_that_it_was(tmp_path):
    raters = ("tight", "generous")
    data = diffoseg.data.write_phantoms(tmp_path / "data", cases=4, shape=(16, 16), raters=raters)
    run = shutil.copytree(STORED / "unfinished", tmp_path / "run")
    model = diffoseg.train(data, run, iterations=8, resume=True, device="cpu")
    assert model.raters == ["generous", "tight"]
    assert (model.config.network.spotter, model.config.prompts.given) == (False, False)


def test_an_unfinished_run_resumes_under_the_settings_that_it_implied(tmp_path):
    raters = ("tight", "generous")
    data = diffoseg.data.write_phantoms(tmp_path / "data", cases=4, shape=(16, 16), raters=raters)
    run = shutil.copytree(STORED / "unfinished", tmp_path / "run")
    implied = {"train.miss_weight": 0, "network.spotter": False}
    model = diffoseg.train(data, run, resume=True, overrides=implied, device="cpu")
    assert model.config.train.miss_weight == 0


@pytest.mark.parametrize(("run", "spotter"), [(STORED / "run", False), (FORMAT_2 / "fast", True)])
def test_a_stored_model_is_not_said_to_have_had_a_later_loss(run, spotter):
    config = diffoseg.load(run).config
    assert (config.train.miss_weight, config.network.spotter) == (0, spotter)


def test_a_stored_model_says_how_to_learn_from_a_given_mask_and_can(tmp_path):
    case = make_phantom(0, shape=(32, 32))
    options = {"rater": "tight", "given": case.masks["generous"][None]}
    with pytest.raises(diffoseg.DiffosegError, match=r"prompts\.given=true"):
        diffoseg.load(STORED / "run").segment(case.image[None], **options)
    data = diffoseg.data.write_phantoms(tmp_path / "data", cases=4, shape=(32, 32))
    settings = {"stage": 2, "iterations": 1, "overrides": {"prompts.given": True}}
    model = diffoseg.train(data, tmp_path / "run", init=STORED / "run", **settings)
    assert model.segment(case.image[None], **options).any()


def test_a_model_of_format_3_keeps_its_miss_weight():
    assert diffoseg.load(FORMAT_3 / "fast").config.train.miss_weight == 3


@pytest.mark.parametrize(
    ("folder", "preset"),
    [(FORMAT_2, "fast"), (FORMAT_2, "unet"), (FORMAT_2, "prob-unet"), (FORMAT_3, "fast")],
)
def test_a_stored_model_still_draws_the_masks_that_it_drew(folder, preset):
    """Format 2's `fast` has a spotter, takes a given mask, and has an adapted rater."""
    model, stored = diffoseg.load(folder / preset), np.load(folder / "masks.npz")
    masks = np.stack([model.segment(stored["image"][None], rater) for rater in model.raters], 1)
    assert stored[preset].any((1, 2)).all()
    assert diffoseg.metrics.rater_dice(masks, stored[preset][None]).min() > 0.95
