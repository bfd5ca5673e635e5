"""Resuming, within one process. test_mishaps.py has real kills."""

import csv
import errno
import os
import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import diffoseg
from diffoseg import DiffosegError
from diffoseg.data import write_phantoms
from diffoseg.training import trainer
from diffoseg.training.run_folder import RunFolder
from tests.training.handlers import before

OPTIONS = {
    "iterations": 10,
    "overrides": {"train.batch_size": 2, "train.checkpoint_seconds": 0, "train.stage2_share": 0.4},
    "device": "cpu",
}


class Killed(BaseException):
    pass


def kill():
    raise Killed


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("data"), cases=4, shape=(16, 16))


@pytest.fixture(scope="module")
def uninterrupted(data, tmp_path_factory):
    return diffoseg.train(data, tmp_path_factory.mktemp("whole"), **OPTIONS).network.state_dict()


def interrupted(data, out, stage, done, action=kill, raises=Killed):
    """Train until `action` strikes, as the iteration after `done` begins."""
    with pytest.raises(raises):
        diffoseg.train(data, out, handlers=[before(stage, done, action)], **OPTIONS)


def assert_resumes_to(expected, data, out, **options):
    weights = diffoseg.train(data, out, resume=True, **options).network.state_dict()
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("number", "raises"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_resume_needs_no_flags(data, uninterrupted, tmp_path, number, raises):
    interrupted(data, tmp_path, 1, 0, lambda: os.kill(os.getpid(), number), raises)
    assert_resumes_to(uninterrupted, data, tmp_path, device="cpu")


def test_a_damaged_checkpoint_gives_way_to_the_one_before(data, uninterrupted, tmp_path, caplog):
    interrupted(data, tmp_path, 1, 4)
    latest = tmp_path / "training/checkpoint.pt"
    content = bytearray(latest.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = b"\xff" * 4096
    latest.write_bytes(content)
    assert_resumes_to(uninterrupted, data, tmp_path, **OPTIONS)
    assert "the one before" in caplog.text


def test_checkpoints_that_are_all_damaged_are_named_and_left_alone(data, tmp_path):
    interrupted(data, tmp_path, 1, 3)
    for path in tmp_path.glob("training/checkpoint*"):
        path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(DiffosegError, match=r"(?s)checkpoint.*damaged or cut short.*--force"):
        diffoseg.train(data, tmp_path, resume=True)
    assert len(list(tmp_path.glob("training/checkpoint*"))) == 2


def test_a_disk_that_fills_while_a_model_is_written_leaves_the_earlier_one(data, tmp_path):
    def bundle():
        return {path: path.read_bytes() for path in tmp_path.glob("[cm]*/*")}

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    diffoseg.train(data, tmp_path, stage=1, **OPTIONS)
    earlier = bundle()
    with pytest.MonkeyPatch.context() as patch:
        # The card is written last, when all the rest is ready.
        patch.setattr("diffoseg.bundle.writing.write_text", full)
        with pytest.raises(DiffosegError, match=r"(?s)No space left.*--resume"):
            diffoseg.train(data, tmp_path, stage=2, **OPTIONS)
    assert bundle() == earlier
    assert diffoseg.train(data, tmp_path, stage=2, resume=True).raters


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch, caplog):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = RunFolder(tmp_path)
    assert folder.save({"number": 1})
    monkeypatch.setattr(os, "fsync", full)
    assert not folder.save({"number": 2})
    assert folder.load()["number"] == 1
    assert "No space left" in caplog.text


def test_an_unfinished_run_is_not_replaced_or_resumed_as_something_else(data, tmp_path):
    run = tmp_path / "run"
    interrupted(data, run, 1, 2)
    with pytest.raises(DiffosegError, match="--resume"):
        diffoseg.train(data, run, **OPTIONS)
    with pytest.raises(DiffosegError, match="seed=0, not 5"):
        diffoseg.train(data, run, resume=True, seed=5)
    other = write_phantoms(tmp_path / "other", cases=4, shape=(16, 16), seed=1)
    with pytest.raises(DiffosegError, match="same data"):
        diffoseg.train(other, run, resume=True)


def test_two_runs_cannot_share_a_folder(data, tmp_path):
    with (
        RunFolder(tmp_path).locked(),
        pytest.raises(DiffosegError, match="another diffoseg command"),
    ):
        diffoseg.train(data, tmp_path, **OPTIONS)


def assert_tensorboard_shows_the_curve(run):
    rows = list(csv.DictReader((run / "curve.csv").read_text().splitlines()))
    for stage in {row["stage"] for row in rows}:
        own = [row for row in rows if row["stage"] == stage]
        events = EventAccumulator(str(run / f"tensorboard/stage{stage}")).Reload()
        for name in ("loss", "validation_ged"):
            points = events.Scalars(name)
            assert [point.step for point in points] == [int(row["iteration"]) for row in own]
            expected = [float(row[name]) for row in own]
            assert [point.value for point in points] == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_tensorboard_shows_the_curve_once_after_a_resume_or_a_new_run(data, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_SECONDS_BETWEEN_REPORTS", (0, 0))
    interrupted(data, tmp_path, 1, 3)
    # Iteration 3 is reported, and will be run again.
    (tmp_path / "training/checkpoint.pt").unlink()
    diffoseg.train(data, tmp_path, resume=True)
    assert len((tmp_path / "curve.csv").read_text().splitlines()) == 11
    assert_tensorboard_shows_the_curve(tmp_path)
    diffoseg.train(data, tmp_path, stage=1, seed=1, force=True, **OPTIONS)
    assert_tensorboard_shows_the_curve(tmp_path)
    assert not any(tmp_path.glob("tensorboard/stage2/*"))
