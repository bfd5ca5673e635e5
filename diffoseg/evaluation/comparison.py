"""Scored runs of the same cases, compared in pairs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from diffoseg.evaluation.measures import (
    LEAK_NOTES,
    MEASURES,
    NO,
    OF_SETS,
    POSSIBLE,
    Estimate,
    measure_named,
)
from diffoseg.evaluation.runs import Run, check_comparable, joined_patients, unlike_measures
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT, Bootstrap, few_patients
from diffoseg.evaluation.subgroups import joined_attributes, split_scores, splittable
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.problems import some

Comparison = dict[str, Any]

NO_DIFFERENCE = "no detectable difference"
UNEQUAL_COUNTS = "no verdict: the sample counts differ"
BEST, TIED = "best", "tied"
_HEADLINE = ("ged", "soft_dice", "hm_iou", "dice", "rater_dice")


def paired_comparison(runs: dict[str, Run], measures: Sequence[str] | None) -> Comparison:
    """Each later run against the first. The warnings are logged too."""
    (baseline, first), *others = runs.items()
    for _, other in others:
        check_comparable(first, other, ("convention", "labels"))
        _check_same_cases(first, other)
    names, warnings = _chosen(list(runs.values()), measures)
    columns = [(label, n) for label, run in runs.items() for n in names if n in run.values]
    place = {column: index for index, column in enumerate(columns)}
    values = np.stack([runs[label].values[name] for label, name in columns], axis=1)
    patient_of = joined_patients(run.patients for run in runs.values())
    patients = [patient_of[case] for case in first.cases]
    for label, run in runs.items():
        # A run that took one patient for several was split, and checked for leaks, on wrong ids.
        if run.leakage == NO and len(set(run.patients.values())) > len(set(patients)):
            runs = runs | {label: replace(run, leakage=POSSIBLE)}
    first = runs[baseline]
    bootstrap = Bootstrap(patients, values[..., 0], values[..., 1])
    rows: dict[str, dict[str, Any]] = {}
    for label, run in runs.items():
        own = {name: place[label, name] for name in names if name in run.values}
        differences = {}
        for name in own if label != baseline else ():
            if name in first.values:
                difference = bootstrap.difference(own[name], place[baseline, name])
                differences[name] = _judged(difference, name, {baseline: first, label: run})
        rows[label] = {
            "name": label,
            "files": [str(file) for file in run.files],
            "samples": run.samples,
            "leakage": run.leakage,
            "metrics": {name: bootstrap.estimate(column) for name, column in own.items()},
            "differences": differences,
            "standing": {},
        }
    # A model that has seen the answers is never the best, unless all have.
    ranked = {label: run for label, run in runs.items() if run.leakage not in LEAK_NOTES} or runs
    for name in names if len(runs) > 1 else ():
        scored = {label: place[label, name] for label in ranked if (label, name) in place}
        if scored and not _counts_matter([runs[label] for label in scored], name):
            for label, standing in _standings(bootstrap, scored, name).items():
                rows[label]["standing"][name] = standing
    attributes, conflicts = joined_attributes(run.attributes for run in runs.values())
    ways = {name: [own.get(case, "") for case in first.cases] for name, own in attributes.items()}
    kept, skipped = splittable(ways)
    for label, run in runs.items():
        scores = {name: run.values[name] for name in names if name in run.values}
        paired = [n for n in scores if n in first.values and not _counts_matter([first, run], n)]
        against = {name: first.values[name] for name in paired if label != baseline}
        rows[label]["groups"] = {
            n: split_scores(patients, ways[n], scores, against) for n in kept if scores
        }
    warnings = [*_warnings(runs, len(set(patients))), *warnings, *conflicts, *skipped]
    for warning in warnings:
        log.warning(warning)
    return {
        "cases": len(patients),
        "patients": len(set(patients)),
        "convention": first.convention,
        "sampling": first.sampling,
        "measures": names,
        "warnings": warnings,
        "runs": list(rows.values()),
    }


def _check_same_cases(first: Run, other: Run) -> None:
    lone = [
        f"{len(only)} only in {run.files[0]} ({some(only, 3)})"
        for run, rest in ((first, other), (other, first))
        if (only := [case for case in run.cases if case not in rest.cases])
    ]
    if lone:
        raise DiffosegError(
            f"the runs have different cases: {' and '.join(lone)}.",
            "Score both on the same split. To pool folds, pass the folder that holds them.",
        )


def _warnings(runs: dict[str, Run], patients: int) -> list[str]:
    whose: dict[str, list[str]] = {}
    for label, run in runs.items():
        for warning in run.warnings:
            whose.setdefault(warning, []).append(label)
    warnings = [f"{', '.join(labels)}: {warning}" for warning, labels in whose.items()]
    counts = [len(set(run.patients.values())) for run in runs.values()]
    if max(counts) > patients:
        warnings.append(
            "The runs give the cases to different patients. Cases that any run gives to one "
            f"patient count as one, which leaves {patients}."
        )
        warnings += few_patients(patients) if min(counts) > patients else []
    if len({run.samples for run in runs.values()}) > 1:
        warnings.append("The runs' sample counts differ, and GED falls with more samples.")
    if len(runs) > 1 and patients < FEWEST_FOR_VERDICT:
        warnings.append(f"No difference is detectable with under {FEWEST_FOR_VERDICT} patients.")
    return warnings


def _chosen(runs: list[Run], measures: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """The measures to compare, and what to say of those that were defined otherwise."""
    known = list(dict.fromkeys(name for run in runs for name in run.values))
    unlike, warnings = unlike_measures(runs), []
    if measures:
        names = list(dict.fromkeys([measures] if isinstance(measures, str) else measures))
    else:
        wanted = [*_HEADLINE, *["ged_unbiased"] * _counts_matter(runs, "ged")]
        names = [name for name in wanted if name in known] or known
        if left_out := [name for name in names if name in unlike]:
            names = [name for name in names if name not in unlike]
            earlier = next(run for run in runs if left_out[0] in run.outdated)
            warnings.append(
                f"Left out: {some(left_out)}. {earlier.files[0]} is from a release with another "
                "definition. Score that run again to compare it."
            )
    for name in names:
        _check_measure(runs, name, known, unlike)
    if outdated := [name for name in names if any(name in run.outdated for run in runs)]:
        warnings.append(
            f"Defined as in the release that scored these runs, and not as today: {some(outdated)}."
        )
    return names, warnings


def _check_measure(runs: list[Run], name: str, known: list[str], unlike: list[str]) -> None:
    if name not in known:
        why = ""
        if name in MEASURES:
            why = ": no case defines it, or it has no better direction"
            why += ", or the pooled runs define it differently" * any(r.files[1:] for r in runs)
        cause = f"these runs cannot be compared by {name!r}{why}."
        raise DiffosegError(cause, suggest(name, known))
    if name in unlike:
        raise DiffosegError(
            f"is from a release that defined {name!r} differently from the other runs.",
            "Run `diffoseg evaluate` or `diffoseg score` again for it, or leave that measure out.",
            next(run for run in runs if name in run.outdated).files[0],
        )
    unit = measure_named(name).unit
    settings = ("unit", "tolerance") if unit == "tolerance" else ("unit",)
    for other in runs[1:] if unit else ():
        check_comparable(runs[0], other, settings)


def _counts_matter(runs: Sequence[Run], measure: str) -> bool:
    """More samples of one model score better as a set. But a lone mask is all that a tool has."""
    counts = {run.samples for run in runs} - {1}
    return len(counts) > 1 and measure in OF_SETS and not OF_SETS[measure].draws


def _standings(bootstrap: Bootstrap, columns: dict[str, int], measure: str) -> dict[str, str]:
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


def _judged(difference: Estimate, measure: str, pair: dict[str, Run]) -> Estimate:
    """`pair` holds the baseline, and then the run."""
    if _counts_matter(list(pair.values()), measure):
        return {**difference, "detectable": False, "verdict": UNEQUAL_COUNTS}
    if not difference["detectable"]:
        return {**difference, "verdict": NO_DIFFERENCE}
    (baseline, run), better = pair, measure_named(measure).better
    leads = run if (difference["mean"] > 0) == (better != "lower") else baseline
    verdict = f"{leads} is {'better' if better else 'higher'}"
    if note := LEAK_NOTES.get(pair[leads].leakage):
        verdict += f", but was {note}"
    return {**difference, "verdict": verdict}
