"""Dice of one rater's mask drawn given another's, against copying the given mask or ignoring it.

    python benchmarks/fill.py MODEL DATA [--split val] [--every N]

The raters take turns at being given, one for each case. Two empty masks have Dice 1.
"""

import argparse
import time
from itertools import permutations

import numpy as np
import torch

import diffoseg
from diffoseg.data.case import Case
from diffoseg.data.opening import open_data
from diffoseg.evaluation.measures import shown
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.metrics.packing import Overlap, pack
from diffoseg.utils.console import progress
from diffoseg.utils.tables import as_markdown

WAYS = ("Given", "Copying", "Ignoring")


def dice_of_ways(model: diffoseg.Model, case: Case, given_by: str, rater: str) -> np.ndarray:
    given, truth = case.stack([given_by, rater], model.labels)
    drawn = model.segment_case(
        model.with_given(model.prepare(case), torch.from_numpy(given), given_by), rater=rater
    ).numpy()
    ignoring = model.segment_case(case, rater=rater).numpy()
    masks = pack(np.stack([drawn, given, ignoring, truth]), len(model.labels))
    return Overlap.of(masks[:3], masks[3:]).dice().mean((0, 2))


def row(patients: list[str], dice: np.ndarray) -> list[str]:
    bootstrap = Bootstrap(patients, dice, np.ones_like(dice))
    means = [shown(bootstrap.estimate(way)) for way in range(len(WAYS))]
    return means + [shown(bootstrap.difference(0, way), sign="+") for way in (1, 2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--split", default="val")
    parser.add_argument("--every", type=int, default=1, help="take every Nth case")
    arguments = parser.parse_args()
    model = diffoseg.load(arguments.model)
    entries = open_data(arguments.data, real_only=True).select(arguments.split)[:: arguments.every]
    started, results = time.process_time(), []
    for turn, entry in enumerate(progress(entries, "Filling")):
        case = entry.load()
        present = [rater for rater in model.raters if rater in case.masks]
        given = present[turn % len(present)]
        marked = bool(case.masks[given].any())
        for rater in present:
            if rater != given:
                dice = dice_of_ways(model, case, given, rater)
                results.append((entry.patient, given, rater, marked, dice))
    seconds = time.process_time() - started
    patients, givens, raters, marked, dice = map(np.array, zip(*results, strict=True))

    groups = {"All": np.full(len(dice), True), "Given marks": marked, "Given is empty": ~marked}
    for given, rater in permutations(model.raters, 2):
        groups[f"{given} to {rater}"] = (givens == given) & (raters == rater)
    rows = [["Pairs", *WAYS, "Given minus copying", "Given minus ignoring"]]
    rows += [[name, *row(patients[own], dice[own])] for name, own in groups.items() if own.any()]
    print(f"{len(entries)} cases of {len(set(patients))} patients, {seconds:.0f} s of CPU.\n")
    print(as_markdown(rows))


if __name__ == "__main__":
    main()
