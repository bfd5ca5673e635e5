"""The time of sampling and of a training iteration, as a ratio to that of another commit.

    python benchmarks/against_release.py COMMIT LIDC-IDRI-slices

Each commit runs in a process of its own. They take turns after every step, so that a machine whose
speed drifts slows both alike.
"""

import argparse
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PATIENTS, SLICES, STEPS = 12, 10, 100


def work(data: Path) -> None:
    """Print the name and seconds of each step, with whichever diffoseg is first on the path."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import diffoseg

    logging.getLogger("diffoseg").setLevel(logging.ERROR)
    started = time.perf_counter()

    def end_turn(name: str, count: int = 1) -> None:
        nonlocal started
        print(name, (time.perf_counter() - started) / count, sep="\t", flush=True)
        input()
        started = time.perf_counter()

    cases, model = diffoseg.data.MultiRaterDataset(data), diffoseg.load("lidc", device="cpu")
    images = torch.stack([cases[index]["image"].as_tensor() for index in range(10 * SLICES)])
    for batch in images.split(SLICES) * (STEPS // 10):
        model.sample(batch)
        end_turn("16 masks of a slice", SLICES)

    stages = iter(["I"] * STEPS + ["II"] * STEPS)
    register_optimizer_step_post_hook(lambda *_: end_turn(f"An iteration of Stage {next(stages)}"))
    with tempfile.TemporaryDirectory() as run:
        settings = {"iterations": 2 * STEPS, "overrides": {"train.stage2_share": 0.5}}
        diffoseg.train(data, run, device="cpu", **settings)


def in_turns(sources: list[Path], data: Path) -> list[dict[str, list[float]]]:
    times = [defaultdict(list) for _ in sources]
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command, workers = [sys.executable, __file__, "-", str(data)], []
        for source in sources:
            environment = os.environ | {"PYTHONPATH": str(source)}
            workers.append(stack.enter_context(subprocess.Popen(command, env=environment, **pipes)))
            workers[-1].stdout.readline()
        for _ in range(3 * STEPS - 1):
            for worker, own in zip(workers, times, strict=True):
                print(file=worker.stdin, flush=True)
                name, seconds = worker.stdout.readline().split("\t")
                own[name].append(1000 * float(seconds))
        for worker in workers:
            worker.communicate("\n")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("data", type=Path)
    options = parser.parse_args()
    if options.commit == "-":
        return work(options.data)
    with tempfile.TemporaryDirectory() as scratch:
        earlier, data = Path(scratch, "earlier"), Path(scratch, "data")
        subprocess.run(["git", "clone", "--quiet", ROOT, earlier], check=True)
        subprocess.run(["git", "-C", earlier, "checkout", "--quiet", options.commit], check=True)
        data.mkdir()
        for patient in sorted(options.data.resolve().glob("LIDC-IDRI-*"))[:PATIENTS]:
            (data / patient.name).symlink_to(patient)
        then, now = in_turns([earlier, ROOT], data)
    for name in now:
        ratios = [new / old for new, old in zip(now[name], then[name], strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4)
        print(
            f"{name}: {statistics.median(now[name]):.1f} ms against "
            f"{statistics.median(then[name]):.1f} ms, median ratio {middle:.2f} "
            f"(quartiles {low:.2f} and {high:.2f})"
        )


if __name__ == "__main__":
    main()
