"""Files written by released versions still open whole. Never regenerate them."""

import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from monai import bundle
from scipy.stats import ks_2samp

import diffoseg
from diffoseg.data.phantoms import make_phantom
from diffoseg.named_raters.rater import NamedRater
from tests.workflows.test_workflows import run as run_workflow

STORED = Path(__file__).parent / "format1"
FORMAT_2 = Path(__file__).parent / "format2"
FORMAT_3 = Path(__file__).parent / "format3"
RELEASE_3 = Path(__file__).parent / "release3"
RELEASED_NAMES = {
    "diffoseg": """demo check prepare train adapt predict triage fill evaluate score compare raters
        protocol benchmark load consensus_target Model DiffosegError""",
    "diffoseg.data": "MultiRaterDataset write_phantoms",
    "diffoseg.transforms": "LoadCased RandConsensusd",
    "diffoseg.metrics": """ged soft_dice hm_iou rater_dice dice_matrix pieces GEDMetric
        SoftDiceMetric HMIoUMetric RaterDiceMetric""",
    "diffoseg.networks": "build_network",
    "diffoseg.workflows": "run",
}


def test_a_stored_model_still_draws_each_rater(tmp_path):
    model = diffoseg.load(STORED / "run")
    assert model.raters == ["generous", "tight"]
    assert len(model.training_patients.trained) == 28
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


def assert_same_distribution(now, then):
    """Two sets of masks, (N, *S) each, differ in no pixel's vote by four standard errors."""
    vote = np.concatenate([now, then]).mean(0)
    error = np.sqrt(2 * vote * (1 - vote) / len(now))
    assert then.any()
    assert (np.abs(now.mean(0) - then.mean(0)) <= 4 * error).all()
    assert ks_2samp(now.sum((1, 2)), then.sum((1, 2))).pvalue > 0.001


@pytest.mark.parametrize("preset", ["unet", "prob-unet"])
def test_a_stored_model_still_draws_the_masks_that_it_drew(preset):
    model, stored = diffoseg.load(FORMAT_2 / preset), np.load(FORMAT_2 / "masks.npz")
    masks = np.stack([model.segment(stored["image"][None], rater) for rater in model.raters], 1)
    assert stored[preset].any((1, 2)).all()
    assert diffoseg.metrics.rater_dice(masks, stored[preset][None]).min() > 0.95


@pytest.mark.parametrize("run", [FORMAT_2 / "fast", FORMAT_3 / "fast", RELEASE_3 / "run"])
def test_a_stored_diffusion_model_keeps_its_distribution_of_masks(run):
    """Its release drew 512 samples, and each rater's best mask at 32 seeds, since they vary.

    Format 2's classifies presence, takes a given mask, and has an adapted rater.
    """
    model, then = diffoseg.load(run), np.load(run.parent / "draws.npz")
    image = np.load(run.parent / "masks.npz")["image"][None]
    assert_same_distribution(model.sample(image, 512)[0].numpy(), then["samples"])
    for rater, best in zip(model.raters, then["best"], strict=True):
        now = np.concatenate([model.segment(image, rater, seed=seed) for seed in range(32)])
        assert_same_distribution(now, best)


@pytest.fixture(scope="module")
def phantoms_of_release_3(tmp_path_factory):
    folder, raters = tmp_path_factory.mktemp("data"), ("tight", "generous")
    return diffoseg.data.write_phantoms(folder, cases=8, shape=(16, 16), raters=raters)


def test_a_run_with_an_adapted_rater_scores_as_it_did(phantoms_of_release_3, tmp_path):
    model = diffoseg.load(RELEASE_3 / "run")
    assert model.raters == ["generous", "tight", "halo"]
    diffoseg.evaluate(model, phantoms_of_release_3, out=tmp_path, split="all")
    differences = diffoseg.compare(RELEASE_3 / "scores", tmp_path)["runs"][1]["differences"]
    unchanged = dict.fromkeys(("ged", "soft_dice", "hm_iou", "rater_dice"), 0)
    assert {name: own["mean"] for name, own in differences.items()} == pytest.approx(
        unchanged, abs=0.02
    )


@pytest.mark.parametrize(
    ("workflow", "options", "result"),
    [
        ("inference", {"rater": "halo", "force": "false"}, "phantom0000/rater_halo.nii.gz"),
        ("evaluate", {"split": "val", "steps": "null"}, "scores.json"),
        ("train", {"iterations": 2}, "models/model.pt"),
    ],
)
def test_its_old_bundle_configs_still_run(
    phantoms_of_release_3, tmp_path, workflow, options, result
):
    run_workflow(RELEASE_3 / "run", workflow, phantoms_of_release_3, tmp_path, **options)
    assert (tmp_path / result).is_file()


def test_monai_still_loads_its_weights():
    network = bundle.load("run", bundle_dir=RELEASE_3, device="cpu")
    expected = diffoseg.load(RELEASE_3 / "run", device="cpu").network.state_dict()
    torch.testing.assert_close(network.state_dict(), expected, atol=0, rtol=0)


def test_an_interrupted_run_goes_on_from_its_checkpoint(phantoms_of_release_3, tmp_path, caplog):
    folder = shutil.copytree(RELEASE_3 / "unfinished", tmp_path / "run")
    model = diffoseg.train(phantoms_of_release_3, folder, iterations=10, resume=True, device="cpu")
    assert "Resuming stage 1 after iteration 5." in caplog.text
    assert (model.raters, model.config.network.width) == (["generous", "tight"], 4)


def test_an_interrupted_benchmark_keeps_its_finished_run(phantoms_of_release_3, tmp_path, caplog):
    folder = shutil.copytree(RELEASE_3 / "benchmark", tmp_path / "study")
    settings = {"network.width": 4, "train.batch_size": 8, "train.precision": "float32"}
    options = {"preset": ["fast", "unet"], "iterations": 6, "num_samples": 4, "overrides": settings}
    results = diffoseg.benchmark(phantoms_of_release_3, out=folder, resume=True, **options)
    assert [row["iterations"] for row in results["models"].values()] == [6, 6, 6]
    assert "Resuming stage 1 after iteration 2." in caplog.text
    weights = "runs/fast/models/model.pt"
    assert (folder / weights).read_bytes() == (RELEASE_3 / "benchmark" / weights).read_bytes()


@pytest.mark.parametrize(("module", "names"), RELEASED_NAMES.items())
def test_released_names_still_import(module, names):
    assert all(callable(getattr(importlib.import_module(module), name)) for name in names.split())


def test_force_keeps_a_copy_of_results_that_no_ledger_vouches_for(tmp_path):
    out = shutil.copytree(STORED / "scores", tmp_path / "scores")
    (out / "cases.csv").write_text("edited by hand")
    with pytest.raises(diffoseg.DiffosegError, match="--force"):
        diffoseg.evaluate(STORED / "run", STORED / "prepared", out=out, split="all")
    diffoseg.evaluate(STORED / "run", STORED / "prepared", out=out, split="all", force=True)
    (copy,) = out.glob(".diffoseg-earlier-*/cases.csv")
    assert copy.read_text() == "edited by hand" != (out / "cases.csv").read_text()


def test_weights_in_the_formats_that_can_hold_code_are_never_opened(tmp_path, monkeypatch):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    weights = run / "models/model.pt"
    state = torch.load(weights, weights_only=True)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("opened"))
    for write in (
        lambda: torch.save(state, weights, _use_new_zipfile_serialization=False),
        lambda: torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(weights),
    ):
        write()
        with pytest.raises(diffoseg.DiffosegError, match=r"model\.pt"):
            diffoseg.load(run)


def test_an_adapted_rater_who_misses_less_fills_the_samples_that_it_filled():
    """The areas are those that the release of format 3 gave, with the same weights."""
    model = diffoseg.load(Path(__file__).parent / "release4/lidc", device="cpu")
    model.adapted["keen"] = NamedRater(0, misses=-0.9)
    image = 30 + 150 * (np.hypot(*(np.indices((128, 128)) - 63.5)) < 1.6)
    areas = model.sample(image[None, None], rater="keen", steps=5)[0].sum((1, 2))
    expected = [0, 0, 12, 0, 0, 0, 0, 11, 15, 0, 10, 0, 12, 14, 0, 14]
    assert areas.tolist() == pytest.approx(expected, abs=1)
