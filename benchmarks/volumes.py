"""Volumes: whether samples spread as the raters do, and the memory that a whole CT takes.

    python benchmarks/volumes.py spread OUT [--dims 2|3] [--iterations I]
    python benchmarks/volumes.py memory OUT

`spread` trains on 3-D phantoms with three classes and four synthetic raters. `memory` then
predicts on a 512 x 512 x 300 volume with that model.
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import diffoseg
from diffoseg.data import write_phantoms
from diffoseg.data.cohort import open_data
from diffoseg.data.geometry import Geometry
from diffoseg.data.io.writing import write_volume
from diffoseg.data.phantoms import make_phantom

SHAPE, CLASSES, SAMPLES = (32, 32, 32), 3, 16


def ratio_with_interval(ours: np.ndarray, theirs: np.ndarray) -> str:
    resamples = np.random.default_rng(0).integers(len(ours), size=(2000, len(ours)))
    ratios = ours[resamples].mean(1) / theirs[resamples].mean(1)
    low, high = np.quantile(ratios, [0.025, 0.975])
    return f"{ours.mean() / theirs.mean():.2f} ({low:.2f} to {high:.2f})"


def spread(out: Path, dims: int, iterations: int) -> None:
    data = write_phantoms(out / "data", cases=100, shape=SHAPE, num_classes=CLASSES, force=True)
    overrides = {"input.spatial_dims": dims}
    model = diffoseg.train(
        data, out / "run", iterations=iterations, overrides=overrides, force=True
    )
    deviations = []
    for entry in open_data(data).select("test"):
        case = entry.load()
        samples = model.sample_case(case, num_samples=SAMPLES).numpy()
        areas = (samples > 0).sum((2, 3))
        raters = [np.count_nonzero(mask) for mask in case.masks.values()]
        # Variances add where slices are independent.
        independent = np.sqrt(areas.var(0, ddof=1).sum())
        deviations.append((areas.sum(1).std(ddof=1), independent, np.std(raters)))
    ours, independent, theirs = np.array(deviations).T
    print("Standard deviation of the volume, as a multiple of the raters':")
    print("  samples:", ratio_with_interval(ours, theirs))
    print("  the same slices, were they independent:", ratio_with_interval(independent, theirs))


def memory(out: Path) -> None:
    lesion = make_phantom(1000, shape=SHAPE, num_classes=CLASSES).image
    background = np.pad(lesion[:, :3], [(0, 0), (0, 297), (0, 480), (0, 480)], mode="symmetric")
    background[:, 134:166, 240:272, 240:272] = lesion
    scan = write_volume(out / "scan", background, Geometry((1.0,) * 3, physical=True), np.float32)
    del background
    command = ["predict", out / "run", scan, "--out", out / "masks", "--force"]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "diffoseg", *command], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"{SAMPLES} samples: {peak / 1e9:.2f} GB at most, {time.perf_counter() - start:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["spread", "memory"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--dims", type=int, default=2)
    parser.add_argument("--iterations", type=int, default=600)
    arguments = parser.parse_args()
    if arguments.measure == "spread":
        spread(arguments.out, arguments.dims, arguments.iterations)
    else:
        memory(arguments.out)


if __name__ == "__main__":
    main()
