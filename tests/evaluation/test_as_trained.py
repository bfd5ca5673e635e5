"""`predict` and `score` know patients, splits and images as the model's training did."""

import json
import shutil

import numpy as np
import pytest

import diffoseg
from diffoseg import DiffosegError
from diffoseg.data.opening import open_data
from diffoseg.data.options import DataOptions
from tests.data.builders import noise, save, save_case

pytestmark = pytest.mark.usefixtures("no_report")

SHAPE, PATTERN = (16, 16), "^[^_]+"
PATIENTS = [f"MRN77{number}" for number in range(6)]
TINY = {"train.batch_size": 2, "network.width": 4, "diffusion.steps": 1}


def visits(root, patients, numbers, rater="alice"):
    for index, patient in enumerate(patients):
        for number in numbers:
            save_case(
                root / f"{patient}_v{number}", SHAPE, raters=[rater], seed=10 * number + index
            )
    return root


def train(data, out, settings=None, **options):
    overrides = TINY | (settings or {})
    return diffoseg.train(data, out, iterations=1, stage=1, overrides=overrides, **options)


def fold_of(data, fold, split):
    cohort = open_data(data, DataOptions(patient=PATTERN, fold=fold, folds=2))
    return [entry.id for entry in cohort.select(split)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two visits of six patients, the models of two folds, and each one's masks for all."""
    root = tmp_path_factory.mktemp("folds")
    data = visits(root / "data", PATIENTS, (1, 2))
    for fold in (0, 1):
        settings = {"data.patient": PATTERN, "data.fold": fold, "data.folds": 2}
        model = train(data, root / f"run{fold}", settings)
        diffoseg.predict(model, data, root / f"masks{fold}", num_samples=2)
    return root


@pytest.fixture
def score(tmp_path):
    return lambda *paths, **more: diffoseg.score(*paths, out=tmp_path / "out", force=True, **more)


def test_later_visits_are_known_with_or_without_the_model(root, tmp_path, score):
    run = shutil.copytree(root / "run0", tmp_path / "run")
    later = visits(tmp_path / "later", PATIENTS[:4], (3, 4))
    diffoseg.predict(run, later, tmp_path / "masks", num_samples=2)
    wanted = diffoseg.evaluate(run, later, out=tmp_path / "e", split="all", num_samples=2)
    assert (wanted["leakage"], wanted["patients"]) == ("yes", 4)
    for _ in ("in its place", "gone"):
        scores = score(tmp_path / "masks", later)
        assert (scores["per_case"], scores["warnings"]) == (wanted["per_case"], wanted["warnings"])
        shutil.rmtree(run, ignore_errors=True)


def test_what_predict_saw_marks_masks_alone_under_other_ids(root, tmp_path, score):
    seen = fold_of(root / "data", 0, "train")[0]
    case = shutil.copytree(root / "data" / seen, tmp_path / "data/anon")
    diffoseg.predict(root / "run0", case.parent, tmp_path / "masks", num_samples=2)
    (case / "image.nii.gz").unlink()
    assert score(tmp_path / "masks", case.parent)["leakage"] == "yes"


def test_a_split_is_the_models_own(root, score):
    for fold in (0, 1):
        scores = score(root / f"masks{fold}", root / "data", split="test")
        assert scores["per_case"]["case"] == fold_of(root / "data", fold, "test")
        assert scores["leakage"] == "no"


def test_masks_of_a_replaced_image_are_refused(root, tmp_path, score):
    case = shutil.copytree(root / "data/MRN770_v1", tmp_path / "data/MRN770_v1")
    (case / "image.nii.gz").unlink()
    save(case / "image.mha", noise(SHAPE, 10).astype(np.float64))
    assert score(root / "masks0", case.parent)["cases"] == 1
    save(case / "image.mha", noise(SHAPE, 11))
    with pytest.raises(DiffosegError, match="predicted from another image"):
        score(root / "masks0", case.parent)


def test_only_a_cross_validations_models_are_pooled(root, tmp_path, score):
    def pooled(name, split, extra=()):
        cases = {case: fold for fold in (0, 1) for case in fold_of(root / "data", fold, split)}
        for case, fold in (cases | dict(extra)).items():
            shutil.copytree(root / f"masks{fold}" / case, tmp_path / name / case)
        return tmp_path / name, root / "data"

    folds = pooled("folds", "test")
    scores = score(*folds)
    assert (scores["leakage"], scores["patients"]) == ("no", 6)
    assert "cross-validation, by 2 models" in scores["warnings"][0]
    with pytest.raises(DiffosegError, match="Leave --split out"):
        score(*folds, split="test")
    slip = {fold_of(root / "data", 0, "train")[0]: 0}
    assert "trained on 1 of the 6 patients" in score(*pooled("slip", "test", slip))["warnings"][0]
    with pytest.raises(DiffosegError, match="the masks are by 2 models"):
        score(*pooled("mixed", "train"))


def test_renamed_patients_keep_their_split_in_fine_tuning(root, tmp_path):
    old = {f"anon{n}": case.name for n, case in enumerate(sorted((root / "data").iterdir()))}
    for new, case in old.items():
        shutil.copytree(root / "data" / case, tmp_path / "data" / new)
    tuned = train(tmp_path / "data", tmp_path / "run", init=root / "run0")
    learnt = [case for new, case in old.items() if new in tuned.training_patients]
    assert learnt == fold_of(root / "data", 0, "train")


def test_an_adapted_model_knows_its_patients_by_both_namings(root, tmp_path):
    new = visits(tmp_path / "new", ["ZED1", "ZED2"], (5,), "dee")
    options = {"rater": "dee", "iterations": 1, "overrides": {"data.patient": r"^[A-Z]+\d"}}
    adapted = diffoseg.adapt(root / "run0", new, out=tmp_path / "adapted", **options)
    first = fold_of(root / "data", 0, "train")[0].partition("_")[0]
    later = visits(tmp_path / "later", ["ZED1", "ZED3", first], (6, 7))
    scores = diffoseg.evaluate(adapted, later, out=tmp_path / "e", split="all", num_samples=2)
    assert "trained on 2 of the 3 patients scored (MRN7, ZED1)" in scores["warnings"][0]
    assert "ZED" not in json.dumps(adapted.training_patients.model_dump())
