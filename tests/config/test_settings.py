"""Settings from presets, files and the data."""

import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import diffoseg
from diffoseg import DiffosegError
from diffoseg.config import Config, preset_config, read_settings
from diffoseg.config.dataset import DataSummary
from diffoseg.data.opening import open_data
from diffoseg.data.validation.survey import Survey
from tests.data.builders import save, save_nifti, save_npc

CLEAN = "# réglages\ntrain:\n  batch_size: 3\n"


def derived(path, on_gpu=False, **overrides):
    cohort = open_data(path)
    config = Config().updated(overrides)
    data = DataSummary.of(cohort, Survey(cohort), config.input.spatial_dims, None)
    return config.derived(replace(data, on_gpu=on_gpu))


def squares(root, *, side, size, low, high, corner=None, cases=12):
    rng = np.random.default_rng(0)
    for index in range(cases):
        mask = np.zeros((size, size), np.uint8)
        top, left = corner or rng.integers(size - side, size=2)
        mask[top : top + side, left : left + side] = 1
        image = rng.uniform(low, high, mask.shape)
        save(root / f"case{index}/image.nii.gz", np.where(mask, high / 2, image).astype("f4"))
        save(root / f"case{index}/wide.nii.gz", mask)
        save(root / f"case{index}/none.nii.gz", 0 * mask)
    return root


@pytest.mark.parametrize(
    ("low", "high", "normalisation", "window"),
    [(0, 255, "8-bit", (0, 255)), (-1000, 600, "ct", (200, 400)), (0, 3000, "mr", None)],
)
def test_normalisation_follows_the_intensities(tmp_path, low, high, normalisation, window):
    settings = derived(squares(tmp_path, side=8, size=32, low=low, high=high)).input
    assert (settings.normalisation, settings.window) == (normalisation, window)
    assert (settings.position, settings.spacing) == ("none", pytest.approx((0.8, 0.7)))


def test_the_network_grows_with_the_budget_and_the_device(phantoms):
    laptop, night = derived(phantoms), derived(phantoms, **{"train.minutes": 600})
    counted, gpu = (
        derived(phantoms, **{"train.minutes": None, "train.iterations": 50_000}),
        derived(phantoms, True),
    )
    assert [each.network.width for each in (laptop, counted, night, gpu)] == [16, 24, 32, 32]
    assert gpu.train.batch_size == 4 * laptop.train.batch_size


def test_a_few_pictures_get_a_small_network_and_strong_augmentation(tmp_path, phantoms):
    few = derived(squares(tmp_path, side=8, size=32, low=0, high=255), on_gpu=True)
    assert (few.network.width, few.augment.rotation, few.augment.contrast) == (16, 180, 0.3)
    assert derived(phantoms).augment.rotation == 15


def test_a_denoiser_that_draws_the_outline_learns_throughout(phantoms):
    usual, from_noise = derived(phantoms), derived(phantoms, **{"diffusion.schedule": "cosine"})
    assert (usual.network.edits, usual.train.denoiser_share) == ("drop", 0.15)
    assert (from_noise.network.edits, from_noise.train.denoiser_share) == ("all", 1)


@pytest.mark.parametrize(
    ("labels", "side", "spacing"),
    [
        ([1, 2], 24, (0.8, 0.7)),
        ([1, 1], 24, (0.8, 0.7)),
        ([1, 2, 3, 4, 5, 6], 24, (0.8, 0.7)),
        ([1, 2], 90, (1.7, 1.7)),
        ([1] * 6, 24, (3.1, 3.1)),
    ],
)
def test_a_set_of_organs_is_not_coarsened_as_many_objects_are(tmp_path, labels, side, spacing):
    # A square's thickness is 4 / pi of its side. Each organ keeps 48 pixels, and one of many 7.
    rng, mask = np.random.default_rng(0), np.zeros((200, 200), np.uint8)
    for index, label in enumerate(labels):
        mask[index * (side + 8) :][:side, 5 : 5 + side] = label
    for index in range(4):
        save(tmp_path / f"case{index}/image.nii.gz", rng.uniform(0, 255, mask.shape).astype("f4"))
        save(tmp_path / f"case{index}/one.nii.gz", mask)
    assert derived(tmp_path).input.spacing == pytest.approx(spacing)


def test_a_large_one_sided_organ_is_coarsened_placed_and_never_flipped(tmp_path):
    data = squares(tmp_path, side=120, size=300, low=0, high=255, corner=(90, 170))
    from_noise = {"network.edits": "all"}
    config = derived(data, **from_noise)
    assert config.input.spacing == (2, 2)
    assert config.input.position == "axes"
    assert not config.augment.flips and not config.augment.turns
    assert config.diffusion.lowest_level == pytest.approx(0.25 / (48 * 42) ** 0.5, rel=0.03)
    overridden = derived(data, **from_noise | {"input.spacing": None, "augment.flips": True})
    assert overridden.input.spacing is None and overridden.augment.flips
    assert overridden.diffusion.lowest_level == pytest.approx(0.25 / 120, rel=0.03)


@pytest.mark.parametrize(
    ("low", "high", "wrong"),
    [
        (0, 255, [(0, 1), (-3, 3), (-1000, 400), (0, 4095)]),
        (-1000, 600, [(0, 1), (0, 255), (0, 4095)]),
    ],
)
def test_a_model_refuses_other_intensity_scales(tmp_path, low, high, wrong):
    data = squares(tmp_path / "data", side=8, size=16, low=low, high=high, cases=2)
    model = diffoseg.train(data, tmp_path / "run", stage=1, iterations=1)
    ramp = np.linspace(0, 1, 256).reshape(1, 1, 16, 16)
    for image in (0 * ramp, low + (high - low) * ramp, low + (high - low) * ramp / 5):
        assert model.segment(image).shape == (1, 16, 16)
    for start, stop in wrong:
        with pytest.raises(DiffosegError, match="trained on"):
            model.segment(start + (stop - start) * ramp)


def test_npc_files_train_predict_and_evaluate_with_their_preset(tmp_path):
    for seed, name in enumerate(("training/Sample_1", "training/Sample_2", "validation/Sample_1")):
        save_npc(tmp_path / f"npc/{name}.h5", shape=(3, 10 + seed, 12), seed=seed)
    options = {"preset": "npc", "iterations": 2, "overrides": {"train.batch_size": 2}}
    model = diffoseg.train(tmp_path / "npc", tmp_path / "run", **options)
    assert (model.config.input.size, model.config.augment.noise) == ((128, 128), 0.1)
    assert model.segment(np.ones((1, 3, 2, 9, 11)), steps=1).shape == (1, 2, 9, 11)
    scores = diffoseg.evaluate(model, tmp_path / "npc", out=tmp_path / "scores", steps=1)
    assert (scores["cases"], scores["spatial_dims"]) == (1, 3)
    channels_last = save_nifti(tmp_path / "slice.nii.gz", np.ones((9, 11, 3), np.float32))
    (case,) = diffoseg.predict(model, channels_last, tmp_path / "masks", steps=1)
    assert (case / "consensus.nii.gz").is_file()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        b"train.batch_size: 3",
        b'{\n\t"train": {\n\t\t"batch_size": 3\n\t}\n}',
    ],
)
def test_a_settings_file_reads_alike_however_it_was_saved(tmp_path, content):
    (tmp_path / "settings.yaml").write_bytes(content)
    assert Config().updated(read_settings(tmp_path / "settings.yaml")).train.batch_size == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {batch_size: 3}\ntrain: {minutes: 1}", "line 2: train appears twice"),
        ("train: [", "line 1"),
        ("- 3", "by name"),
        ("seed: !!python/object/apply:os.getpid []", "constructor"),
    ],
)
def test_a_bad_settings_file_is_explained(tmp_path, text, message):
    (tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(DiffosegError, match=f"settings.yaml: .*{message}"):
        read_settings(tmp_path / "settings.yaml")


def test_the_encoding_of_a_settings_file_is_not_guessed(tmp_path):
    (tmp_path / "settings.yaml").write_bytes(CLEAN.encode("cp1252"))
    with pytest.raises(DiffosegError, match="saved as UTF-8"):
        read_settings(tmp_path / "settings.yaml")


def test_an_empty_settings_file_draws_a_warning(tmp_path, caplog):
    (tmp_path / "settings.yaml").write_text("")
    assert read_settings(tmp_path / "settings.yaml") == {}
    assert "holds no settings" in caplog.text


def test_the_paper_preset_has_the_papers_two_schedules():
    settings = preset_config("paper").train
    assert (settings.iterations, round(settings.iterations * settings.stage2_share)) == (
        210e3,
        90e3,
    )


def test_the_manuals_page_is_what_the_declarations_give():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/settings_page.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["page"](), "Run python scripts/settings_page.py."
    listed = set(re.findall(r"^\| `([a-z_.0-9]+)`", page, re.MULTILINE))
    assert listed == set(Config().known_keys())
