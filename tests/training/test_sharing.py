"""A run folder names no patient, and still knows whom it has seen and whom it held out."""

import hashlib
import json
import shutil

import numpy as np
import pytest

import diffoseg
from diffoseg import DiffosegError
from diffoseg.bundle import patients
from diffoseg.data.opening import open_data
from diffoseg.data.options import DataOptions
from tests.data.builders import blob, noise, save, save_case
from tests.training.handlers import before

SMALL = {"train.batch_size": 2, "network.width": 4, "train.checkpoint_seconds": 0}
NAMES = [f"Roe{letter}_MRN77{number}" for number, letter in enumerate("abcdefghijkl")]


def train(data, out, overrides=None, **options):
    overrides = SMALL | (overrides or {})
    return diffoseg.train(data, out, iterations=2, overrides=overrides, device="cpu", **options)


def interrupt():
    raise KeyboardInterrupt


def scored(model, data, out, **options):
    scores = diffoseg.evaluate(model, data, out=out, num_samples=2, force=True, **options)
    return set(scores["per_case"]["patient"])


def of_split(data, split, **options):
    return {entry.patient for entry in open_data(data, DataOptions(**options)).select(split)}


def assert_names_nobody(run):
    files = [path for path in run.rglob("*") if path.is_file()]
    assert files
    for path in files:
        content = path.relative_to(run).as_posix().encode() + path.read_bytes()
        for word in (b"MRN77", b"mrn77", b"Ward_9", b"\x89PNG", b"\x93NUMPY"):
            assert word not in content, (path, word)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("Ward_9")
    for seed, name in enumerate(NAMES):
        save_case(root / name, (16, 16), seed=seed)
    return root


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    path = tmp_path_factory.mktemp("lists") / "Ward_9.csv"
    path.write_text("\n".join(["case", *NAMES[:6]]))
    return str(path)


@pytest.fixture(scope="module")
def model(data, listed, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("run"), {"data.cases": listed})


def test_no_file_of_a_run_names_a_patient_or_the_data(data, listed, model, tmp_path):
    assert_names_nobody(model.path)
    assert_names_nobody(train(data, tmp_path / "tuned", init=model).path)
    options = {"rater": "new", "iterations": 1, "overrides": {"data.raters": "bob"}}
    assert_names_nobody(diffoseg.adapt(model, data, out=tmp_path / "adapted", **options).path)

    run, settings = tmp_path / "unfinished", {"data.cases": listed, "train.cache_gb": 0}

    def look():
        assert (run / "training/checkpoint.pt").is_file()
        assert_names_nobody(run)
        interrupt()

    with pytest.raises(KeyboardInterrupt):
        train(data, run, settings, handlers=[before(2, 0, look)])
    resumed = diffoseg.train(data, run, resume=True)
    assert [name for name in NAMES if name in resumed.training_patients] == [
        name for name in NAMES if name in model.training_patients
    ]


def test_a_pattern_that_spells_ids_is_asked_for_again(data, tmp_path):
    pattern = {"data.patient": f"({'|'.join(name[5:] for name in NAMES)})"}
    model = train(data, tmp_path / "run", pattern)
    assert_names_nobody(model.path)
    with pytest.raises(DiffosegError, match="Give that setting again"):
        scored(model, data, tmp_path / "scores")
    held_out = of_split(data, "test", patient=pattern["data.patient"])
    assert scored(model, data, tmp_path / "scores", overrides=pattern) == held_out


def test_the_held_out_patients_of_a_list_stay_held_out(data, listed, model, tmp_path):
    held_out = of_split(data, "test", cases=listed)
    assert held_out != of_split(data, "test")
    assert scored(model, data, tmp_path / "scores") == held_out
    assert scored(model, data, tmp_path / "scores", split="all") == set(NAMES[:6])
    again = train(data, tmp_path / "run", init=model, stage=2)
    assert again.training_patients.trained == model.training_patients.trained
    everyone = {"split": "all", "overrides": {"data.cases": None}}
    assert scored(model, data, tmp_path / "scores", **everyone) == set(NAMES)


def test_a_drawn_split_stays_when_patients_leave(data, tmp_path):
    model, fewer = train(data, tmp_path / "run"), shutil.copytree(data, tmp_path / "data")
    (gone,) = of_split(data, "test")
    shutil.rmtree(fewer / gone)
    assert of_split(fewer, "val") != of_split(data, "val")
    assert scored(model, fewer, tmp_path / "scores", split="val") == of_split(data, "val")


def test_a_renamed_patient_is_known_by_the_image(model, tmp_path, caplog):
    seen = next(name for name in NAMES if name in model.training_patients)
    for name, seed in (("anon1", NAMES.index(seen)), ("anon2", 99)):
        save(tmp_path / "data" / name / "image.mha", noise((16, 16), seed).astype(np.float32))
        save(tmp_path / "data" / name / "alice.mha", blob((16, 16)))
    scored(model, tmp_path / "data", tmp_path / "scores", split="all")
    assert "trained on 1 of the 2 patients scored (anon1)" in caplog.text
    adapted = diffoseg.adapt(model, tmp_path / "data", rater="cy", out=tmp_path / "a", iterations=1)
    report = json.loads((adapted.path / "adaptation.json").read_text())
    assert report["patients_seen_in_training"] == 1
    assert "anon2" in adapted.training_patients and seen in adapted.training_patients


def test_an_id_is_stored_as_salted_scrypt(quick_digests):
    first, second = (
        patients.Patients(cost=quick_digests).with_trained({"MRN 007"}, []) for _ in range(2)
    )
    wanted = hashlib.scrypt(b"mrn7", salt=first.salt.encode(), n=2048, r=8, p=1, dklen=8)
    assert first.trained == (wanted.hex(),) != second.trained


def test_a_resume_looks_at_what_the_cases_and_the_first_weights_hold(data, model, tmp_path):
    data = shutil.copytree(data, tmp_path / "data")
    finished = train(data, tmp_path / "finished", init=model)
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "unfinished", init=model, handlers=[before(2, 0, interrupt)])
    for run in ("finished", "unfinished"):
        with pytest.raises(DiffosegError, match="other weights"):
            train(data, tmp_path / run, init="lidc", resume=True)
    with pytest.raises(DiffosegError, match="not --stage 1"):
        train(data, tmp_path / "unfinished", stage=1, resume=True)
    assert train(data, finished.path, init=model, resume=True).raters
    # The same shape, sizes and largest intensity, in another arrangement.
    name = next(name for name in NAMES if name in model.training_patients)
    save(data / name / "image.nii.gz", noise((16, 16), NAMES.index(name))[::-1].copy())
    for run, message in (("finished", "other patients, images"), ("unfinished", "same data")):
        with pytest.raises(DiffosegError, match=message):
            train(data, tmp_path / run, resume=True)


def test_adapt_refuses_the_data_that_train_refuses(model, tmp_path):
    for name in ("a", "b"):
        save_case(tmp_path / "data" / name, (16, 16), raters=["cy"], seed=50)
    with pytest.raises(DiffosegError, match="duplicate"):
        diffoseg.adapt(model, tmp_path / "data", rater="cy", out=tmp_path / "out", iterations=1)
    assert not (tmp_path / "out").exists()


def test_a_rater_named_after_a_patient_is_refused(tmp_path):
    for seed, name in enumerate(NAMES[:3]):
        save_case(tmp_path / "data" / name, (16, 16), raters=[f"bob_{name}_left"], seed=seed)
    with pytest.raises(DiffosegError, match="has a patient's id in their name"):
        train(tmp_path / "data", tmp_path / "run")
