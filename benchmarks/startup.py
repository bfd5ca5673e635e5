"""Start-up time and peak memory of `check` and `train` as a data set grows tenfold.

    python benchmarks/startup.py [--cases 200] [--side 128] [--cache-gb 0.005]

The data are synthetic phantoms. Each measurement runs in a fresh process, so that peak memory is
its own. The cache is small by default, so that both sizes are past it.
"""

import argparse
import logging
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import diffoseg
from diffoseg.data import write_phantoms
from diffoseg.utils.console import log

GROWTH = 10
# The fewest that give each of the two stages a step.
ITERATIONS = 2


def measure(command: str, data: Path, cache_gb: float) -> tuple[float, float]:
    """Seconds, not counting imports, and peak megabytes."""
    log.setLevel(logging.WARNING)
    run = getattr(diffoseg, command)
    started = time.perf_counter()
    if command == "check":
        run(data)
    else:
        out = data.with_name(f"{data.name}-run")
        run(data, out=out, iterations=ITERATIONS, overrides={"train.cache_gb": cache_gb})
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - started, peak / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=200, help="cases in the smaller data set")
    parser.add_argument("--side", type=int, default=128, help="rows and columns of each image")
    parser.add_argument("--cache-gb", type=float, default=0.005, help="train.cache_gb")
    arguments = parser.parse_args()
    sizes = (arguments.cases, GROWTH * arguments.cases)
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        folders = [
            write_phantoms(Path(scratch, str(cases)), cases=cases, shape=(arguments.side,) * 2)
            for cases in sizes
        ]
        print("| Command | Cases | Seconds | Peak MB |\n|---|---|---|---|")
        for command in ("check", "train"):
            results = []
            for cases, folder in zip(sizes, folders, strict=True):
                with ProcessPoolExecutor(1, mp_context=spawn) as pool:
                    seconds, peak = pool.submit(
                        measure, command, folder, arguments.cache_gb
                    ).result()
                results.append((seconds, peak))
                print(f"| `{command}` | {cases} | {seconds:.1f} | {peak:.0f} |", flush=True)
            time_ratio, memory_ratio = (
                large / small for small, large in zip(*results, strict=True)
            )
            print(f"| `{command}` | x {GROWTH} | x {time_ratio:.1f} | x {memory_ratio:.2f} |")


if __name__ == "__main__":
    main()
