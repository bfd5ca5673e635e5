"""Runs of format 4 list their patients in clear, and by folder. Never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import diffoseg
from diffoseg.data.opening import open_data
from tests.data.structure_builders import Scan
from tests.stored.test_stored import assert_same_distribution

STORED = Path(__file__).parent / "release4"


def assert_names_nobody(run, word):
    paths = [path for path in run.rglob("*") if path.is_file()]
    assert not [p for p in paths if word in p.read_bytes().lower() or p.suffix == ".png"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, raters = tmp_path_factory.mktemp("data"), ("tight", "generous")
    return diffoseg.data.write_phantoms(folder, cases=8, shape=(16, 16), raters=raters)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Folder Doe_0 holds the patient P0, with GTV_ana, GTV_bo, CTV_ana and CTV_bo in one set."""
    folder = tmp_path_factory.mktemp("export")
    for n in range(6):
        scan = Scan(folder / f"Doe_{n}", seed=n)
        drawn = {
            f"{structure}_{observer}": scan.box((1, 5), (top, 14), (left, 16 + n % 3))
            for top, observer in ((4, "ana"), (5, "bo"))
            for left, structure in ((8, "GTV"), (5, "CTV"))
        }
        scan.rtstruct("rs.dcm", drawn)
    return folder


def test_an_adapted_run_draws_as_it_did_and_knows_its_patients():
    model, stored = diffoseg.load(STORED / "adapted"), np.load(STORED / "masks.npz")
    assert model.raters == ["generous", "tight", "halo"]
    for rater in model.raters:
        mask = model.segment(stored["image"][None], rater)
        assert stored[rater].any()
        assert diffoseg.metrics.rater_dice(mask[None], stored[rater][None, None]) > 0.95
    names = ("phantom0005", "site0002", "phantom0006")
    assert [name in model.training_patients for name in names] == [True, True, False]


def test_training_on_or_adapting_leaves_no_id_and_forgets_none(data, tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    options = {"rater": "new", "iterations": 1, "overrides": {"data.raters": "tight"}}
    for model in (
        diffoseg.train(data, run, stage=2, iterations=1, force=True),
        diffoseg.adapt(STORED / "adapted", data, out=tmp_path / "adapted", **options),
    ):
        assert_names_nobody(model.path, b"phantom000")
        assert "phantom0005" in model.training_patients
        assert "phantom0007" not in model.training_patients
    assert "site0002" in model.training_patients


def test_an_interrupted_run_goes_on_as_todays_format(data, tmp_path, caplog):
    run = shutil.copytree(STORED / "unfinished", tmp_path / "run")
    model = diffoseg.train(data, run, resume=True, device="cpu")
    assert "Resuming stage 1 after iteration 5." in caplog.text
    assert_names_nobody(run, b"phantom000")
    assert len(model.training_patients.images) == 6


def test_an_interrupted_run_on_dicom_keeps_the_split_of_its_folders(export, tmp_path, caplog):
    run = shutil.copytree(STORED / "export-unfinished", tmp_path / "run")
    model = diffoseg.train(export, run, resume=True, device="cpu")
    assert "Resuming stage 1 after iteration 5." in caplog.text
    scores = diffoseg.evaluate(model, export, out=tmp_path / "scores", num_samples=2)
    assert set(scores["per_case"]["case"]) == {"Doe_3"}


def test_a_model_whose_observers_were_guessed_scores_its_own_test_case(export, tmp_path, caplog):
    options = {"out": tmp_path, "num_samples": 2, "force": True}
    scores = diffoseg.evaluate(STORED / "export-run", export, **options)
    assert (set(scores["per_case"]["case"]), scores["raters"]) == ({"Doe_3"}, ["ana", "bo"])
    assert "too good" not in caplog.text
    diffoseg.evaluate(STORED / "export-run", export, split="all", **options)
    assert "trained on 4 of the 6 patients" in caplog.text


def test_a_patient_is_known_by_the_folder_of_another_scan(export, tmp_path):
    table = ["case,image,rater,mask,patient,split"]
    for case in ("Doe_0", "Doe_3"):  # The model learnt from the first, and held the second out.
        table.append(f"{case},{export / case}/dicom,ana,{export / case}/rs.dcm,one,test")
    (tmp_path / "cases.csv").write_text("\n".join(table))
    entries = open_data(tmp_path / "cases.csv").entries
    trained = diffoseg.load(STORED / "export-run").training_patients
    assert (trained.seen(entries[1:]), trained.seen(entries[1:], entries)) == ([], ["one"])


def test_prepared_and_filled_folders_read_as_they_did():
    prepared = open_data(STORED / "prepared")
    assert (prepared.raters, prepared.structures) == (("ana", "bo"), ("CTV", "GTV"))
    assert [entry.load().patient for entry in prepared.select("all")] == ["Doe_0", "Doe_1"]
    summary = json.loads((STORED / "filled/summary.json").read_text())
    filled = [entry.load() for entry in open_data(STORED / "filled").select("all")]
    assert sum(len(case.model_made) for case in filled) == summary["model_made"] == 6


@pytest.mark.parametrize("rater", [None, "tight"])
@pytest.mark.parametrize("name", ["local", "single-sampler", "prob-unet", "d-persona"])
def test_a_model_keeps_its_distribution_of_masks(name, rater):
    """Against 512 masks that the release drew. `single-sampler` is a global `fast` model."""
    stored = np.load(STORED / "samples.npz")[f"{name}/{rater or 'panel'}"]
    then, image = np.unpackbits(stored, axis=-1), np.load(STORED / "masks.npz")["image"]
    model = diffoseg.load(STORED / name, device="cpu")
    now = model.sample(image[None], num_samples=len(then), rater=rater)[0].numpy()
    assert_same_distribution(now, then)


def test_a_cross_validated_benchmark_resumes_without_training_again(data, tmp_path):
    folder = shutil.copytree(STORED / "benchmark", tmp_path / "benchmark")
    stored = json.loads((folder / "results.json").read_text())["independent"]["runs"][0]
    pooled = diffoseg.compare(folder / "independent/fast")["runs"][0]
    assert pooled["metrics"]["ged"]["mean"] == pytest.approx(stored["metrics"]["ged"]["mean"])
    settings = {"network.width": 4, "train.batch_size": 8, "train.precision": "float32"}
    options = {"preset": ["fast"], "folds": 2, "iterations": 4, "num_samples": 2}
    diffoseg.benchmark(
        data, out=folder, resume=True, representative=False, overrides=settings, **options
    )
    for fold in (0, 1):
        weights = f"runs/fast/seed0-fold{fold}/models/model.pt"
        assert (folder / weights).read_bytes() == (STORED / "benchmark" / weights).read_bytes()
