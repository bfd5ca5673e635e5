"""Scores in each group of cases, the worst group, and the gap between it and the best."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from diffoseg.evaluation.measures import measure_named
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT, Bootstrap
from diffoseg.utils.groups import Groups, is_missing, is_same_value, why_no_groups
from diffoseg.utils.names import Spellings
from diffoseg.utils.problems import some

BLANK = "(blank)"
# (cases, 2) totals and counts, by measure.
Values = Mapping[str, np.ndarray]
# By attribute, each case's value.
ByCase = dict[str, dict[str, str]]


def splittable(attributes: Mapping[str, Sequence[str]]) -> tuple[list[str], list[str]]:
    """The attributes that make groups, and a warning about each of the others."""
    faults = {name: why_no_groups(values) for name, values in attributes.items()}
    warnings = [
        f"Scores are not split by {name}, which {why.cause}. {why.fix}"
        for name, why in faults.items()
        if why
    ]
    return [name for name, why in faults.items() if not why], warnings


def joined_attributes(runs: Iterable[ByCase]) -> tuple[ByCase, list[str]]:
    """What any of several scored runs knows, and a warning about what they differ in."""
    joined: ByCase = {}
    spellings, conflicts = Spellings("group"), dict[str, str]()
    for name, values in (item for run in runs for item in run.items()):
        known = joined.setdefault(name, {})
        for case, value in values.items():
            if not is_missing(value):
                value = spellings.first(value, within=name)
                if not is_same_value(known.setdefault(case, value), value):
                    conflicts.setdefault(name, f"{name} ({case}: {known[case]} and {value})")
    warning = (
        f"Scores are not split by {some([*conflicts.values()], 3)}: the runs give one case "
        "different values. Score them with the same data.attributes."
    )
    return {n: own for n, own in joined.items() if n not in conflicts}, [warning] * bool(conflicts)


def split_scores(
    patients: Sequence[str],
    attribute: Sequence[str],
    scores: Values,
    baseline: Values | None = None,
    *,
    binned: bool = True,
) -> dict[str, Any]:
    """`values` has each group's `metrics`, and their `differences` from those of a `baseline`.

    `gap` has, by measure, the highest group's minus the lowest's, and which of them is `worst`.
    Cases without a value are listed, but are no group to be the worst.
    """
    groups = Groups.of(attribute, binned=binned)
    names = np.array([groups.name_of(value) or BLANK for value in attribute])
    members = {n: inside for n in (*groups.names, BLANK) if (inside := names == n).any()}
    sums = {
        (run, measure, name): own * inside[:, None]
        for run, measured in enumerate([scores, baseline or {}])
        for measure, own in measured.items()
        for name, inside in members.items()
    }
    # One bootstrap for all groups, since a patient can have cases in several.
    bootstrap = Bootstrap(patients, *np.stack([*sums.values()]).T)
    place = {key: column for column, key in enumerate(sums) if bootstrap.patients[column]}
    found: dict[str, Any] = {}
    for name, inside in members.items():
        own = {m: place[0, m, name] for m in scores if (0, m, name) in place}
        found[name] = {
            "cases": int(inside.sum()),
            "patients": len(set(np.array(patients)[inside])),
            "metrics": {measure: bootstrap.estimate(column) for measure, column in own.items()},
        }
        if baseline:
            found[name]["differences"] = {
                measure: bootstrap.difference(column, place[1, measure, name])
                for measure, column in own.items()
                if (1, measure, name) in place
            }
    gaps = {}
    for measure in scores:
        own = {
            name: place[0, measure, name] for name in groups.names if (0, measure, name) in place
        }
        if len(own) > 1:
            lowest, *_, highest = sorted(own, key=lambda name: bootstrap.means[own[name]])
            gap = bootstrap.difference(own[highest], own[lowest], among=math.comb(len(own), 2))
            if min(bootstrap.patients[[own[highest], own[lowest]]]) < FEWEST_FOR_VERDICT:
                # So few patients are extreme by chance far more often than resampling shows.
                gap |= {"low": None, "high": None}
            worst = {"lower": highest, "higher": lowest, None: None}[measure_named(measure).better]
            gaps[measure] = {**gap, "highest": highest, "lowest": lowest, "worst": worst}
    return {"values": found, "gap": gaps}
