"""What adapting did, as a record and in words."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffoseg.adaptation.examples import Example
from diffoseg.adaptation.learning import Learnt
from diffoseg.evaluation.measures import shown
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.utils.console import counted, log
from diffoseg.utils.tables import as_text

FORMAT = 2


def describe(
    learnt: Learnt, examples: Sequence[Example], trained_raters: Sequence[str]
) -> dict[str, Any]:
    prompt, correction = learnt.prompt, learnt.prompt.correction
    patients = len({example.patient for example in examples})
    return {
        "cases": len(examples),
        "patients": patients,
        "nearest": learnt.nearest,
        "helped": learnt.kept != "nearest" if learnt.held_out else None,
        "dice": _held_out_dice(learnt, examples) if patients > 1 else None,
        "prompt": {
            "start": None if prompt.start is None else trained_raters[prompt.start],
            "smoothing": correction.smoothing,
            "margin": correction.margin,
            "shift": list(correction.shift),
            "refiner": correction.refiner is not None,
            "misses": prompt.misses,
        },
        "iterations": learnt.iterations,
    }


def _held_out_dice(learnt: Learnt, examples: Sequence[Example]) -> dict[str, Any]:
    dice = learnt.held_out
    columns = {"panel": dice["panel"], "before": dice["nearest"], "after": dice[learnt.kept]}
    table = np.stack(list(columns.values()), 1)
    bootstrap = Bootstrap([example.patient for example in examples], table, np.ones_like(table))
    estimates = {name: bootstrap.estimate(column) for column, name in enumerate(columns)}
    return estimates | {"gain": bootstrap.difference(2, 1)}


def announce(report: dict[str, Any]) -> None:
    rater, cases, dice = report["rater"], report["cases"], report["dice"]
    nearest = report["nearest"] or "the panel"
    log.info("Learnt %s from %s.", rater, counted(cases, "case"))
    log.info("Nearest known rater: %s.", report["nearest"] or "none, since this model has none")
    if dice is None:
        log.warning("one patient leaves none to hold out, so the gain on others is not known.")
    else:
        rows = [
            ["On held-out cases", "Dice"],
            ["The panel, unprompted", shown(dice["panel"])],
            ["Before: the nearest known rater", shown(dice["before"])],
            [f"After: {rater}", shown(dice["after"])],
            ["Gain", shown(dice["gain"], sign="+")],
        ]
        log.info("%s", as_text(rows).rstrip())
        if seen := report["patients_seen_in_training"]:
            log.warning(
                f"the model was trained on {seen} of these {report['patients']} patients, so each "
                "Dice is too good. Score patients it has not seen with `diffoseg evaluate`."
            )
    if report["helped"] is False:
        log.warning("adapting did not help, so %s draws as %s does.", rater, nearest)
        return
    log.info("%s is drawn by starting from %s.", rater, _in_words(report["prompt"]))
    if dice is not None and not dice["gain"]["detectable"]:
        log.info(
            "The cases are too few to be sure of the gain. "
            "Score others with `diffoseg evaluate --split all`."
        )


def _in_words(prompt: dict[str, Any]) -> str:
    margin, misses = prompt["margin"], prompt["misses"]
    changes = {
        "smoothing": f"smoothed over {prompt['smoothing']:g} px",
        "margin": f"{abs(margin):g} px {'wider' if margin > 0 else 'tighter'}",
        "shift": f"shifted by {prompt['shift']} px",
        "refiner": "refined by the image",
        "misses": f"missing {'more' if misses > 0 else 'fewer'} lesions",
    }
    start = prompt["start"] or "the panel"
    return ", ".join([start, *(words for key, words in changes.items() if prompt[key])])
