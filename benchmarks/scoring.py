"""Speed and memory of scoring, on synthetic masks.

    python benchmarks/scoring.py [speed] [cases] [volume]

Each measurement runs in a fresh process, so that peak memory is its own. `volume` takes minutes.
"""

import argparse
import logging
import multiprocessing
import resource
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import diffoseg
from diffoseg.io.geometry import Geometry
from diffoseg.io.writing import write_mask, write_volume
from diffoseg.utils.console import log

RATERS = 4


def blob(random: np.random.Generator, shape: tuple[int, ...], radius: float) -> np.ndarray:
    """An ellipsoid near the centre. `radius` is a share of each side."""
    axes = np.ix_(*(np.linspace(-0.5, 0.5, size, dtype=np.float32) for size in shape))
    reach = radius * random.uniform(0.85, 1.15)
    distance = sum((axis - random.uniform(-0.01, 0.01)) ** 2 for axis in axes)
    return np.less(distance, reach**2).view(np.uint8)


def usual_ged(samples: np.ndarray, raters: np.ndarray) -> float:
    """As papers compute it: one-hot arrays, broadcast over all pairs."""
    drawn, panel = (
        np.eye(2, dtype=bool)[masks.reshape(len(masks), -1)] for masks in (samples, raters)
    )

    def distance(a: np.ndarray, b: np.ndarray) -> float:
        shared, either = (op(a[:, None], b[None]).sum(2) for op in (np.logical_and, np.logical_or))
        return 1 - np.where(either > 0, shared / np.maximum(either, 1), 1)[..., 1:].mean()

    return 2 * distance(drawn, panel) - distance(drawn, drawn) - distance(panel, panel)


def speed() -> None:
    random, count = np.random.default_rng(0), 50 + RATERS
    kinds = {
        "nodules, uint8": np.stack([blob(random, (128, 128), 0.1) for _ in range(count)]),
        "noise, int64": random.integers(2, size=(count, 128, 128)),
    }
    for name, masks in kinds.items():
        samples, raters = masks[:50], masks[50:]
        ours, expected = best_time(diffoseg.metrics.ged, samples[None], raters[None], repeat=30)
        usual, found = best_time(usual_ged, samples, raters, repeat=3)
        np.testing.assert_allclose(found, expected, atol=1e-6)
        print(
            f"GED, 50 samples against {RATERS} raters at 128 x 128 ({name}): "
            f"{1000 * ours:.2f} ms against {1000 * usual:.0f} ms, {usual / ours:.0f} times faster"
        )


def best_time(function: Callable[..., Any], *arguments: Any, repeat: int) -> tuple[float, float]:
    value = float(function(*arguments))
    return min(timeit.repeat(lambda: function(*arguments), number=1, repeat=repeat)), value


def write_study(
    root: Path, cases: int, samples: int, shape: tuple[int, ...], radius: float
) -> None:
    random, geometry = np.random.default_rng(0), Geometry((1.0,) * len(shape), physical=True)
    for case in range(cases):
        data, masks = (root / kind / f"case{case}" for kind in ("data", "masks"))
        image = blob(random, shape, radius)[None] * np.int16(100)
        image.flat[0] = case
        write_volume(data / "image", image, geometry, np.int16)
        stems = [data / f"rater{i}" for i in range(RATERS)]
        for stem in stems + [masks / f"sample_{i:02d}" for i in range(samples)]:
            write_mask(stem, blob(random, shape, radius), geometry)


def score_study(root: Path) -> str:
    log.setLevel(logging.ERROR)
    score = diffoseg.score  # Imported before the clock starts.
    started = time.process_time()
    score(root / "masks", root / "data", out=root / "out")
    seconds = time.process_time() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gigabytes = peak * (1 if sys.platform == "darwin" else 1024) / 1e9
    return f"peak memory {gigabytes:.2f} GB, {seconds:.0f} s of processor time"


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def memory(cases: int, samples: int, shape: tuple[int, ...], radius: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        apart(write_study, Path(folder), cases, samples, shape, radius)
        size = " x ".join(map(str, shape[::-1]))
        print(f"score, {cases} x {samples} samples at {size}: {apart(score_study, Path(folder))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="any of speed, cases and volume; all by default")
    known = {"speed", "cases", "volume"}
    parts = set(parser.parse_args().parts) or known
    if parts - known:
        parser.error("choose from speed, cases and volume")
    if "speed" in parts:
        apart(speed)
    if "cases" in parts:
        memory(100, 16, (128, 128), 0.1)
        memory(1000, 16, (128, 128), 0.1)
    if "volume" in parts:
        memory(1, 50, (300, 512, 512), 0.3)
