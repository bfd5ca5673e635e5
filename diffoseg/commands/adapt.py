"""`adapt`: add a rater to a trained model, from a few outlined cases."""

import math
import shutil
import time
from dataclasses import replace
from numbers import Real
from pathlib import Path

from diffoseg.adaptation.cases import (
    EVERY_RATER,
    check,
    gather,
    masks_named,
    open_cases,
    seen_in_training,
)
from diffoseg.adaptation.learning import Learner
from diffoseg.adaptation.report import FORMAT, announce, describe
from diffoseg.bundle.card import LICENCE
from diffoseg.bundle.record import read_record
from diffoseg.bundle.writing import ADAPTATION, MODEL, MODEL_FILES, PROMPTS, write_bundle
from diffoseg.io.model_made import MARK
from diffoseg.model import Model, load
from diffoseg.named_raters.rater import save_raters
from diffoseg.outputs import Output
from diffoseg.training.budget import Budget
from diffoseg.training.run_folder import RunFolder
from diffoseg.utils.defaults import SEED
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.errors import DiffosegError, whole_number
from diffoseg.utils.files import (
    StrPath,
    refuse_shipped,
    safe_name,
    write_json,
)
from diffoseg.utils.names import folded, identity
from diffoseg.utils.settings import Overrides

_MINUTES = 1
# Kept back from a time budget, for saving.
_CLOSING_SHARE = 0.05
_LONGEST_NAME = 100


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
    """
    budget = _budget(minutes, iterations)
    seed = whole_number("seed", seed, least=0)
    base = load(model, device=device)
    _check_name(rater, base)
    record = read_record(base.path).shareable()
    _check_place(Path(out), base)
    with Output(out, MODEL, force=force) as output:
        output.replace([*MODEL_FILES, PROMPTS])
        cohort = open_cases(data, base, overrides, rater)
        base.check_structures(cohort)
        masks = masks_named(cohort, rater)
        check(cohort)
        budget = replace(budget, started=time.monotonic())
        examples = gather(cohort, masks, base, budget, seed)
        learnt = Learner(examples, base, budget, seed).learn()

        report = {"format": FORMAT, "rater": rater, "masks": masks, "seed": seed}
        report |= describe(learnt, examples, base.trained_raters)
        report["patients_seen_in_training"] = len(seen_in_training(examples, base))
        prompts = base.adapted | {rater: learnt.prompt}
        patients = record.patients.with_trained(
            {example.patient for example in examples},
            (example.digest for example in examples),
            cohort.options.patient,
        )
        changes = {"adapted": tuple(prompts), "patients": patients}
        config = record.config.updated(EVERY_RATER | {"data.patient": cohort.options.patient})
        if cohort.options.observers and masks == rater:  # So that `evaluate` finds GTV_<rater>.
            observers = (*(config.data.observers or base.raters), rater)
            config = config.updated({"data.observers": observers})
        record = record.model_copy(update=changes | {"config": config})
        record = record.shareable(name for e in cohort.entries for name in (e.id, e.patient))
        with output.writing() as folder:
            write_json(folder / ADAPTATION, report | {"seconds": round(budget.elapsed, 1)})
            save_raters(folder, prompts.values())
            write_bundle(folder, record, base.network, output)
            if (base.path / LICENCE).is_file() and output.may_write(LICENCE):
                shutil.copyfile(base.path / LICENCE, folder / LICENCE)
    announce(report)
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


def _check_place(out: Path, base: Model) -> None:
    refuse_shipped(out)
    if out.resolve().is_relative_to(base.path.resolve()):
        cause = "is the model that adapting starts from, or lies in it. That is never changed."
        raise DiffosegError(cause, "Choose another --out.", out)
    if RunFolder(out).is_unfinished():
        raise DiffosegError("holds an unfinished training run.", "Choose another --out.", out)
