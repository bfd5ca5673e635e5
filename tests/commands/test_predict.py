import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image
from scipy.stats import entropy

import diffoseg
from diffoseg import DiffosegError
from diffoseg.data.phantoms import make_phantom
from diffoseg.metrics.fusion import VoteMaps, most_frequent
from diffoseg.metrics.packing import pack
from tests.data.builders import itk_image, save_dicom

CASE = make_phantom(0, seed=9, shape=(32, 40))


def read(path):
    return np.asarray(nibabel.load(path).dataobj)


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), path)


def test_the_files_agree_with_the_samples(trained, phantoms, tmp_path):
    raters = ["all", "tight=0.3,halo=0.7"]
    (case,) = diffoseg.predict(trained, phantoms / "phantom0139", tmp_path, rater=raters)
    samples = np.stack([read(case / f"sample_{n:02d}.nii.gz") for n in range(16)])
    share = samples.mean(0)
    assert 0 < share.mean() < 0.5
    np.testing.assert_array_equal(read(case / "probability.nii.gz"), share.astype(np.float32))
    np.testing.assert_array_equal(read(case / "consensus.nii.gz"), share >= 0.5)
    expected = entropy([share, 1 - share])
    np.testing.assert_allclose(read(case / "uncertainty.nii.gz"), expected, atol=1e-6)
    sizes = json.loads((case / "summary.json").read_text())["classes"]["1"]
    assert sizes["samples"] == [sample.sum() for sample in samples]
    for name in (*trained.raters, raters[1]):
        assert sizes["raters"][name] == read(case / f"rater_{name}.nii.gz").sum()


@pytest.mark.parametrize("sampling", ["independent", "representative"])
def test_the_summary_names_the_kind_of_samples_written(trained, tmp_path, sampling):
    save(tmp_path / "scan.nii.gz", CASE.image[0].T[::-1, ::-1])
    options = {"num_samples": 4, "representative": sampling == "representative"}
    (case,) = diffoseg.predict(trained, tmp_path / "scan.nii.gz", tmp_path / "out", **options)
    summary = json.loads((case / "summary.json").read_text())
    assert summary["settings"]["sampling"] == sampling
    areas = trained.sample(CASE.image[None], **options).sum((0, 2, 3))
    assert summary["classes"]["1"]["samples"] == areas.tolist()


def test_a_tie_goes_to_the_higher_label_and_three_classes_get_a_channel_each():
    samples = np.array([[[0, 1, 2]], [[1, 2, 0]]])
    votes = VoteMaps(samples, 3)
    assert most_frequent(pack(samples, 3)).labels(0).tolist() == [[1, 2, 2]]
    assert votes.probability()[:, 0].tolist() == [[0.5, 0, 0.5], [0.5, 0.5, 0], [0, 0.5, 0.5]]


@pytest.mark.parametrize("suffix", ["nii.gz", "nrrd", "mha"])
@pytest.mark.parametrize("orientation", ["LPS", "RAI", "ASL"])
def test_the_prediction_lands_on_an_asymmetric_phantom(trained, tmp_path, suffix, orientation):
    def placed(plane):
        image = SimpleITK.GetImageFromArray(np.stack([plane] * 3))
        image.SetSpacing((1, 1, 4))
        image.SetOrigin((10, -20, 30))
        image.SetDirection(SimpleITK.VersorTransform((1, 2, 3), 0.2).GetMatrix())
        return SimpleITK.DICOMOrient(image, orientation)

    image = placed(CASE.image[0])
    SimpleITK.WriteImage(image, tmp_path / f"scan.{suffix}")
    (case,) = diffoseg.predict(trained, tmp_path / f"scan.{suffix}", tmp_path, rater="generous")
    mask = SimpleITK.ReadImage(case / "rater_generous.nii.gz")
    for get in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection"):
        assert getattr(mask, get)() == pytest.approx(getattr(image, get)(), abs=1e-4)
    ours, truth = map(SimpleITK.GetArrayFromImage, (mask, placed(CASE.masks["generous"])))
    assert 2 * (ours & truth).sum() / (ours.sum() + truth.sum()) > 0.8
    summary = json.loads((case / "summary.json").read_text())
    assert summary["unit"] == "mm^3"
    assert summary["classes"]["1"]["raters"]["generous"] == pytest.approx(4 * ours.sum(), rel=1e-4)


def test_png_gives_png_and_masks_hold_the_users_own_labels(trained, tmp_path):
    run = shutil.copytree(trained.path, tmp_path / "run")
    record = json.loads((run / "configs/diffoseg.json").read_text())
    record["facts"]["labels"] = [0, 7]
    (run / "configs/diffoseg.json").write_text(json.dumps(record))
    picture = (30 * (CASE.image[0] - CASE.image.min()) / np.ptp(CASE.image)).astype(np.uint8)
    Image.fromarray(picture).save(tmp_path / "slice.png")
    (case,) = diffoseg.predict(run, tmp_path / "slice.png", tmp_path / "out")
    from_api = trained.sample(picture[None, None])[0].numpy()
    np.testing.assert_array_equal(Image.open(case / "sample_03.png"), 7 * from_api[3])
    assert np.unique(Image.open(case / "consensus.png")).tolist() == [0, 7]
    np.testing.assert_array_equal(tifffile.imread(case / "probability.tif"), from_api.mean(0))


def test_one_bad_file_is_reported_and_the_rest_are_written(trained, tmp_path):
    for name in ("a/scan", "b/scan"):
        save(tmp_path / f"in/{name}.nii.gz", CASE.image[0])
    save(tmp_path / "in/holes.nii.gz", CASE.image[0] * np.nan)
    with pytest.raises(DiffosegError, match=r"holes.nii.gz.*NaN"):
        diffoseg.predict(trained, tmp_path / "in", tmp_path / "out", num_samples=2)
    assert len(list(tmp_path.glob("out/[!.]*"))) == 2
    assert len(list(tmp_path.glob("out/*/summary.json"))) == 2


def test_force_replaces_a_whole_prediction_but_never_the_users_data(trained, tmp_path):
    save(tmp_path / "data/one/image.nii.gz", CASE.image[0])
    (tmp_path / "data/one/summary.json").write_text('{"note": "the user\'s own"}')
    diffoseg.predict(trained, tmp_path / "data", tmp_path / "out", num_samples=3)
    with pytest.raises(DiffosegError, match="--force"):
        diffoseg.predict(trained, tmp_path / "data", tmp_path / "out")
    diffoseg.predict(trained, tmp_path / "data", tmp_path / "out", num_samples=1, force=True)
    assert len(list(tmp_path.glob("out/one/sample_*"))) == 1
    with pytest.raises(DiffosegError, match="not even --force"):
        diffoseg.predict(trained, tmp_path / "data", tmp_path / "data", force=True)
    assert (tmp_path / "data/one/image.nii.gz").exists()


def test_another_image_of_the_same_name_is_not_mistaken_for_a_rerun(trained, tmp_path):
    for patient in "ab":
        save(tmp_path / patient / "scan.nii.gz", CASE.image[0])
    diffoseg.predict(trained, tmp_path / "a/scan.nii.gz", tmp_path / "out", num_samples=1)
    with pytest.raises(DiffosegError, match="another image of that name"):
        diffoseg.predict(trained, tmp_path / "b/scan.nii.gz", tmp_path / "out")


def test_a_series_in_a_folder_called_dicom_is_named_after_its_case(tmp_path, monkeypatch):
    model = diffoseg.load("lidc", device="cpu")
    image = itk_image(np.random.default_rng(0).integers(256, size=(2, 16, 16)), (1, 1, 2))
    for folder in ("ana/dicom", "bob/CT", "ana/2024", "bob/2024"):
        save_dicom(tmp_path / folder, image, patient=folder[:3])

    def predicted(series):
        (case,) = diffoseg.predict(model, series, tmp_path / "out", num_samples=1)
        return case.name

    monkeypatch.chdir(tmp_path / "ana/dicom")
    assert [*map(predicted, (".", "../../bob/CT", "../2024"))] == ["ana", "bob", "2024"]
    with pytest.raises(DiffosegError, match="another image of that name"):
        predicted(tmp_path / "bob/2024")


def test_steps_are_refused_for_a_network_that_takes_none(tmp_path):
    unet = Path(__file__).parents[1] / "stored/format2/unet"
    with pytest.raises(DiffosegError, match="Leave --steps out"):
        diffoseg.predict(unet, tmp_path, tmp_path / "out", steps=7)


def test_a_split_is_the_one_that_evaluate_scores_and_force_keeps_the_others(tmp_path, run):
    data = diffoseg.data.write_phantoms(tmp_path / "data", cases=9, shape=(16, 16))
    (data / "splits.csv").unlink()
    settings = {"train.batch_size": 2, "network.width": 4, "data.split_seed": 5}
    model = diffoseg.train(data, tmp_path / "run", stage=1, iterations=1, overrides=settings)
    # More patients would move a split that is drawn anew.
    diffoseg.data.write_phantoms(tmp_path / "more", cases=3, shape=(16, 16), seed=7)
    for number, case in enumerate(sorted((tmp_path / "more").glob("phantom*"))):
        case.rename(data / f"later{number}")
    out, expected = tmp_path / "out", set()
    for split in ("val", "test"):
        scores = diffoseg.evaluate(model, data, out=tmp_path / split, split=split, num_samples=2)
        expected |= set(scores["per_case"]["case"])
        options = ("--out", out, "--split", split, "--samples", 2, "--force")
        assert run("predict", model.path, data, *options).exit_code == 0
        assert {path.name for path in out.glob("[!.]*")} == expected
    assert not any(case in model.training_patients for case in expected)


def test_a_split_of_loose_images_or_of_one_scan_is_refused(trained, tmp_path):
    for number in range(8):
        save(tmp_path / f"images/scan{number}.nii.gz", CASE.image[0] + number)
    with pytest.raises(DiffosegError, match="--split needs a data set"):
        diffoseg.predict(trained, tmp_path / "images", tmp_path / "out", split="test")
    with pytest.raises(DiffosegError, match="both --at and --split"):
        diffoseg.predict(trained, tmp_path / "images", tmp_path / "out", split="val", at="0,0,0")
