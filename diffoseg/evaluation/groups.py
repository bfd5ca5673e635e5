"""Scores split by a property of the cases, with the gap between the groups."""

import math
from typing import Any

import numpy as np

from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.evaluation.table import ScoreTable
from diffoseg.utils.names import natural

MARKED_BY = "marked_by"
# Beyond this a column is an id or a measurement, not a grouping.
MOST_GROUPS = 50
GROUPED = ("ged", "soft_dice", "hm_iou", "dice", "rater_dice", "surface_dice", "hd95", "brier")
_BLANK = "(blank)"


def split_scores(score_table: ScoreTable, measures: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The scores for each way of grouping the cases, and the columns with too many values."""
    measures = [name for name in GROUPED if name in measures]
    totals, counts = score_table.values([("metrics", name) for name in measures])
    splits, skipped = {}, []
    for column in dict.fromkeys(name for case in score_table.cases for name in case.groups):
        values = np.array([case.groups.get(column) or _BLANK for case in score_table.cases])
        names = sorted(set(values.tolist()), key=natural)
        if len(names) > MOST_GROUPS and column != MARKED_BY:
            skipped.append(column)
            continue
        members = {name: values == name for name in names}
        # One bootstrap for all groups, since a patient can have cases in several.
        bootstrap = Bootstrap(
            score_table.patients,
            *(np.hstack([t * m[:, None] for m in members.values()]) for t in (totals, counts)),
        )
        splits[column] = _split(bootstrap, members, np.array(score_table.patients), measures)
    return splits, skipped


def _split(
    bootstrap: Bootstrap, members: dict[str, np.ndarray], patients: np.ndarray, measures: list[str]
) -> dict[str, Any]:
    groups: dict[str, Any] = {
        name: {"cases": int(inside.sum()), "patients": len(set(patients[inside])), "metrics": {}}
        for name, inside in members.items()
    }
    gaps = {}
    for offset, measure in enumerate(measures):
        places = {name: i * len(measures) + offset for i, name in enumerate(members)}
        places = {name: place for name, place in places.items() if bootstrap.patients[place]}
        for name, place in places.items():
            groups[name]["metrics"][measure] = bootstrap.estimate(place)
        if len(places) > 1:
            lowest, *_, highest = sorted(places, key=lambda n: bootstrap.means[places[n]])
            gap = bootstrap.difference(
                places[highest], places[lowest], among=math.comb(len(places), 2)
            )
            gaps[measure] = {**gap, "highest": highest, "lowest": lowest}
    return {"values": groups, "gap": gaps}
