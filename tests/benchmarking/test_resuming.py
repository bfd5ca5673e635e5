"""A study keeps a result only while its inputs are the same, and replaces it whole."""

import shutil
from functools import partial

import pytest
from matplotlib.figure import Figure

import diffoseg
from diffoseg import DiffosegError
from diffoseg.benchmarking import results
from diffoseg.data import write_phantoms
from diffoseg.data.opening import open_data

SMALL = {"train.batch_size": 2, "network.width": 4}


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "side_by_side", lambda *_, **__: Figure())
    monkeypatch.setattr(results, "ged_against_time", lambda *_: Figure())
    data = write_phantoms(tmp_path / "data", cases=6, shape=(16, 16), raters=("tight", "generous"))
    options = {"iterations": 2, "num_samples": 2, "representative": False, "overrides": SMALL}
    return partial(diffoseg.benchmark, data, out=tmp_path / "out", preset=["unet"], **options)


def test_a_resume_follows_the_content_of_the_cases_and_of_the_model(study, tmp_path):
    data, out = tmp_path / "data", tmp_path / "out"
    scores = out / "independent/unet/scores.json"

    def correct(split):
        folder = data / open_data(data).select(split)[0].id
        shutil.copy(folder / "generous.nii.gz", folder / "tight.nii.gz")

    first, written = study(), scores.stat().st_mtime_ns
    assert study(resume=True)["independent"] == first["independent"]
    assert scores.stat().st_mtime_ns == written
    correct("val")
    corrected = study(resume=True)["independent"]
    assert corrected["runs"][0]["metrics"] != first["independent"]["runs"][0]["metrics"]

    written = scores.stat().st_mtime_ns
    correct("train")
    with pytest.raises(DiffosegError, match="--force"):
        study(resume=True)
    assert scores.stat().st_mtime_ns == written
    shutil.rmtree(out / "runs/unet")
    study(resume=True)
    assert scores.stat().st_mtime_ns != written


def test_force_keeps_all_until_it_ends_and_then_leaves_no_part(study, tmp_path, monkeypatch):
    out = tmp_path / "out"
    study(preset=["unet", "ssn"], overrides=SMALL | {"seed": 3})
    assert diffoseg.load(out / "runs/ssn").config.seed == 3
    checkpoint = out / "runs/ssn/training/checkpoint.pt"
    checkpoint.parent.mkdir()
    for file in (checkpoint, checkpoint.with_name(".diffoseg-checkpoints")):
        file.touch()
    table = (out / "independent.csv").read_bytes()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(results.Results, "_masks", lambda *_: 1 / 0)
        study(force=True)
    assert checkpoint.exists() and (out / "independent.csv").read_bytes() == table
    study(resume=True)
    assert [path for path in out.rglob("*") if "ssn" in path.parts] == []
    assert b"ssn" not in (out / "independent.csv").read_bytes()


def test_a_leaked_row_is_marked_in_the_figure_and_the_tables(study, tmp_path, monkeypatch):
    titles = []
    monkeypatch.setattr(
        results, "side_by_side", lambda _, methods, *__, **___: titles.extend(methods) or Figure()
    )
    study(split="train")
    assert titles == ["unet (trained on scored patients)"]
    for suffix in ("md", "csv", "tex"):
        assert "trained on scored patients" in (tmp_path / f"out/independent.{suffix}").read_text()
    with pytest.raises(DiffosegError, match="Leave out --steps"):
        diffoseg.evaluate(tmp_path / "out/runs/unet", tmp_path / "data", out=tmp_path, steps=4)
