"""Systems against each other, and scores against radiologists' judgements, with intervals."""

from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from scipy.stats import kendalltau

from diffoseg.evaluation.measures import Estimate
from diffoseg.evaluation.statistics import Bootstrap, few_patients, interval, resamples
from diffoseg.report_scoring.pairs import ERRORS, JUDGEMENTS, RATING, Pair
from diffoseg.utils.console import counted
from diffoseg.utils.errors import DiffosegError

# Fewer than elsewhere, since each takes a sort.
_RESAMPLES = 500
Row = Mapping[str, Any]
# Each measure's sign, such that higher is better.
COMPARED = {"score": 1, "errors": -1, "s_score": 1, "bleu": 1, "rouge_l": 1}


def systems_compared(
    pairs: Sequence[Pair], rows: Sequence[Row], measures: Sequence[str]
) -> tuple[dict[str, Any], list[str]]:
    """Each system's `metrics`, and `differences` from the first's, on the ids that all share."""
    own: dict[str, dict[Any, tuple[Pair, Row]]] = {pair.system: {} for pair in pairs}
    for number, (pair, row) in enumerate(zip(pairs, rows, strict=True)):
        if row["score"] is not None:
            own[pair.system][pair.id if pair.system else number] = pair, row
    first, *_ = own.values()
    shared = [key for key in first if all(key in each for each in own.values())]
    if not shared:
        if any(own.values()):
            raise DiffosegError(
                "no id is scored for every system.", "Give them the same references."
            )
        return {}, []
    warnings = few_patients(len(set(patients := [first[key][0].patient for key in shared])))
    if lone := len({key for each in own.values() for key in each}) - len(shared):
        warnings.append(f"The means leave out {counted(lone, 'id')} that some system lacks.")
    values = np.array(
        [[each[key][1][m] for each in own.values() for m in measures] for key in shared]
    )
    bootstrap, systems = Bootstrap(patients, values, np.ones_like(values)), {}
    for number, name in enumerate(own):
        columns = {measure: number * len(measures) + n for n, measure in enumerate(measures)}
        systems[name] = {
            "pairs": len(shared),
            "metrics": {measure: bootstrap.estimate(c) for measure, c in columns.items()},
            "differences": {
                m: bootstrap.difference(c, c % len(measures)) for m, c in columns.items() if number
            },
        }
    return systems, warnings


def judged(pairs: Sequence[Pair], kind: str) -> tuple[list[str], np.ndarray]:
    """Who gave this kind of judgement, and (pairs, radiologists) values with NaN for none."""
    names = list(
        dict.fromkeys(name for pair in pairs for own, name in pair.judgements if own == kind)
    )
    values = [[pair.judgements.get((kind, name), np.nan) for name in names] for pair in pairs]
    return names, np.array(values, float).reshape(len(pairs), len(names))


def mean_of(values: np.ndarray) -> np.ndarray:
    """Over the radiologists who judged each pair."""
    counts = (~np.isnan(values)).sum(1)
    return np.nansum(values, 1) / np.where(counts, counts, np.nan)


def agreement(pairs: Sequence[Pair], scores: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    """By kind of judgement: Kendall's tau of each of the `scores` with the radiologists' mean, and
    of each radiologist with the mean of the others. Higher `scores` are better."""
    patients, found = np.array([pair.patient for pair in pairs]), {}
    for kind in JUDGEMENTS:
        names, values = judged(pairs, kind)
        values = values * {RATING: 1, ERRORS: -1}[kind]
        mean = mean_of(values)
        others = (mean_of(np.delete(values, column, 1)) for column in range(len(names)))
        people = zip(names, values.T, others, strict=True)
        if names:
            found[kind] = {
                "pairs": int((~np.isnan(mean)).sum()),
                "measures": {n: tau(np.array(own), mean, patients) for n, own in scores.items()},
                "radiologists": {
                    n: tau(own, rest, patients) for n, own, rest in people if names[1:]
                },
            }
    return found


def tau(one: np.ndarray, other: np.ndarray, patients: np.ndarray) -> Estimate | None:
    """Kendall's tau-b. None where either side does not vary."""
    known = ~np.isnan(one + other)
    one, other = one[known], other[known]
    if len(one) < 2 or not (np.ptp(one) and np.ptp(other)):
        return None
    names, owner = np.unique(patients[known], return_inverse=True)
    drawn = (
        times[owner] for times in islice(chain.from_iterable(resamples(len(names))), _RESAMPLES)
    )
    again = [
        kendalltau(one.repeat(n), other.repeat(n), method="asymptotic")[0]
        if n.sum() > 2
        else np.nan
        for n in drawn
    ]
    count = len(names) if np.isfinite(again).any() else 1
    return interval(kendalltau(one, other)[0], np.array(again), count)
