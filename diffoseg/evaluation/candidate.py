"""Whether a tool or a trainee is as near to the observers as they are to each other."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from diffoseg.evaluation.contour_agreement import MEASURES
from diffoseg.evaluation.score_table import ScoreTable
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT, Bootstrap

LEVEL = 0.05
WITHIN, OUTSIDE, UNKNOWN = "within", "outside", "cannot tell"


def verdict(candidate: np.ndarray, observers: np.ndarray, margin: float) -> str:
    """Two one-sided paired t-tests of candidate against (1 + margin) x observers.

    Args:
        candidate, observers: Each patient's mean disagreement with, and among, the observers.
    """
    excess = candidate - (1 + margin) * observers
    if len(excess) < FEWEST_FOR_VERDICT:
        return UNKNOWN
    reach = special.stdtrit(len(excess) - 1, 1 - LEVEL) * excess.std(ddof=1) / np.sqrt(len(excess))
    if excess.mean() + reach <= 0:
        return WITHIN
    return OUTSIDE if excess.mean() - reach > 0 else UNKNOWN


def judged(table: ScoreTable, structure: str, margin: float) -> dict[str, Any]:
    """The verdict on one structure, and each measure's paired difference."""
    result: dict[str, Any] = {"verdict": UNKNOWN, "patients": 0, "difference": {}}
    for name in MEASURES:
        keys = [
            ("structures", structure, "candidate", side, name) for side in ("metrics", "observers")
        ]
        if not all(key in table.columns for key in keys):
            continue
        totals, counts = table.values(keys)
        both = counts.all(1)
        if not both.any():
            continue
        patients = np.array(table.patients)[both].tolist()
        result["difference"][name] = Bootstrap(patients, totals[both], counts[both]).difference(
            0, 1
        )
        if name == "dice":
            candidate, observers = _by_patient(patients, 1 - totals[both]).T
            result["verdict"] = verdict(candidate, observers, margin)
            result["patients"] = len(candidate)
            result["disagreement_ratio"] = (
                float(candidate.mean() / observers.mean()) if observers.any() else None
            )
    return result


def _by_patient(patients: Sequence[str], values: np.ndarray) -> np.ndarray:
    owner = np.unique(patients, return_inverse=True)[1]
    return np.stack([values[owner == each].mean(0) for each in range(owner.max() + 1)])
