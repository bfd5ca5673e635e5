import json
import shutil

import pytest
import torch

import diffoseg
from diffoseg import DiffosegError
from diffoseg.data import write_phantoms

SMALL = {"train.batch_size": 2}


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("few"), cases=7, shape=(32, 32))


def train(data, out, *, iterations=4, overrides=None, **options):
    overrides = SMALL | (overrides or {})
    return diffoseg.train(data, out, iterations=iterations, overrides=overrides, **options)


def same_weights(first, second):
    ours, theirs = first.network.state_dict(), second.network.state_dict()
    return all(torch.equal(tensor, theirs[name]) for name, tensor in ours.items())


def test_a_run_holds_its_resolved_config_split_versions_and_curve(trained):
    record = json.loads((trained.path / "configs/diffoseg.json").read_text())
    assert record["format"] == 5
    assert '"auto"' not in json.dumps(record["config"]).replace('"precision": "auto"', "")
    split = record["patients"]["split"]
    assert [len(split[name]) for name in ("train", "val", "test")] == [98, 21, 21]
    assert record["patients"]["trained"] == split["train"]
    assert record["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert [stage["iterations"] for stage in record["stages"]] == [325, 125]
    header, *_, last = (trained.path / "curve.csv").read_text().splitlines()
    assert 0 < float(last.split(",")[header.split(",").index("validation_ged")]) < 0.2
    assert not (trained.path / "training").exists()


def test_stage_two_leaves_the_panels_samples_exactly_as_they_were(trained, few, tmp_path):
    first = train(few, tmp_path / "run", stage=1, init=trained)
    assert first.raters == []
    images = diffoseg.data.MultiRaterDataset(few)[0]["image"][None]
    with pytest.raises(DiffosegError, match="--stage 2"):
        first.sample(images, rater="tight")
    second = train(few, tmp_path / "run", stage=2)
    assert second.raters == trained.raters
    assert first.sample(images).any()
    assert torch.equal(first.sample(images), second.sample(images))
    assert set(second.training_patients.trained) >= set(trained.training_patients.trained)
    with pytest.raises(DiffosegError, match="already has a Stage II"):
        train(few, tmp_path / "run", stage=2)


def test_stage_two_can_learn_another_panel_from_a_named_model(trained, few, tmp_path):
    model = train(
        few, tmp_path, stage=2, init=trained.path, overrides={"data.raters": "halo,tight"}
    )
    assert model.raters == ["halo", "tight"]


def test_the_seed_decides_the_weights_wherever_the_cases_are_kept(few, tmp_path):
    before = torch.get_rng_state()
    first = train(few, tmp_path / "a", seed=1)
    assert same_weights(first, train(few, tmp_path / "b", seed=1, overrides={"train.cache_gb": 0}))
    assert not same_weights(first, train(few, tmp_path / "c", seed=2))
    assert torch.equal(before, torch.get_rng_state())


def test_a_rater_missing_from_some_cases_and_cases_smaller_than_the_patch(few, tmp_path):
    data = shutil.copytree(few, tmp_path / "data")
    for mask in sorted(data.glob("*/halo.nii.gz"))[1:]:
        mask.unlink()
    model = train(data, tmp_path / "run", overrides={"train.patch_size": [40, 48]})
    assert "halo" in model.raters


def test_the_paper_preset_trains_both_stages_with_the_papers_settings(few, tmp_path):
    model = train(few, tmp_path, preset="paper", iterations=2, overrides={"diffusion.steps": 2})
    settings = model.config.train
    assert (settings.learning_rate, settings.moving_average) == (1e-4, 0.9999)
    images = torch.rand(1, 1, 20, 35)
    assert model.sample(images, 2, rater="halo").shape == (1, 2, 20, 35)


@pytest.mark.parametrize("dims", [2, 3])
def test_three_class_volumes_train_in_bfloat16_too(tmp_path, dims):
    data = write_phantoms(tmp_path / "data", cases=3, shape=(16, 16, 24), num_classes=3)
    overrides = {"input.spatial_dims": dims, "train.precision": "bfloat16"}
    model = train(data, tmp_path / "run", iterations=2, overrides=overrides)
    assert model.labels == (0, 1, 2)
    assert model.segment(torch.rand(1, 1, 5, 17, 19), rater="halo").shape == (1, 5, 17, 19)


def test_a_time_budget_trains_both_stages(few, tmp_path):
    model = diffoseg.train(few, tmp_path, minutes=0.02)
    assert model.config.train.iterations is None
    assert len(model.raters) == 4


def test_earlier_results_need_force(few, tmp_path):
    first = train(few, tmp_path)
    with pytest.raises(DiffosegError, match="--force"):
        train(few, tmp_path, seed=1)
    assert same_weights(first, diffoseg.load(tmp_path))
    assert not same_weights(first, train(few, tmp_path, seed=1, force=True))


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_a_diverged_run_says_so_and_leaves_no_model(few, tmp_path, preset):
    with pytest.raises(DiffosegError, match=r"(?s)diverged.*train.learning_rate"):
        train(few, tmp_path / "run", preset=preset, overrides={"train.learning_rate": 1e4})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "papr"}, "Did you mean 'paper'"),
        ({"stage": 2}, "no Stage I model"),
        ({"stage": 3}, "1, 2, both"),
        ({"minutes": 1}, "one budget"),
        ({"device": "cuda:99"}, "no device"),
        ({"overrides": {"learning_rat": 1}}, "nearest known key is 'train.learning_rate'"),
        ({"overrides": {"train.patch_size": [30, 30]}}, "multiples of 8"),
        ({"overrides": {"input.spacing": [1]}}, "2 spatial axes"),
        ({"overrides": {"input.spatial_dims": 3}}, "images are 2-D"),
        ({"overrides": {"consensus.law": "vote"}}, "'subset'"),
    ],
)
def test_bad_requests_are_refused_and_leave_nothing(few, tmp_path, options, message):
    with pytest.raises(DiffosegError, match=message):
        train(few, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_starting_model_with_other_labels_is_refused(trained, tmp_path):
    data = write_phantoms(tmp_path / "data", cases=3, shape=(32, 32), num_classes=3)
    with pytest.raises(DiffosegError, match=r"labels \[0, 1, 2\], but the model"):
        train(data, tmp_path / "run", init=trained)
