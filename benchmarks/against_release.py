"""Sampling and training time on LIDC, as a multiple of an earlier commit's.

    python benchmarks/against_release.py COMMIT LIDC_SLICES [--rounds 3]

The two versions take turns, each in a process of its own, and use only public names.
"""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PATIENTS, SLICES, ITERATIONS = 12, 100, 60


def measure(data: Path) -> dict[str, float]:
    """Median milliseconds, with whichever diffoseg is first on the path."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import diffoseg

    logging.getLogger("diffoseg").setLevel(logging.ERROR)
    cases, model = diffoseg.data.MultiRaterDataset(data), diffoseg.load("lidc", device="cpu")
    images = torch.stack([cases[index]["image"].as_tensor() for index in range(SLICES)])
    clock = []
    for _ in range(6):
        model.sample(images)
        clock.append(time.perf_counter())
    times = {"16 masks of a slice": 1000 * median_step(clock) / SLICES}

    clock = []
    register_optimizer_step_post_hook(lambda *_: clock.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as run:
        settings = {"iterations": 2 * ITERATIONS, "overrides": {"train.stage2_share": 0.5}}
        diffoseg.train(data, run, device="cpu", **settings)
    times["An iteration of Stage I"] = 1000 * median_step(clock[:ITERATIONS])
    times["An iteration of Stage II"] = 1000 * median_step(clock[ITERATIONS:])
    return times


def median_step(clock: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in pairwise(clock))


def in_process(source: Path, data: Path) -> dict[str, float]:
    command = [sys.executable, __file__, "-", str(data)]
    environment = os.environ | {"PYTHONPATH": str(source)}
    return json.loads(subprocess.check_output(command, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.commit == "-":
        return print(json.dumps(measure(options.data)))
    with tempfile.TemporaryDirectory() as scratch:
        earlier, data = Path(scratch, "earlier"), Path(scratch, "data")
        subprocess.run(["git", "clone", "--quiet", ROOT, earlier], check=True)
        subprocess.run(["git", "-C", earlier, "checkout", "--quiet", options.commit], check=True)
        data.mkdir()
        for patient in sorted(options.data.resolve().glob("LIDC-IDRI-*"))[:PATIENTS]:
            (data / patient.name).symlink_to(patient)
        rounds = [[in_process(at, data) for at in (earlier, ROOT)] for _ in range(options.rounds)]
    for name in rounds[0][0]:
        then, now = (statistics.median(pair[side][name] for pair in rounds) for side in (0, 1))
        ratios = sorted(pair[1][name] / pair[0][name] for pair in rounds)
        print(
            f"{name}: {now:.1f} ms against {then:.1f} ms, "
            f"ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
