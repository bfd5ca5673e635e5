"""`adapt`: add a rater to a trained model from a few outlined cases, and say what it gained."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.adaptation.examples import (
    EVERY_RATER,
    Example,
    gather,
    masks_named,
    open_cases,
)
from diffoseg.adaptation.learning import Learner, Learnt
from diffoseg.bundle.record import read_record
from diffoseg.bundle.writing import ADAPTATION, MODEL, MODEL_FILES, PROMPTS, write_copy
from diffoseg.data.validation.survey import Survey
from diffoseg.evaluation.measures import shown
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.io.model_made import MARK
from diffoseg.loading import load
from diffoseg.model import Model
from diffoseg.named_raters.rater import save_raters
from diffoseg.outputs import Output
from diffoseg.training.budget import Budget
from diffoseg.training.run_folder import check_place_for_copy
from diffoseg.utils.console import counted, log
from diffoseg.utils.defaults import SEED
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.errors import DiffosegError, whole_number
from diffoseg.utils.files import StrPath, safe_name, write_json
from diffoseg.utils.names import folded, identity
from diffoseg.utils.settings import Overrides
from diffoseg.utils.tables import as_text

_MINUTES = 1
# Kept back from a time budget, for saving.
_CLOSING_SHARE = 0.05
_LONGEST_NAME = 100
FORMAT = 2


def adapt(
    model: Model | StrPath,
    data: StrPath,
    *,
    rater: str,
    out: StrPath,
    minutes: float | None = None,
    iterations: int | None = None,
    seed: int = SEED,
    overrides: Overrides | None = None,
    device: DeviceName = None,
    force: bool = False,
) -> Model:
    """Write a copy of `model` that can also draw as `rater`, and return it.

    The panel's and the other raters' masks do not change. adaptation.json in `out` has the Dice
    before and after, by cross-validation.

    Args:
        data: Cases with masks named `rater`, or with only one mask each.
        minutes: The most that it should take, once the data is checked. By default one.
        iterations: The budget in place of `minutes`, which makes the result repeatable.
        overrides: `data.` settings, over those that the model was trained with.

    Example:
        >>> masks = {"data.raters": "tight"}  # Learn these again, under a new name.
        >>> run, data = "diffoseg-demo/run", "diffoseg-demo/phantoms"
        >>> model = diffoseg.adapt(run, data, rater="ana", out="ana", iterations=1, overrides=masks)
        >>> model.raters[-1]
        'ana'
    """
    budget = _budget(minutes, iterations)
    seed = whole_number("seed", seed, least=0)
    base = load(model, device=device)
    _check_name(rater, base)
    record = read_record(base.path).shareable()
    check_place_for_copy(Path(out), base.path)
    with Output(out, MODEL, force=force) as output:
        output.replace([*MODEL_FILES, PROMPTS])
        cohort = open_cases(data, base, overrides, rater)
        base.check_structures(cohort)
        masks = masks_named(cohort, rater)
        # As `train` checks its data, except that slices may lie among volumes.
        classes = cohort.as_classes()
        Survey(classes, classes.entries, mixed=True, as_classes=True).raise_problems()
        budget = replace(budget, started=time.monotonic())
        examples = gather(cohort, masks, base, budget, seed)
        learnt = Learner(examples, base, budget, seed).learn()

        report = {"format": FORMAT, "rater": rater, "masks": masks, "seed": seed}
        report |= _describe(learnt, examples, base)
        adapted = base.adapted | {rater: learnt.rater}
        patients = record.patients.with_trained(
            {example.patient for example in examples},
            (example.digest for example in examples),
            cohort.options.patient,
        )
        changes = {"adapted": tuple(adapted), "patients": patients}
        config = record.config.updated(EVERY_RATER | {"data.patient": cohort.options.patient})
        if cohort.options.observers and masks == rater:  # So that `evaluate` finds GTV_<rater>.
            observers = (*(config.data.observers or base.raters), rater)
            config = config.updated({"data.observers": observers})
        record = record.model_copy(update=changes | {"config": config})
        record = record.shareable(name for e in cohort.entries for name in (e.id, e.patient))
        with output.writing() as folder:
            write_json(folder / ADAPTATION, report | {"seconds": round(budget.elapsed, 1)})
            save_raters(folder, adapted.values())
            write_copy(folder, record, base.network, output, base.path)
    _announce(report)
    return load(output.folder, device=base.device, backbone=base.network.options.user_backbone)


def _budget(minutes: float | None, iterations: int | None) -> Budget:
    if iterations is not None:
        if minutes is not None:
            raise DiffosegError("both minutes and iterations are given.", "Give one budget.")
        return Budget(whole_number("iterations", iterations, least=1), 0)
    minutes = _MINUTES if minutes is None else minutes
    if isinstance(minutes, bool) or not isinstance(minutes, Real) or not 0 < minutes < math.inf:
        raise DiffosegError(f"minutes is {minutes!r}.", "Give a number above 0.")
    return Budget(None, 60 * minutes * (1 - _CLOSING_SHARE))


def _check_name(rater: object, model: Model) -> None:
    if not (
        isinstance(rater, str)
        and rater.isprintable()
        and rater == rater.strip()
        and 0 < len(safe_name(rater).encode()) <= _LONGEST_NAME
    ):
        fix = "Give a short name, on one line and with no space at either end."
        raise DiffosegError(f"{rater!r} cannot be a rater's name.", fix)
    if folded(rater) == "all" or MARK in folded(rater):
        raise DiffosegError(f"{rater!r} has another meaning in diffoseg.", "Choose another name.")
    # Names that only look different would share a file on some systems.
    if taken := [name for name in model.raters if identity(name) == identity(rater)]:
        raise DiffosegError(
            f"the model already has a rater {taken[0]!r}.",
            "Choose another name. If the masks have this one, add --set data.raters=NAME too.",
            model.path,
        )


def _describe(learnt: Learnt, examples: Sequence[Example], model: Model) -> dict[str, Any]:
    rater, correction, known = learnt.rater, learnt.rater.correction, model.training_patients
    seen = known.seen_by_id(examples) | {e.patient for e in examples if e.digest in known.images}
    patients = len({example.patient for example in examples})
    return {
        "cases": len(examples),
        "patients": patients,
        "nearest": learnt.nearest,
        "helped": learnt.kept != "nearest" if learnt.held_out else None,
        "dice": _held_out_dice(learnt, examples) if patients > 1 else None,
        "prompt": {
            "start": None if rater.start is None else model.trained_raters[rater.start],
            "smoothing": correction.smoothing,
            "margin": correction.margin,
            "shift": list(correction.shift),
            "refiner": correction.refiner is not None,
            "misses": rater.misses,
        },
        "iterations": learnt.iterations,
        "patients_seen_in_training": len(seen),
    }


def _held_out_dice(learnt: Learnt, examples: Sequence[Example]) -> dict[str, Any]:
    dice = learnt.held_out
    columns = {"panel": dice["panel"], "before": dice["nearest"], "after": dice[learnt.kept]}
    table = np.stack(list(columns.values()), 1)
    bootstrap = Bootstrap([example.patient for example in examples], table, np.ones_like(table))
    estimates = {name: bootstrap.estimate(column) for column, name in enumerate(columns)}
    return estimates | {"gain": bootstrap.difference(2, 1)}


def _announce(report: dict[str, Any]) -> None:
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
