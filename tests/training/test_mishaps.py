"""Real kills, signals and refused writes lose nothing."""

import json
import multiprocessing
import random
import shutil
import signal
import sys
from functools import partial

import pytest
import torch
from click.testing import CliRunner

import diffoseg
from diffoseg.cli.main import cli
from diffoseg.data import write_phantoms

if sys.platform == "win32":
    pytest.skip("needs POSIX signals", allow_module_level=True)

from tests.victim import PHASES, Victim, fill_disk

KILLS = 10
SETTINGS = ("train.batch_size=2", "train.stage2_share=0.5", "network.width=4")
EVERY_ITERATION = "--set=train.checkpoint_seconds=0"


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    data = write_phantoms(tmp_path_factory.mktemp("data"), cases=3, shape=(16, 16))
    return [data, "--iterations=8", "--device=cpu", *(f"--set={each}" for each in SETTINGS)]


@pytest.fixture(scope="module")
def whole(command, tmp_path_factory):
    """An uninterrupted run's folder, and the number of lines that each phase took."""
    run = tmp_path_factory.mktemp("whole")
    victim = Victim([*command, "--out", run, EVERY_ITERATION], phase="none")
    assert victim.wait() == 0, victim.messages
    return run, victim.lines


def outcome(run):
    """All that must not depend on an interruption, the weights aside."""
    record = json.loads((run / "configs/diffoseg.json").read_text())
    stages = [[str(stage["stage"]), str(stage["iterations"])] for stage in record["stages"]]
    rows = [row.split(",")[:2] for row in (run / "curve.csv").read_text().splitlines()]
    files = {path.relative_to(run) for path in run.rglob("*") if "tfevents" not in path.name}
    return stages, [row for row in rows if row in stages], files


def assert_same_weights(run, other):
    ours, theirs = (torch.load(r / "models/model.pt", weights_only=True) for r in (run, other))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def train(*words):
    """In this process, for the commands to which nothing happens."""
    return CliRunner().invoke(cli, ["train", *map(str, words)], catch_exceptions=False)


def resume(command, run, whole):
    """Resume `run`, check that it ends as the uninterrupted one, and return what it said."""
    resumed = train(*command, "--out", run, "--resume")
    assert resumed.exit_code == 0, resumed.stderr
    assert_same_weights(run, whole[0])
    assert outcome(run) == outcome(whole[0])
    return resumed.stderr


@pytest.mark.parametrize("number", range(KILLS), ids=lambda n: f"{PHASES[n % len(PHASES)]}-{n}")
def test_a_run_killed_at_a_random_moment_resumes_to_the_same_weights(
    command, whole, tmp_path, number
):
    phase = PHASES[number % len(PHASES)]
    line = random.Random(number).randint(1, whole[1][phase])
    victim = Victim([*command, "--out", tmp_path, EVERY_ITERATION], phase, line)
    assert victim.wait() == -signal.SIGKILL
    had_checkpoint = any(tmp_path.glob("training/checkpoint*"))
    assert ("Resuming stage" in resume(command, tmp_path, whole)) == had_checkpoint


@pytest.mark.parametrize(
    ("number", "phase", "status"), [(signal.SIGINT, "stage 1", 1), (signal.SIGTERM, "stage 2", 143)]
)
def test_a_signal_saves_the_iteration_under_way(command, whole, tmp_path, number, phase, status):
    victim = Victim([*command, "--out", tmp_path], phase, 1, partial(signal.raise_signal, number))
    assert victim.wait() == status
    assert "Stopped and saved" in victim.messages
    assert f"Resuming {phase} after iteration 1." in resume(command, tmp_path, whole)


def test_a_signal_does_not_cut_a_stages_last_checkpoint_short(command, whole, tmp_path):
    terminate = partial(signal.raise_signal, signal.SIGTERM)
    assert Victim([*command, "--out", tmp_path], "saving", 1, terminate).wait() == 143
    assert "Resuming stage 1 after iteration 4." in resume(command, tmp_path, whole)


def test_a_full_disk_keeps_the_last_checkpoint_and_model_and_says_so(command, whole, tmp_path):
    victim = Victim([*command, "--out", tmp_path], "stage 2", 1, fill_disk)
    assert victim.wait() == 2
    for words in ("The last good one is kept", "the model could not be written", "--resume"):
        assert words in victim.messages
    assert "Traceback" not in victim.messages
    assert diffoseg.load(tmp_path).raters == []
    assert "Resuming stage 1 after iteration 4." in resume(command, tmp_path, whole)


def test_a_second_process_is_turned_away_and_harms_nothing(command, whole, tmp_path):
    go_on = multiprocessing.get_context("forkserver").Event()
    first = Victim([*command, "--out", tmp_path], "stage 2", 1, go_on.wait)
    try:
        first.wait_for_mishap()
        for flag in ("--resume", "--force"):
            second = train(*command, "--out", tmp_path, flag)
            assert second.exit_code == 2
            assert "another diffoseg command is writing" in second.stderr
    finally:
        go_on.set()
    assert first.wait() == 0
    assert_same_weights(tmp_path, whole[0])


def test_resume_does_not_pass_off_the_model_that_a_killed_run_was_to_replace(
    command, whole, tmp_path
):
    run = shutil.copytree(whole[0], tmp_path / "run")
    assert Victim([*command, "--out", run, "--force"], "stage 1", 1).wait() == -signal.SIGKILL
    resumed = train(*command, "--out", run, "--resume")
    assert resumed.exit_code == 2
    assert "holds the earlier model" in resumed.stderr
    assert_same_weights(run, whole[0])
    assert train(*command, "--out", run, "--force").exit_code == 0
    assert "already finished" in resume(command, run, whole)
