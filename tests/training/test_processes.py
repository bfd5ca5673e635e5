"""Training under torchrun, with two real processes on the CPU."""

import json
import subprocess
import sys

import pytest

from diffoseg.data import write_phantoms

SCRIPT = """
import hashlib, json, os, runpy, signal, sys
from pathlib import Path

import diffoseg
from diffoseg.bundle import patients
from diffoseg.training import run
from ignite.engine import Events

data, folder, rank = sys.argv[1], Path(sys.argv[2]), os.environ["RANK"]
seen = {"steps": [], "losses": [], "writes": 0}
publish, stop_at = run.write_bundle, None

patients.COST = 4

def digest(tensors):
    return hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()

class Watcher:
    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_STARTED, self.before)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.after)

    def before(self, engine):
        if (engine.stage, engine.budget.done) == stop_at and rank == "1":
            signal.raise_signal(signal.SIGTERM)

    def after(self, engine):
        seen["steps"].append(digest(engine.network.parameters()))
        seen["losses"].append(float(engine.state.output[0]["loss"]))

def write(*arguments):
    seen["writes"] += 1
    publish(*arguments)

def train(name, **options):
    overrides = {"train.batch_size": 4, "network.width": 4, "input.position": "centre"}
    options["handlers"] = [Watcher()]
    model = diffoseg.train(data, folder / name, device="cpu", overrides=overrides, **options)
    return digest(model.network.state_dict().values())

run.write_bundle = write
seen["whole"] = train("whole", iterations=10)
train("timed", minutes=0.02)
stop_at = (1, 3)
try:
    train("stopped", iterations=10)
except SystemExit as stop:
    seen["exit"] = stop.code
stop_at = None
seen["resumed"] = train("stopped", resume=True)
try:
    train("whole", iterations=10)
except diffoseg.DiffosegError as error:
    seen["refusal"] = error.cause
(folder / f"{rank}.json").write_text(json.dumps(seen))

root = folder / "whole"
sys.argv[1:] = ["run", f"--config_file={root}/configs/multi_gpu_train.json", "--iterations=2"]
sys.argv += [f"--bundle_root={root}", f"--dataset_dir={data}", f"--output_dir={folder}/bundle"]
sys.argv += ["--device=cpu"]
runpy.run_module("monai.bundle", run_name="__main__", alter_sys=True)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    data = write_phantoms(folder / "data", cases=4, shape=(16, 16))
    (folder / "script.py").write_text(SCRIPT)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launcher, "--nproc-per-node", "2", folder / "script.py"]
    done = subprocess.run([*command, data, folder], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def ranks(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


def test_the_ranks_learn_from_different_patches_and_stay_in_step(ranks):
    main, other = ranks
    assert len(set(main["steps"])) > 10
    assert main["steps"] == other["steps"]
    assert main["losses"][0] != other["losses"][0]


def test_one_rank_writes_and_all_get_the_model(ranks):
    assert [rank["writes"] for rank in ranks] == [6, 0]
    assert ranks[0]["whole"] == ranks[1]["whole"]


def test_a_signal_to_one_rank_stops_both_and_resuming_loses_nothing(ranks):
    assert [rank["exit"] for rank in ranks] == [143, 143]
    assert ranks[0]["resumed"] == ranks[0]["whole"]


def test_the_main_process_refusal_reaches_every_rank(ranks):
    assert all("is there already" in rank["refusal"] for rank in ranks)


def test_a_bundles_multi_gpu_config_trains_one_model(folder):
    stages = json.loads((folder / "bundle/configs/diffoseg.json").read_text())["stages"]
    assert [stage["processes"] for stage in stages] == [2, 2]
