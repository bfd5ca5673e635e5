"""`evaluate` in two real processes, which talk over the loopback interface."""

import os
import subprocess
import sys

import torch

import diffoseg
from diffoseg.data import write_phantoms

# One launch serves both calls, because starting the processes takes longest.
SCRIPT = """
import os, sys
from pathlib import Path
import diffoseg
from diffoseg.cli.main import cli

model, data, out = sys.argv[1:]
rank, sample, drawn, full = os.environ["RANK"], diffoseg.Model.sample_batch, [], False

def noting(self, batch, **options):
    if full and rank == "1":
        raise diffoseg.DiffosegError("process 1 is out of memory.")
    drawn.extend(item["id"] for item in batch.items)
    return sample(self, batch, **options)

diffoseg.Model.sample_batch = noting
words = ["evaluate", model, data, "--split", "all", "--samples", "4", "--device", "cpu"]
cli([*words, "--out", f"{out}/by{rank}"], standalone_mode=False)
Path(f"{out}/drawn{rank}").write_text(" ".join(drawn))
full = True
try:
    cli([*words, "--out", f"{out}/failed"])
except SystemExit as stop:
    Path(f"{out}/status{rank}").write_text(str(stop.code))
"""


def test_two_processes_give_one_process_scores_and_fail_together(trained, tmp_path):
    data = write_phantoms(tmp_path / "data", cases=19, shape=(32, 32), seed=1)
    (tmp_path / "script.py").write_text(SCRIPT)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    result = subprocess.run(
        [*launch, tmp_path / "script.py", trained.path, data, tmp_path],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        scores = diffoseg.evaluate(trained, data, out=tmp_path / "one", split="all", num_samples=4)
    finally:
        torch.set_num_threads(threads)
    for name in ("scores.json", "cases.csv", "report.html"):
        assert (tmp_path / "by0" / name).read_bytes() == (tmp_path / "one" / name).read_bytes()
    cases = scores["per_case"]["case"]
    assert [(tmp_path / f"drawn{r}").read_text().split() for r in "01"] == [cases[::2], cases[1::2]]
    assert (result.stdout.count("Report: "), result.stderr.count("Scoring 19 cases")) == (1, 2)

    assert [(tmp_path / f"status{rank}").read_text() for rank in "01"] == ["2", "2"]
    assert result.stderr.count("Error: process 1 is out of memory.") == 2
    assert not (tmp_path / "by1").exists()
    assert not (tmp_path / "failed").exists()
