"""What share of the readers' real disagreement lies in the fifth of cases that triage ranks first.

    python benchmarks/triage.py MODEL DATA [--split val] [--every N]

Real disagreement is the mean over pairs of readers, of 1 - IoU or of the pixels that differ.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np

import diffoseg
from diffoseg.commands.triage import expected_disagreement
from diffoseg.data.opening import open_data
from diffoseg.evaluation.measures import Estimate, shown
from diffoseg.evaluation.statistics import interval, resamples
from diffoseg.utils.console import progress
from diffoseg.utils.defaults import NUM_SAMPLES
from diffoseg.utils.tables import as_markdown

TOP = 0.2


def resampled_estimates(
    patients: Sequence[str], statistics: Callable[[np.ndarray], Sequence[float]]
) -> list[Estimate]:
    """For figures that are not means. `statistics` takes how often each case is in a resample."""
    names, owner = np.unique(np.asarray(patients), return_inverse=True)
    resampled = np.array(
        [statistics(row[owner]) for drawn in resamples(len(names)) for row in drawn]
    )
    whole = statistics(np.ones(len(owner), int))
    return [interval(*pair, len(names)) for pair in zip(whole, resampled.T, strict=True)]


def real_disagreement(masks: list[np.ndarray]) -> tuple[float, float]:
    pairs = [(np.sum(a != b), np.sum((a | b) > 0)) for a, b in combinations(masks, 2)]
    differing, marked = np.transpose(pairs)
    return np.mean(differing / np.maximum(marked, 1)), differing.mean()


def top_share(score: np.ndarray, real: np.ndarray, weights: np.ndarray) -> float:
    """`weights` counts each case's copies in a resample. Tied cases are taken in equal parts."""
    _, tie = np.unique(-score, return_inverse=True)
    cases, found = (np.r_[0, np.bincount(tie, each).cumsum()] for each in (weights, weights * real))
    return np.interp(TOP * cases[-1], cases, found) / found[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--split", default="val")
    parser.add_argument("--every", type=int, default=1, help="take every Nth case")
    arguments = parser.parse_args()
    model = diffoseg.load(arguments.model)
    entries = open_data(arguments.data, real_only=True).select(arguments.split)[:: arguments.every]
    started, values = time.process_time(), []
    for entry in progress(entries, "Triage"):
        case = entry.load()
        found = expected_disagreement(model, case, num_samples=NUM_SAMPLES)
        real = real_disagreement(list(case.masks.values()))
        values.append((*real, found.relative, found.pixels, found.size))
    seconds = time.process_time() - started
    real_relative, real_pixels, relative, pixels, size = np.transpose(values)
    patients = [entry.patient for entry in entries]

    def column(real: np.ndarray, own: np.ndarray) -> list[str]:
        orders = (relative, pixels, np.zeros_like(size), size, -size, real, own)

        def shares(weights: np.ndarray) -> list[float]:
            *each, ours = (top_share(order, real, weights) for order in orders)
            return [*each, *(ours - baseline for baseline in each[2:5])]

        return [shown(estimate) for estimate in resampled_estimates(patients, shares)]

    baselines = ["random order", "largest first", "smallest first"]
    names = ["Triage by relative", "Triage by pixels", *map(str.capitalize, baselines)]
    names += ["Best possible", *(f"Matching triage minus {name}" for name in baselines)]
    rows = zip(names, column(real_relative, relative), column(real_pixels, pixels), strict=True)
    print(f"{len(entries)} cases of {len(set(patients))} patients, {seconds:.0f} s of CPU.\n")
    print(as_markdown([("Order", "Share of 1 - IoU", "Share of pixels"), *rows]))
    print(f"Mean 1 - IoU: {relative.mean():.3f} expected, {real_relative.mean():.3f} real.")
    print(f"Mean disputed pixels: {pixels.mean():.1f} expected, {real_pixels.mean():.1f} real.")


if __name__ == "__main__":
    main()
