"""How the raters agree with each other, by case and over a data set."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffoseg.evaluation.measures import Estimate
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT, Bootstrap
from diffoseg.evaluation.table import CaseScores, Key, ScoreTable
from diffoseg.metrics.agreement import fleiss_kappa
from diffoseg.metrics.overlap import Overlap
from diffoseg.metrics.packing import PackedMasks
from diffoseg.metrics.staple import Staple
from diffoseg.report.closeups import Gallery

DICE = ("metrics", "dice")

_DISPUTED_LISTED = 20


def agreement_scores(
    panel: PackedMasks, names: Sequence[str], estimate: Staple, labels: Sequence[int], pixel: float
) -> CaseScores:
    """Args:
    pixel: Its volume, so that a patient's weight in the volume bias does not depend on the grid.
    """
    scores = CaseScores(labels)
    if len(panel) < 2:
        return scores
    overlap, volumes = Overlap.of(panel, panel), panel.volumes()
    dice = overlap.dice()
    marked_dice = np.where(overlap.total > 0, dice, np.nan)
    others = ~np.eye(len(panel), dtype=bool)
    scores.put(DICE, dice[:, others].mean(1))
    scores.put(("metrics", "dice_marked"), marked_dice[:, others])
    scores.put(("metrics", "fleiss_kappa"), *fleiss_kappa(panel))
    sizes = np.log1p(volumes.sum(0))
    for own, name in enumerate(names):
        scores.put_overall(("log_size", name), sizes[own] - sizes.mean())
        usual = pixel * volumes[:, others[own]].mean(1)
        scores.put(("by_rater", name, "dice"), dice[:, own, others[own]].mean(1))
        scores.put_ratio(("by_rater", name, "volume_bias"), pixel * volumes[:, own] - usual, usual)
        scores.put(("by_rater", name, "sensitivity"), estimate.sensitivity[:, own])
        scores.put(("by_rater", name, "specificity"), estimate.specificity[:, own])
    return scores


def keep_largest_bias(scores: CaseScores, raters: Sequence[str]) -> None:
    """Pooled, a large structure's volume would hide a small one's bias."""
    for key in (("by_rater", name, "volume_bias") for name in raters):
        parts = [own for own in scores.values if own[2:] == key and scores.values[own][1]]
        if parts:
            scores.values[key] = scores.values[max(parts, key=lambda own: abs(scores.mean(own)))]


def report_largest_bias(content: dict[str, Any]) -> None:
    """The overall volume bias is that of the structure where it is largest, which it names."""
    for rater, overall in content.get("by_rater", {}).items():
        biases = [
            own | {"structure": name}
            for name, part in content["structures"].items()
            if (own := part.get("by_rater", {}).get(rater, {}).get("volume_bias"))
        ]
        if len(biases) > 1:
            overall["volume_bias"] = max(biases, key=lambda bias: abs(bias["mean"]))


def dispute(dice: float, panel: PackedMasks) -> float:
    # Many cases tie, as when one rater alone marks something. Then the larger lesion comes first.
    return 1 - dice - 1e-9 / (1 + panel.volumes().sum())


def most_disputed(score_table: ScoreTable, gallery: Gallery) -> list[dict[str, Any]]:
    totals, counts = score_table.values([DICE])
    row = {case.id: index for index, case in enumerate(score_table.cases)}
    return [
        {"case": case, "dice": float(totals[row[case], 0] / counts[row[case], 0])}
        for case in gallery.ranking()[:_DISPUTED_LISTED]
    ]


def patients_with(score_table: ScoreTable, key: Key) -> int:
    """How many patients have that score in any of their cases."""
    counts = score_table.values([key])[1][:, 0]
    return len({score_table.cases[row].patient for row in np.flatnonzero(counts)})


def outlier(
    score_table: ScoreTable, raters: Sequence[str], within: Key = ()
) -> dict[str, Any] | None:
    """Who agrees least with the others, and how far below the next. Two raters have no outlier."""
    keys = {
        n: key for n in raters if (key := (*within, "by_rater", n, "dice")) in score_table.columns
    }
    if len(keys) < 3:
        return None
    names, bootstrap = (
        list(keys),
        Bootstrap(score_table.patients, *score_table.values([*keys.values()])),
    )
    lowest, following, *_ = np.argsort(bootstrap.means, kind="stable")
    gap = bootstrap.difference(following, lowest)
    verdict = "outlier" if gap["detectable"] else "not shown"
    if bootstrap.patients[[lowest, following]].min() < FEWEST_FOR_VERDICT:
        verdict = "cannot tell"
    return {"rater": names[lowest], "next": names[following], "gap": gap, "verdict": verdict}


def personal_style(score_table: ScoreTable, raters: Sequence[str]) -> Estimate | None:
    """The share of the variance in log size, within cases, that the rater's identity predicts.

    Each patient is predicted from the others, so raters without a steady bias give about zero.
    None unless sizes differ in enough patients.
    """
    keys = [key for name in raters if (key := ("log_size", name)) in score_table.columns]
    sizes, read = score_table.values(keys)
    if not sizes.any():
        return None
    patient = np.unique(score_table.patients, return_inverse=True)[1]
    own = np.zeros((patient.max() + 1, 2, len(keys)))
    np.add.at(own, patient, np.stack([sizes, read], 1))
    others = (own.sum(0) - own)[patient]
    bias = read * others[:, 0] / np.maximum(others[:, 1], 1)
    bias -= read * bias.sum(1, keepdims=True) / np.maximum(read.sum(1, keepdims=True), 1)
    total, left = ((each**2).sum(1, keepdims=True) for each in (sizes, sizes - bias))
    bootstrap = Bootstrap(score_table.patients, total - left, total)
    return bootstrap.estimate(0) if bootstrap.patients[0] >= FEWEST_FOR_VERDICT else None
