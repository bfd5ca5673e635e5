"""Paired differences between scored runs of the same cases."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffoseg.evaluation.measures import (
    DISTANCES,
    MEASURES,
    SURFACE_DICE,
    Estimate,
    measure_named,
)
from diffoseg.evaluation.runs import Run, check_comparable
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT, Bootstrap
from diffoseg.utils.errors import DiffosegError, suggest

NO_DIFFERENCE = "no detectable difference"
BEST, TIED = "best", "tied"
_HEADLINE = ("ged", "soft_dice", "hm_iou", "dice", "rater_dice")

Comparison = dict[str, Any]


def paired_comparison(runs: dict[str, Run], measures: Sequence[str] | None) -> Comparison:
    baseline, first = next(iter(runs.items()))
    names = _chosen(list(runs.values()), measures)
    columns = [(label, n) for label, run in runs.items() for n in names if n in run.values]
    place = {column: index for index, column in enumerate(columns)}
    values = np.stack([runs[label].values[name] for label, name in columns], axis=1)
    patients = [patient for patient, _ in first.cases.values()]
    bootstrap = Bootstrap(patients, values[..., 0], values[..., 1])
    rows: list[dict[str, Any]] = []
    for label, run in runs.items():
        own = {name: place[label, name] for name in names if name in run.values}
        differences = {
            name: _judged(
                bootstrap.difference(column, place[baseline, name]), name, label, baseline
            )
            for name, column in own.items()
            if label != baseline and name in first.values
        }
        rows.append(
            {
                "name": label,
                "files": [str(file) for file in run.files],
                "samples": run.samples,
                "metrics": {name: bootstrap.estimate(column) for name, column in own.items()},
                "differences": differences,
                "standing": {},
            }
        )
    for name in names if len(runs) > 1 else ():
        scored = {n: place[label, name] for n, label in enumerate(runs) if (label, name) in place}
        for number, standing in _standings(bootstrap, scored, name).items():
            rows[number]["standing"][name] = standing
    warnings = [f"{label}: {warning}" for label, run in runs.items() for warning in run.warnings]
    if len({run.samples for run in runs.values()}) > 1:
        warnings.append("The runs' sample counts differ, and GED falls with more samples.")
    if len(runs) > 1 and len(set(patients)) < FEWEST_FOR_VERDICT:
        warnings.append(f"No difference is detectable with under {FEWEST_FOR_VERDICT} patients.")
    return {
        "cases": len(patients),
        "patients": len(set(patients)),
        "convention": first.convention,
        "sampling": first.sampling,
        "measures": names,
        "warnings": warnings,
        "runs": rows,
    }


def _chosen(runs: list[Run], measures: Sequence[str] | None) -> list[str]:
    known = list(dict.fromkeys(name for run in runs for name in run.values))
    if not measures:
        return [name for name in _HEADLINE if name in known] or known
    names = list(dict.fromkeys([measures] if isinstance(measures, str) else measures))
    for name in names:
        if name not in known:
            why = ": no case defines it, or it has no better direction" if name in MEASURES else ""
            cause = f"these runs cannot be compared by {name!r}{why}."
            raise DiffosegError(cause, suggest(name, known))
        for other in runs[1:] if name in DISTANCES else ():
            settings = ("unit", "tolerance") if name in SURFACE_DICE else ("unit",)
            check_comparable(runs[0], other, settings)
    return names


def _standings(bootstrap: Bootstrap, columns: dict[int, int], measure: str) -> dict[int, str]:
    """The best runs, and those that do not detectably differ from them."""
    if (better := measure_named(measure).better) is None:
        return {}
    choose = min if better == "lower" else max
    best = choose(columns.values(), key=bootstrap.means.__getitem__)
    return {
        run: BEST if bootstrap.means[column] == bootstrap.means[best] else TIED
        for run, column in columns.items()
        if not bootstrap.difference(column, best)["detectable"]
    }


def _judged(difference: Estimate, measure: str, run: str, baseline: str) -> Estimate:
    better = measure_named(measure).better
    leads = run if (difference["mean"] > 0) == (better != "lower") else baseline
    verdict = f"{leads} is {'better' if better else 'higher'}"
    return {**difference, "verdict": verdict if difference["detectable"] else NO_DIFFERENCE}
