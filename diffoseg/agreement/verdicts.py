"""Whether a tool or a trainee is as near to the observers as they are to each other."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from diffoseg.agreement.measures import DISTANCES, FAILED, MEASURES
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT, Bootstrap
from diffoseg.evaluation.table import ScoreTable
from diffoseg.metrics.overlap import ratio

LEVEL = 0.05
TESTED = ("dice", *DISTANCES, FAILED)
WITHIN, OUTSIDE, UNKNOWN = "within", "outside", "cannot tell"


def disagreements(
    measure: str, patients: Sequence[str], values: np.ndarray, failed: np.ndarray, tolerance: float
) -> np.ndarray:
    """What is tested: (patients, 2) means of the candidate and of the observers.

    Args:
        values: (cases, 2) of the measure, NaN where it is undefined.
        failed: (cases,) where the candidate has failed.
    """
    kept = ~np.isnan(values).any(1)
    if measure in DISTANCES:
        # Failures have a test of their own, against the observers'. Those have no distance.
        kept &= ~failed
    names, owner = np.unique(np.asarray(patients)[kept], return_inverse=True)
    sums = np.zeros((len(names), 2))
    np.add.at(sums, owner, values[kept])
    means = sums / np.bincount(owner)[:, None]
    if measure in DISTANCES:
        # Or observers who agree to the voxel would rule out a distance that does not matter.
        return np.maximum(means, [0, tolerance])
    return 1 - means if measure == "dice" else means


def verdicts(tested: Mapping[str, np.ndarray], margin: float) -> dict[str, str]:
    """For each of TESTED, one-sided paired t-tests of candidate against (1 + margin) x observers.

    Any one measure can make a candidate outside, so those tests share the level among them.

    Args:
        tested: The `disagreements` of each measure that has any.
    """
    found = dict.fromkeys(TESTED, UNKNOWN)
    for measure, values in tested.items():
        excess = values[:, 0] - (1 + margin) * values[:, 1]
        if len(excess) < FEWEST_FOR_VERDICT:
            continue
        quantiles = special.stdtrit(len(excess) - 1, [1 - LEVEL, 1 - LEVEL / len(TESTED)])
        above, below = quantiles * excess.std(ddof=1) / np.sqrt(len(excess))
        if excess.mean() + above <= 0:
            found[measure] = WITHIN
        elif excess.mean() - below > 0:
            found[measure] = OUTSIDE
    return found


def overall(by_measure: Mapping[str, str]) -> str:
    found = set(by_measure.values())
    if OUTSIDE in found:
        return OUTSIDE
    return WITHIN if found == {WITHIN} else UNKNOWN


def judged(
    table: ScoreTable,
    structure: str,
    margin: float,
    tolerance: float,
    left_out: Collection[str],
    copied: Mapping[str, float],
) -> dict[str, Any]:
    """The verdict on one structure, where it failed, and each measure's paired difference.

    Args:
        copied: By case, the share of the observers whose outline the candidate's is a copy of.
    """
    values = {
        name: _both_sides(table, structure, name)
        for name in (*MEASURES, FAILED)
        if name not in left_out
    }
    patients, failed = np.array(table.patients), values[FAILED][:, 0] > 0
    shares = np.array([copied.get(case.id, 0) for case in table.cases])
    tested = {
        name: disagreements(
            name, table.patients, _without_copies(name, values[name], shares), failed, tolerance
        )
        for name in TESTED
        if name in values
    }
    differences = {}
    for name, own in values.items():
        if len(both := np.flatnonzero(~np.isnan(own).any(1))):
            bootstrap = Bootstrap(patients[both].tolist(), own[both], np.ones((len(both), 2)))
            differences[name] = bootstrap.difference(0, 1)
    by_measure = verdicts(tested, margin)
    candidate, observers = tested["dice"].sum(0)
    return {
        "verdict": overall(by_measure),
        "verdicts": by_measure,
        "patients": len(tested["dice"]),
        "patients_with_distances": len(tested.get("hausdorff", ())),
        "failed_patients": len(set(patients[failed])),
        "failed_cases": [table.cases[row].id for row in np.flatnonzero(failed)],
        "copied_cases": [case.id for case in table.cases if case.id in copied],
        "difference": differences,
        "disagreement_ratio": float(candidate / observers) if observers else None,
    }


def _without_copies(measure: str, values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The candidate's mean over the other observers: its match with the copied one flatters."""
    if measure == FAILED:
        return values
    best, others = float(measure == "dice"), np.where(shares < 1, 1 - shares, 1)
    return np.column_stack([best + (values[:, 0] - best) / others, values[:, 1]])


def _both_sides(table: ScoreTable, structure: str, measure: str) -> np.ndarray:
    """(cases, 2): the candidate's and the observers', NaN where either is undefined."""
    keys = [("structures", structure, "candidate", s, measure) for s in ("metrics", "observers")]
    if not all(key in table.columns for key in keys):
        return np.full((len(table.cases), 2), np.nan)
    return ratio(*table.values(keys), empty=np.nan)
