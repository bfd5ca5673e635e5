import json
import logging
import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from scipy import ndimage

import diffoseg
from diffoseg import DiffosegError, metrics
from diffoseg.adaptation.examples import example_of, learnable, open_cases
from diffoseg.cli.main import cli
from diffoseg.data import write_phantoms
from diffoseg.data.phantoms import make_phantom
from diffoseg.io.writing import write_mask, write_volume

SHAPE = (32, 32)
UNSEEN = [make_phantom(index, seed=6, shape=SHAPE) for index in range(6)]
IMAGES = np.stack([case.image for case in UNSEEN])


def moved(case):
    return np.roll(ndimage.binary_dilation(case.masks["generous"]), (2, -2), (0, 1))


def glow_alone(case):
    """No margin or shift gives this: the glow lies on a different side of each lesion."""
    return (case.masks["halo"] > 0) & ~ndimage.binary_dilation(case.masks["tight"], iterations=2)


def write_cases(folder, correction, *, name="mask", count=5, channels=1, **phantom):
    for index in range(count):
        case = make_phantom(index, seed=5, **{"shape": SHAPE} | phantom)
        image = case.image.repeat(channels, 0)
        write_volume(folder / f"site{index}/image", image, case.geometry, np.float32)
        write_mask(folder / f"site{index}/{name}", correction(case), case.geometry)
    return folder


def dice(model, rater, correction):
    truth = torch.from_numpy(np.stack([correction(case) for case in UNSEEN]))
    return float(metrics.rater_dice(model.segment(IMAGES, rater)[:, None], truth[:, None]).mean())


def report_of(model):
    return json.loads((model.path / "adaptation.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def five(tmp_path_factory):
    return write_cases(tmp_path_factory.mktemp("five"), moved)


@pytest.fixture(scope="module")
def once(trained, five, tmp_path_factory):
    return diffoseg.adapt(
        trained, five, rater="Dr Ö/1", out=tmp_path_factory.mktemp("once"), iterations=10
    )


@pytest.fixture(scope="module")
def twice(once, tmp_path_factory):
    data = write_cases(tmp_path_factory.mktemp("glow"), glow_alone, name="glow")
    return diffoseg.adapt(
        once, data, rater="glow", out=tmp_path_factory.mktemp("twice"), iterations=300
    )


def test_a_margin_and_a_shift_are_learnt_from_all_five_cases(trained, once):
    assert once.raters == [*trained.raters, "Dr Ö/1"]
    assert dice(once, "Dr Ö/1", moved) > max(0.88, dice(once, "generous", moved) + 0.1)
    report = report_of(once)
    assert (report["cases"], report["masks"], report["nearest"]) == (5, "mask", "generous")
    assert report["helped"]
    assert report["dice"]["after"]["mean"] > report["dice"]["before"]["mean"] + 0.1
    assert "site4" in once.training_patients


def test_a_correction_that_follows_the_image_is_learnt_in_under_50_kb(twice):
    assert report_of(twice)["prompt"]["refiner"]
    assert dice(twice, "glow", glow_alone) > dice(twice, "halo", glow_alone) + 0.1
    assert 10_000 < (twice.path / "models/raters/1.pt").stat().st_size < 50_000


def test_nobody_else_changes_by_a_bit(trained, once, twice):
    volume = IMAGES[:3].transpose(1, 0, 2, 3)[None]
    for before, rater in [(trained, None), (trained, "halo"), (once, "Dr Ö/1")]:
        for images in (IMAGES[:1], volume):
            assert torch.equal(*(model.sample(images, 6, rater=rater) for model in (before, twice)))
        assert torch.equal(*(model.segment(IMAGES[:1], rater) for model in (before, twice)))


def test_the_report_scores_the_mask_that_segment_gives(twice):
    for rater in ("Dr Ö/1", "glow", "forgetful"):
        example = example_of(UNSEEN[0], "halo", twice, seed=0)
        mask, truth = twice.segment(IMAGES[:1], rater), torch.from_numpy(UNSEEN[0].masks["halo"])
        wanted = float(metrics.rater_dice(mask[None], truth[None, None]))
        assert example.dice(twice.named_raters[rater], twice.grid) == pytest.approx(wanted)


def test_an_adapted_rater_is_sampled_on_the_images_own_grid(once):
    finer = IMAGES[:1].repeat(2, axis=2).repeat(3, axis=3)
    samples = once.sample(finer, 8, rater="Dr Ö/1", spacing=(1 / 2, 1 / 3))
    truth = torch.from_numpy(moved(UNSEEN[0]).repeat(2, 0).repeat(3, 1))
    assert metrics.dice_matrix(samples, truth[None, None]).median() > 0.85
    assert len(samples[0].unique(dim=0)) > 1


@pytest.mark.parametrize("generous", ["generous", "Dr Ö/1"])
def test_a_blend_grows_steadily_between_its_ends(once, generous):
    blends = [{"tight": 1 - weight, generous: weight} for weight in (0, 0.2, 0.5, 0.9, 1)]
    for draw in (once.segment, lambda images, rater: once.sample(images, 3, rater=rater)):
        masks = torch.stack([draw(IMAGES[:1], rater) for rater in blends])
        assert (masks.sum((-2, -1)).diff(dim=0) >= 0).all()
        assert (masks.flatten(1).sum(1).diff() > 0).all()
        assert torch.equal(masks[0], draw(IMAGES[:1], "tight"))
        assert torch.equal(masks[-1], draw(IMAGES[:1], generous))


def test_an_adapted_rater_is_drawn_from_a_given_mask_and_gives_one(once):
    case = UNSEEN[0]
    for rater, reference_rater, given, wanted in (
        ("Dr Ö/1", "generous", case.masks["generous"], moved(case)),
        ("tight", "Dr Ö/1", moved(case), case.masks["tight"]),
    ):
        mask = once.segment(IMAGES[:1], rater, given=given[None], given_by=reference_rater)
        assert metrics.rater_dice(mask[None], torch.from_numpy(wanted)[None, None]) > 0.7


def test_the_new_model_is_predicted_with_and_evaluated(twice, tmp_path):
    data = write_cases(tmp_path / "data", glow_alone, name="glow", count=2)
    case, _ = diffoseg.predict(twice.path, data, tmp_path / "masks", num_samples=1, rater="all")
    assert (case / "rater_glow.nii.gz").is_file()
    scores = diffoseg.evaluate(twice.path, data, out=tmp_path / "scores", split="all")
    assert scores["metrics"]["rater_dice"]["mean"] > 0.7
    assert "trained on 2 of the 2 patients" in str(scores["warnings"])


def test_a_rater_who_is_already_known_is_copied_and_said_to_be(trained, tmp_path, caplog):
    data = write_cases(
        tmp_path / "data", lambda case: trained.segment_case(case, rater="halo").numpy()
    )
    before, state = contents(trained.path), torch.get_rng_state()
    arguments = ["adapt", trained.path, data, "--rater", "twin", "--out", tmp_path / "run"]
    with caplog.at_level(logging.INFO, "diffoseg"):
        result = CliRunner().invoke(cli, [*map(str, arguments), "--minutes", "0.01"])
    assert result.exit_code == 0
    assert "named 'mask'" in caplog.text
    assert "did not help, so twin draws as halo does" in caplog.text
    model = diffoseg.load(tmp_path / "run")
    assert torch.equal(*(model.sample(IMAGES[:1], 4, rater=name) for name in ("twin", "halo")))
    assert contents(trained.path) == before
    assert torch.equal(state, torch.get_rng_state())


def test_one_case_is_learnt_from_with_nothing_held_out(trained, tmp_path):
    data = write_cases(tmp_path / "data", moved, count=1)
    model = diffoseg.adapt(trained, data, rater="new", out=tmp_path / "run", iterations=1)
    assert (report_of(model)["dice"], report_of(model)["helped"]) == (None, None)
    assert dice(model, "new", moved) > dice(model, "generous", moved)


def test_cases_that_the_data_holds_out_are_not_learnt_from(trained, phantoms, five, tmp_path):
    assert {entry.split for entry in learnable(open_cases(phantoms, trained, None))} == {"train"}
    data = shutil.copytree(five, tmp_path / "data")
    rows = [f"site{n},{split}" for n, split in enumerate(["train"] * 3 + ["val", "test"])]
    (data / "splits.csv").write_text("\n".join(["patient,split", *rows]))
    assert [e.id for e in learnable(open_cases(data, trained, None))] == [
        f"site{n}" for n in range(4)
    ]


def test_a_3d_model_of_three_classes_with_stage_one_alone_gets_its_first_rater(tmp_path):
    volumes = {"shape": (8, 16, 16), "num_classes": 3}
    data = write_phantoms(tmp_path / "data", cases=6, raters=["generous"], **volumes)
    settings = {"input.spatial_dims": 3, "train.batch_size": 2, "network.width": 8}
    base = diffoseg.train(data, tmp_path / "base", stage=1, iterations=60, overrides=settings)
    new = write_cases(tmp_path / "new", lambda case: case.masks["tight"], count=2, **volumes)
    model = diffoseg.adapt(base, new, rater="new", out=tmp_path / "run", iterations=10)
    assert (model.raters, report_of(model)["nearest"]) == (["new"], None)
    image = make_phantom(0, seed=6, **volumes).image[None]
    assert 0 < model.segment(image, "new").count_nonzero() < model.segment(image).count_nonzero()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rater": "Tight"}, "already has a rater 'tight'"),
        ({"rater": "all"}, "another meaning"),
        ({"rater": ""}, "cannot be a rater's name"),
        ({"rater": "a\nb"}, "cannot be a rater's name"),
        ({"minutes": 1}, "one budget"),
        ({"minutes": float("nan"), "iterations": None}, "minutes is nan"),
        ({"correction": lambda case: 0 * case.masks["tight"]}, "every mask by 'mask' is empty"),
        ({"correction": lambda case: 7 * case.masks["tight"]}, "label 7"),
        ({"channels": 2}, "2 channel.*takes 1"),
    ],
)
def test_bad_requests_are_refused_and_write_nothing(trained, tmp_path, options, message):
    options = {"rater": "new", "iterations": 1} | options
    correction, channels = options.pop("correction", moved), options.pop("channels", 1)
    data = write_cases(tmp_path / "data", correction, count=1, channels=channels)
    with pytest.raises(DiffosegError, match=message):
        diffoseg.adapt(trained, data, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_of_several_raters_one_must_be_named(trained, phantoms, tmp_path):
    with pytest.raises(DiffosegError, match=r"4 raters, and none is 'new'(.|\n)*data.raters=NAME"):
        diffoseg.adapt(trained, phantoms, rater="new", out=tmp_path)


def test_only_force_replaces_a_run_and_nothing_replaces_the_start(trained, twice, five, tmp_path):
    run, options = shutil.copytree(twice.path, tmp_path / "run"), {"rater": "new", "iterations": 1}
    with pytest.raises(DiffosegError, match="--force"):
        diffoseg.adapt(trained, five, out=run, **options)
    for out in (run, run / "inner"):
        with pytest.raises(DiffosegError, match="never changed"):
            diffoseg.adapt(run, five, out=out, force=True, **options)
    assert diffoseg.adapt(trained, five, out=run, force=True, **options).raters[4:] == ["new"]
    assert not (run / "models/raters/1.pt").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "cannot be read"),
        ({"format": 2}, "Upgrade"),
        ({"start": 4}, "does not hold"),
        ({"shift": (1, 2, 3)}, "does not hold"),
        ({"margin": float("nan")}, "does not hold"),
        ({"refiner": {"enter.weight": torch.ones(1)}}, "does not hold"),
        ({"refiner": shutil.rmtree}, "could run code"),
    ],
)
def test_a_broken_prompt_is_explained(once, tmp_path, change, message):
    path = shutil.copytree(once.path, tmp_path / "run") / "models/raters/0.pt"
    if change is None:
        path.unlink()
    else:
        torch.save(torch.load(path) | change, path)
    with pytest.raises(DiffosegError, match=rf"0\.pt: (.|\n)*{message}"):
        diffoseg.load(tmp_path / "run")
