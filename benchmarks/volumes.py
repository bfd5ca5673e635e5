"""Volumes: whether samples spread as the raters do.

    python benchmarks/volumes.py OUT [--dims 2|3] [--iterations I]

It trains on 3-D phantoms with three classes and four synthetic raters.
"""

import argparse
from pathlib import Path

import numpy as np

import diffoseg
from diffoseg.data import write_phantoms
from diffoseg.data.cohort import open_data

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--dims", type=int, default=2)
    parser.add_argument("--iterations", type=int, default=600)
    arguments = parser.parse_args()
    spread(arguments.out, arguments.dims, arguments.iterations)


if __name__ == "__main__":
    main()
