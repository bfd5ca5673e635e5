"""The tables and sentences of an inter-observer study, structure by structure."""

from collections.abc import Sequence

from diffoseg.agreement.candidate import OUTSIDE, UNKNOWN, WITHIN
from diffoseg.agreement.contours import MEASURES
from diffoseg.evaluation.measures import YES, shown
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT
from diffoseg.report.headline import Scores
from diffoseg.utils.console import counted

Rows = list[list[str]]

_VOLUMES = ("volume", "volume_bias")
_TESTED = {"dice": "Dice", "hd95": "HD95", "hausdorff": "Hausdorff", "failed": "failures"}
_DIGITS = {"hd95": 1, "hausdorff": 1, "added_path_length": 0, "volume": 0, "volume_bias": 2}


def _titles(content: Scores, names: Sequence[str]) -> list[str]:
    unit = content["unit"] or "n/a"
    titles = {
        "dice": "Dice",
        "surface_dice": f"Surface Dice at {content['tolerance']:g} {unit}",
        "hd95": f"HD95, {unit}",
        "hausdorff": f"Hausdorff, {unit}",
        "added_path_length": f"Added path, {unit}",
        "conformity_index": "Conformity index",
        "volume": f"Area, {unit}²" if content["spatial_dims"] == 2 else f"Volume, {unit}³",
        "volume_bias": "Volume bias",
    }
    return [titles[name] for name in names]


def _cells(estimates: Scores, names: Sequence[str], sign: str = "") -> list[str]:
    return [
        shown(estimates.get(name), _DIGITS.get(name, 3), "+" if name == "volume_bias" else sign)
        for name in names
    ]


def by_structure(content: Scores) -> Rows:
    rows = (
        [name, str(part["patients"]), *_cells(part["metrics"], MEASURES)]
        for name, part in content["structures"].items()
    )
    return [["Structure", "Patients", *_titles(content, MEASURES)], *rows]


def volume_biases(content: Scores) -> Rows:
    rows = (
        [
            name,
            *(_cells(part["by_rater"].get(r, {}), ["volume_bias"])[0] for r in content["raters"]),
        ]
        for name, part in content["structures"].items()
    )
    return [["Volume bias", *content["raters"]], *rows]


def by_observer(content: Scores, part: Scores) -> Rows:
    names, found = (*MEASURES, *_VOLUMES), part["by_rater"]
    rows = ([rater, *_cells(found[rater], names)] for rater in content["raters"] if rater in found)
    return [["Against the others", *_titles(content, names)], *rows]


def by_pair(content: Scores, part: Scores) -> Rows:
    names, raters = (*MEASURES, "volume_bias"), content["raters"]
    rows = (
        [f"{first} against {second}", *_cells(part["pairs"][first][second], names)]
        for place, first in enumerate(raters)
        for second in raters[place + 1 :]
        if second in part["pairs"].get(first, {})
    )
    return [["Pair", *_titles(content, names)], *rows]


def candidate_measures(content: Scores, part: Scores) -> Rows:
    own, name = part["candidate"], content["candidate"]["name"]
    rows = [
        (
            f"{name} against each observer",
            _cells(own.get("metrics", {}), (*MEASURES, "volume_bias")),
        ),
        ("The observers among themselves", [*_cells(own.get("observers", {}), MEASURES), ""]),
        ("Difference", [*_cells(own["difference"], MEASURES, "+"), ""]),
    ]
    return [
        ["", *_titles(content, (*MEASURES, "volume_bias"))],
        *([t, *cells] for t, cells in rows),
    ]


def verdicts(content: Scores) -> Rows:
    largest = _titles(content, ["hausdorff"])[0]
    titles = ["Its Dice", "Their Dice", f"Its {largest}", "Theirs"]
    rows = [["Structure", "Verdict", "Patients", "Failed in", *titles, "Why"]]
    for name, part in content["structures"].items():
        own = part["candidate"]
        figures = [
            _cells(own[side], [measure])[0]
            for measure in ("dice", "hausdorff")
            for side in ("metrics", "observers")
        ]
        counts = [str(own["patients"]), str(own["failed_patients"])]
        reason = _reason(own)
        if copied := own["copied_cases"]:
            reason += f", but in {counted(len(copied), 'case')} it is an observer's copy"
        rows.append([name, own["verdict"], *counts, *figures, reason])
    return rows


def _reason(own: Scores) -> str:
    def measures(verdict: str) -> str:
        return ", ".join(_TESTED[name] for name, its in own["verdicts"].items() if its == verdict)

    if own["verdict"] == WITHIN:
        return "under the margin in overlap and distance"
    if own["verdict"] == OUTSIDE:
        return f"over the margin in {measures(OUTSIDE)}"
    if own["patients"] < FEWEST_FOR_VERDICT:
        return f"needs {FEWEST_FOR_VERDICT} patients"
    if own["failed_patients"] and own["verdicts"]["failed"] == UNKNOWN:
        return f"it failed, and could be on either side of the margin in {measures(UNKNOWN)}"
    if own["patients_with_distances"] < FEWEST_FOR_VERDICT:
        return f"needs distances in {FEWEST_FOR_VERDICT} patients"
    return f"could be on either side of the margin in {measures(UNKNOWN)}"


def test_sentence(content: Scores) -> str:
    test = content["candidate"]
    leak = " It was trained on some of these patients, which flatters it." * (
        test["leakage"] == YES
    )
    return (
        f"{test['name']} is within if each of its 1 - Dice, HD95, Hausdorff distance and share of "
        f"failures is shown to be at most {1 + test['margin']:g} times the observers', and outside "
        "if one is shown to be more. Their distances count as at least the tolerance. The tests "
        f"are one-sided paired t-tests by patient, at {test['level']:.0%} for each verdict.{leak}"
    )


def outlier_sentence(part: Scores) -> str:
    outlier = part["outlier"]
    if outlier is None:
        return "With two raters, neither can be called the outlier."
    gap = f"{shown(outlier['gap'])} in Dice below {outlier['next']}"
    if outlier["verdict"] == "outlier":
        return f"The outlying rater is {outlier['rater']}: {gap}."
    least = f"{outlier['rater']} agrees least, {gap}"
    if outlier["verdict"] == "cannot tell":
        few = counted(FEWEST_FOR_VERDICT, "patient")
        return f"We cannot tell whether a rater is an outlier: that takes {few}. {least}."
    return f"{least}, which may be chance. That neither shows an outlier nor rules one out."
