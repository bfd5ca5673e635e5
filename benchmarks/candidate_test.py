"""How often `raters --candidate` gives each verdict, by simulation.

    python benchmarks/candidate_test.py [DATA ...]

Synthetic observers draw an ellipsoid on voxels of 2 x 1 x 1 mm. Its centre and radii are off at
random, by more in some patients than in others. The candidate's errors are scaled until its worst
measure is a known multiple of theirs. Studies are drawn from one population of such patients.

With data sets named, it prints those multiples for each real rater instead.
"""

import argparse
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import diffoseg
from diffoseg.agreement.candidate import (
    OUTSIDE,
    TESTED,
    UNKNOWN,
    WITHIN,
    disagreements,
    overall,
    verdicts,
)
from diffoseg.agreement.measures import DISTANCES, FAILED, PairTables
from diffoseg.metrics.packing import pack
from diffoseg.utils.defaults import MARGIN, TOLERANCE

OBSERVERS, POPULATION, STUDIES, SIZES = ("a", "b", "c"), 500, 4000, (6, 10, 20, 50)
SHAPE, SPACING, RADIUS = (24, 48, 96), (2.0, 1.0, 1.0), 12
# The lesion lies at 0, and the grid goes on along the last axis to leave room for an island.
AXES = np.ix_(*(np.arange(size) * step - 24 for size, step in zip(SHAPE, SPACING, strict=True)))
ISLAND = (12, 24, 24 + RADIUS + 30)
SIDES, MEASURES = ("metrics", "observers"), ("dice", *DISTANCES)


def patient(number: int, scale: float, islands: float, failures: float) -> np.ndarray:
    """(TESTED, 2) scores of the candidate and of the observers."""
    random = np.random.default_rng(number)
    errors = random.normal(size=(len(OBSERVERS) + 1, 3, 2)) * random.lognormal(0, 0.4)
    errors[-1] *= scale
    masks = np.zeros((len(errors), *SHAPE), bool)
    for mask, own in zip(masks, errors, strict=True):
        radii = RADIUS * np.exp(own[:, 1] / RADIUS)
        sides = zip(AXES, own[:, 0], radii, strict=True)
        mask[:] = sum(((axis - centre) / radius) ** 2 for axis, centre, radius in sides) < 1
    masks[-1][ISLAND] |= number < islands * POPULATION
    masks[-1] &= number >= failures * POPULATION
    scores = PairTables(pack(masks, 2), OBSERVERS, SPACING, TOLERANCE).scores()
    return np.array([[scores.mean(("candidate", side, name)) for side in SIDES] for name in TESTED])


def population(scale: float, islands: float = 0, failures: float = 0) -> np.ndarray:
    return np.stack([patient(number, scale, islands, failures) for number in range(POPULATION)])


def tested(scores: np.ndarray) -> dict[str, np.ndarray]:
    patients = [str(number) for number in range(len(scores))]
    failed = scores[:, TESTED.index(FAILED), 0] > 0
    return {
        name: disagreements(name, patients, scores[:, place], failed, TOLERANCE)
        for place, name in enumerate(TESTED)
    }


def population_at(multiple: float) -> np.ndarray:
    scale = 2 * multiple - 1
    while True:
        scores = population(scale)
        worst = max(np.divide(*tested(scores)[name].mean(0)) for name in MEASURES)
        if abs(worst - multiple) < 0.005:
            return scores
        scale *= (multiple / worst) ** 1.5


def print_row(title: str, scores: np.ndarray) -> None:
    random, cells = np.random.default_rng(0), []
    for size in SIZES:
        studies = random.integers(POPULATION, size=(STUDIES, size))
        found = Counter(overall(verdicts(tested(scores[own]), MARGIN)) for own in studies)
        cells.append(", ".join(f"{found[v] / STUDIES:.0%}" for v in (WITHIN, UNKNOWN, OUTSIDE)))
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def print_real_raters(data: Path) -> None:
    with TemporaryDirectory() as out:
        found = diffoseg.raters(data, out=out)
    (part,) = found["structures"].values()
    pairs = part["pairs"]
    for measure in MEASURES:
        multiples = []
        for rater, others in pairs.items():
            own = np.mean([pair[measure]["mean"] for pair in others.values()])
            theirs = np.mean(
                [pairs[a][b][measure]["mean"] for a in others for b in pairs[a] if b != rater]
            )
            multiples.append((1 - own) / (1 - theirs) if measure == "dice" else own / theirs)
        print(data.name, measure, np.sort(multiples).round(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="*")
    if named := parser.parse_args().data:
        for data in named:
            print_real_raters(data)
        return
    print(f"| The candidate | {' | '.join(f'{size} patients' for size in SIZES)} |")
    print_row("Errs as they do", population(1))
    for multiple in (1.25, 1 + MARGIN, 2):
        print_row(f"Disagrees {multiple:g} times as much", population_at(multiple))
    for share in (0.1, 1):
        print_row(f"Adds a voxel 30 mm away in {share:.0%}", population(1, islands=share))
    for share in (0.1, 0.5):
        print_row(f"Fails in {share:.0%}", population(1, failures=share))


if __name__ == "__main__":
    main()
