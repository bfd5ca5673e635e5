"""What the scores say, in sentences: how good a model is, against what, and where it fails.

A sentence calls one thing better or worse than another only where `scores.json` has their paired
difference as `detectable`. Otherwise it gives the interval, and says that it settles nothing.
"""

import statistics
from collections.abc import Iterator

from diffoseg.evaluation.measures import LEAK_NOTES, MARKED_BY, Estimate, shown
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT
from diffoseg.report.headline import Scores, parts
from diffoseg.utils.console import counted

_MOST_GAPS = 2
# Less than the last digit that is printed.
_UNSEEN = 5e-4


def verdict(scores: Scores) -> str:
    """The one sentence to take away."""
    if leak := LEAK_NOTES.get(scores["leakage"]):
        return f"The model was {leak}, so these scores do not show how good it is."
    if scores["patients"] < FEWEST_FOR_VERDICT:
        count = counted(scores["patients"], "patient")
        return f"Scores on {count} cannot tell how good the model is."
    differences = scores["differences"]
    if (side := _side(differences["nothing"]["ged"])) >= 0:
        return (
            f"The model is {'worse' if side else 'not detectably better'} than predicting nothing."
        )
    if "between_raters" not in differences:
        return "The model is better than predicting nothing. No case has two raters to compare."
    return {
        1: "The model agrees with the raters at least as well as they agree with each other.",
        0: "The model's agreement with the raters is not detectably different from their own.",
        -1: "The model agrees with the raters less well than they agree with each other.",
    }[_side(differences["between_raters"]["dice"])]


def findings(scores: Scores) -> dict[str, list[str]]:
    """Sentences, by the question that they answer."""
    return {
        "How good is it?": list(_quality(scores)),
        "Against what?": list(_references(scores)),
        "Where does it fail?": list(_failures(scores)),
    }


def _quality(scores: Scores) -> Iterator[str]:
    dice, ged = (shown(scores["metrics"][name]) for name in ("dice", "ged"))
    one, count = "Its mask", scores["samples"]
    if count > 1:
        one = f"The consensus of its {count} samples"
    yield f"{one} has a Dice of {dice} with a rater's mask, where 1 is the same mask."
    yield f"Its GED, the distance from its set of masks to the raters', is {ged}. The best is 0."


def _references(scores: Scores) -> Iterator[str]:
    references, differences = scores["references"], scores["differences"]
    if raters := references.get("between_raters"):
        gap = differences["between_raters"]["dice"]
        said = _compared(gap, "higher", "lower")
        if _side(gap) > 0 and scores["samples"] > 1:
            said += " That is usual for a consensus, and does not make it more correct."
        own = raters["dice"]["mean"] + gap["mean"]
        if abs(own - scores["metrics"]["dice"]["mean"]) > _UNSEEN:
            said = f"On the cases that several raters read, the model has {own:.3f}. {said}"
        yield f"One rater has a Dice of {shown(raters['dice'])} with another. {said}"
    for row, name in (("majority", "The raters' majority vote"), ("nothing", "Predicting nothing")):
        said = _compared(differences[row]["ged"], "worse", "better")
        yield f"{name} has a GED of {shown(references[row]['ged'])}. {said}"


def _failures(scores: Scores) -> Iterator[str]:
    missed = scores["metrics"].get("missed")
    if missed and missed["mean"]:
        others = scores["references"].get("between_raters", {}).get("missed")
        also = f" Another rater misses {_percent(others)}." if others else ""
        one = "consensus" if scores["samples"] > 1 else "mask"
        yield f"Its {one} is empty for {_percent(missed)} of the raters' outlines.{also}"
    if len(named := {n: p for n, p in parts(scores).items() if "dice" in p["metrics"]}) > 1:
        name, part = min(named.items(), key=lambda item: item[1]["metrics"]["dice"]["mean"])
        others = part["references"].get("between_raters", {}).get("dice")
        also = f" There one rater has {shown(others)} with another." if others else ""
        dice = shown(part["metrics"]["dice"])
        yield f"In these cases its Dice is lowest for {name}: {dice}.{also}"
    gaps = {column: split["gap"].get("ged") for column, split in scores["groups"].items()}
    detectable = [column for column, gap in gaps.items() if _side(gap)]
    for column in sorted(detectable, key=lambda column: -gaps[column]["mean"])[:_MOST_GAPS]:
        worst, best = (_group(scores, column, gaps[column][end]) for end in ("highest", "lowest"))
        yield f"Its GED is worse {worst}, than {best}."
    cases = scores["per_case"]
    sums = zip(cases["total"]["ged"], cases["count"]["ged"], cases["case"], strict=True)
    geds = {case: total / count for total, count, case in sums if count}
    worst, median = max(geds, key=geds.__getitem__), statistics.median(geds.values())
    yield f"The worst case is {worst}, with a GED of {geds[worst]:.3f}. The median is {median:.3f}."


def _side(difference: Estimate | None) -> int:
    """1 or -1 if it is detectably above or below zero, and otherwise 0."""
    if difference is None or not difference["detectable"]:
        return 0
    return 1 if difference["mean"] > 0 else -1


def _compared(gap: Estimate, above: str, below: str) -> str:
    """`gap` is the model's score minus another."""
    if side := _side(gap):
        low, high = sorted(side * gap[end] for end in ("low", "high"))
        size = shown({**gap, "mean": abs(gap["mean"]), "low": low, "high": high})
        return f"The model's is {above if side > 0 else below} by {size}."
    if gap["low"] is None or gap["low"] > 0 or gap["high"] < 0:
        return f"The model differs by {gap['mean']:+.3f}, in too few patients to judge."
    return f"The model's difference, {shown(gap, sign='+')}, may be chance."


def _group(scores: Scores, column: str, value: str) -> str:
    ged = shown(scores["groups"][column]["values"][value]["metrics"]["ged"])
    if column == MARKED_BY:
        return f"where {counted(int(value), 'rater')} marked something, at {ged}"
    return f"where {column} is {value}, at {ged}"


def _percent(share: Estimate) -> str:
    bounds = "" if share["low"] is None else f" ({share['low']:.1%}, {share['high']:.1%})"
    return f"{share['mean']:.1%}{bounds}"
