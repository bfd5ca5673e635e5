"""How often `raters --candidate` gives each verdict, by simulation.

    python benchmarks/candidate_test.py [DATA ...]

Synthetic observers draw balls whose radii and centres are off at random, by more in some patients
than in others. The candidate's errors are scaled so that its mean disagreement is a known multiple
of theirs. For each data set that is named, it prints that multiple for each real rater.
"""

import argparse
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.optimize import brentq

import diffoseg
from diffoseg.evaluation.candidate import OUTSIDE, UNKNOWN, WITHIN, verdict
from diffoseg.utils.defaults import MARGIN

OBSERVERS, STUDIES = 3, 4000


def disagreements(scale: float, shape: tuple[int, ...], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each patient's mean 1 - Dice of the candidate with the observers, and among them."""
    random = np.random.default_rng(seed)
    errors = random.normal(size=(*shape, OBSERVERS + 1, 4)) * random.lognormal(
        -3, 0.4, (*shape, 1, 1)
    )
    errors[..., 0, :] *= scale
    first, second = np.triu_indices(OBSERVERS + 1, 1)
    a, b = np.exp(errors[..., first, 0]), np.exp(errors[..., second, 0])
    d = np.linalg.norm(errors[..., first, 1:] - errors[..., second, 1:], axis=-1)
    d = d.clip(np.abs(a - b) + 1e-9, a + b)
    lens = (a + b - d) ** 2 * (d**2 + 2 * d * (a + b) - 3 * (a - b) ** 2) / (16 * d)
    apart = 1 - 2 * lens / (a**3 + b**3)
    return apart[..., :OBSERVERS].mean(-1), apart[..., OBSERVERS:].mean(-1)


def excess(scale: float, multiple: float) -> float:
    own, theirs = disagreements(scale, (200_000,), 0)
    return own.mean() / theirs.mean() - multiple


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="*")
    arguments = parser.parse_args()
    counts = (6, 10, 20, 50)
    print(f"| Disagreement | {' | '.join(f'{n} patients' for n in counts)} |")
    for multiple in (1, 1.25, 1 + MARGIN, 2):
        scale, cells = brentq(excess, 0.1, 10, (multiple,), xtol=1e-3), []
        for patients in counts:
            pairs = zip(*disagreements(scale, (STUDIES, patients), patients), strict=True)
            found = Counter(verdict(*pair, MARGIN) for pair in pairs)
            cells.append(", ".join(f"{found[v] / STUDIES:.1%}" for v in (WITHIN, UNKNOWN, OUTSIDE)))
        print(f"| {multiple:g} times | {' | '.join(cells)} |")
    for data in arguments.data:
        with TemporaryDirectory() as out:
            found = diffoseg.raters(data, out=out)
        pairs, multiples = found["pairwise_dice"], []
        for name, own in pairs.items():
            rest = [1 - pairs[a][b]["mean"] for a in own for b in pairs[a] if b != name]
            multiples.append(np.mean([1 - each["mean"] for each in own.values()]) / np.mean(rest))
        print(data.name, np.sort(multiples).round(2))


if __name__ == "__main__":
    main()
