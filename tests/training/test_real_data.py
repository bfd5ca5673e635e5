"""Short runs on the public data sets."""

import shutil

import numpy as np
import pytest
import SimpleITK
from PIL import Image

import diffoseg
from diffoseg import DiffosegError

SLICE = "LIDC-IDRI-0003/nodule-1/images/slice-3.png"


@pytest.fixture(scope="module")
def lidc(real_data, tmp_path_factory):
    """Forty patients' slices, and a model trained on those of the train split."""
    source, data = real_data / "LIDC-IDRI-slices", tmp_path_factory.mktemp("lidc")
    for patient in sorted(source.glob("LIDC-IDRI-*"))[:40]:
        shutil.copytree(patient, data / patient.name)
    shutil.copy(source / "splits.csv", data)
    options = {"iterations": 300, "overrides": {"train.batch_size": 16}}
    return data, diffoseg.train(data, tmp_path_factory.mktemp("run"), **options)


def test_a_short_run_on_lidc_beats_predicting_nothing(lidc, tmp_path):
    data, model = lidc
    assert model.raters == ["rank1", "rank2", "rank3", "rank4"]
    assert model.config.input.position == "centre"
    scores = diffoseg.evaluate(model, data, out=tmp_path, split="val", steps=3)
    ours, nothing = scores["metrics"], scores["references"]["nothing"]
    assert ours["ged"]["mean"] < 0.6 * nothing["ged"]["mean"]
    assert ours["rater_dice"]["mean"] > nothing["dice"]["mean"] + 0.1


def test_nodules_in_hounsfield_units_get_the_masks_of_their_png_slices(lidc, real_data, tmp_path):
    data, model = lidc
    cases = diffoseg.predict(model, real_data / "lidc-dicom", tmp_path, rater="rank4", steps=3)
    masks = (SimpleITK.ReadImage(case / "rater_rank4.nii.gz") for case in cases)
    areas = np.concatenate([SimpleITK.GetArrayFromImage(mask).sum((1, 2)) for mask in masks])
    area = int(model.segment(np.array(Image.open(data / SLICE))[None, None], "rank4").sum())
    assert len(cases) == 5
    assert area > 100
    assert np.abs(areas.astype(int) - area).min() < 0.1 * area


def test_a_centred_model_refuses_a_whole_slice(lidc, tmp_path):
    data, model = lidc
    Image.open(data / SLICE).resize((512, 512)).save(tmp_path / "whole.png")
    with pytest.raises(DiffosegError, match=r"whole.png.*128 x 128 crops"):
        diffoseg.predict(model, tmp_path / "whole.png", tmp_path / "out")


@pytest.mark.parametrize("name", ["qubiq-kidney", "brain_growth_alpha.pkl"])
def test_qubiq_needs_no_flag_but_the_budget(real_data, tmp_path, name):
    model = diffoseg.train(real_data / name, tmp_path / "run", iterations=100)
    scores = diffoseg.evaluate(model, real_data / name, out=tmp_path / "scores", split="val")
    assert scores["metrics"]["soft_dice"]["mean"] > 0.6
    cases = diffoseg.predict(model, real_data / name, tmp_path / "masks", num_samples=1, steps=1)
    assert len(cases) >= 20


@pytest.mark.parametrize(
    ("name", "raters"),
    [
        ("named-raters/cells", 10),
        ("named-raters/stare", 2),
        ("named-raters/cfos", 5),
        ("papila", 2),
    ],
)
def test_the_sets_with_named_raters_need_no_setting(real_data, name, raters):
    cases = diffoseg.data.MultiRaterDataset(real_data / name, "train", labels=[0, 1, 2])
    assert len(cases[0]["raters"]) == raters
