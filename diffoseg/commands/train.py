"""`train`: decide what is to be trained, and from what."""

import hashlib
import json
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffoseg.bundle.record import RECORD, WEIGHTS, Record, read_record
from diffoseg.bundle.writing import versions
from diffoseg.config import Config
from diffoseg.data.cohort import Cohort, open_data
from diffoseg.data.validation.survey import Survey, survey
from diffoseg.inference.loading import load
from diffoseg.inference.model import Model
from diffoseg.training.derived_settings import derive_continued_spec, derive_spec
from diffoseg.training.handlers.curve import CURVE, PICTURE
from diffoseg.training.requests import TrainRequest, stages_named
from diffoseg.training.run import Plan, Stages, Weights
from diffoseg.training.workspace import Workspace
from diffoseg.utils.console import log
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.distributed import distributed_context
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, check_output
from diffoseg.utils.settings import Overrides

_RESULTS = [WEIGHTS, RECORD, CURVE, PICTURE] + [
    f"configs/{name}.json" for name in ("metadata", "train", "evaluate", "inference")
]


def train(
    data: StrPath,
    out: StrPath,
    *,
    preset: str | None = None,
    stage: int | str = "both",
    minutes: float | None = None,
    iterations: int | None = None,
    seed: int | None = None,
    init: StrPath | Model | None = None,
    resume: bool = False,
    config: StrPath | None = None,
    overrides: Overrides | None = None,
    device: DeviceName = None,
    force: bool = False,
) -> Model:
    """Train on the train split of `data`, write the run folder `out`, and return the model.

    Under torchrun, every process makes this call, and they train one model together.

    Args:
        preset: "fast" unless another is named.
        stage: 1, 2 or "both". Stage 2 continues from Stage I in `out`, or from `init`.
        minutes: The budget of the whole call, reading the data included.
        iterations: The budget of both stages together, in place of `minutes`.
        init: A model whose Stage I weights training starts from.
        resume: Continue an interrupted run in `out`, with the settings that it had.
        config: A YAML or JSON file of settings, or a run folder whose settings to reuse.
        overrides: Settings by dotted key, such as {"train.batch_size": 8}.
    """
    started = time.monotonic()
    request = TrainRequest(preset, config, overrides, minutes, iterations, seed)
    stages = stages_named(stage)
    if resume and force:
        raise DiffosegError("both resume and force are given.", "Continue the run, or replace it.")
    with distributed_context(device) as context, ExitStack() as lock:
        workspace = Workspace(context.on_main(lambda: check_output(out, [], force=False)))
        context.on_main(lambda: lock.enter_context(workspace.locked(replacing=force)))
        job = context.on_main(
            lambda: _job(data, workspace, request, stages, init, resume=resume, force=force)
        )
        if job is not None:
            plan, cohort = job.plan, job.cohort
            runner = context.each(
                lambda: Stages(plan, cohort or _reread(data, plan), workspace, context, started)
            )
            if job.checkpoint is None:
                runner.start(job.earlier)
            else:
                runner.resume(job.checkpoint)
    return load(workspace.run, device=context.device)


@dataclass(frozen=True)
class _Job:
    """A plan, with the weights or the checkpoint that it starts from."""

    plan: Plan
    cohort: Cohort | None
    earlier: Weights | None = None
    checkpoint: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A cohort holds readers, which cannot be sent to another process.
        return vars(self) | {"cohort": None}


def _reread(data: StrPath, plan: Plan) -> Cohort:
    return open_data(data, plan.requested.data)


def _job(
    data: StrPath,
    workspace: Workspace,
    request: TrainRequest,
    stages: tuple[int, ...],
    init: StrPath | Model | None,
    *,
    resume: bool,
    force: bool,
) -> _Job | None:
    if resume and workspace.has_checkpoint():
        checkpoint = workspace.load()
        plan = Plan.model_validate_json(checkpoint["plan"])
        return _Job(plan, _reopened(data, plan, request), checkpoint=checkpoint)
    if resume and _is_finished(workspace.run, stages):
        workspace.refuse_stale_model()
        log.info("%s: this run is already finished.", workspace.run)
        return None
    if resume:
        log.info("%s: there is no checkpoint, so training starts afresh.", workspace.run)
    earlier = _starting_model(workspace, stages, init, replace=force, resume=resume)
    requested = request.applied_to(earlier.config if earlier else None)
    cohort = open_data(data, requested.data)
    plan = _plan(requested, stages, cohort, earlier)
    return _Job(plan, cohort, earlier.network.state_dict() if earlier else None)


def _is_finished(run: Path, stages: tuple[int, ...]) -> bool:
    return (run / RECORD).is_file() and read_record(run).stages[-1]["stage"] >= stages[-1]


def _starting_model(
    workspace: Workspace,
    stages: tuple[int, ...],
    init: StrPath | Model | None,
    *,
    replace: bool,
    resume: bool,
) -> Model | None:
    """The model that training continues, once it is sure that nothing will be lost."""
    run = workspace.run
    if workspace.has_checkpoint() and not replace:
        raise DiffosegError(
            "holds an unfinished run.",
            "Pass --resume to continue it, or --force to start again.",
            run,
        )
    if init is not None or stages != (2,):
        # A run killed before its first checkpoint has left nothing worth protecting.
        check_output(run, [WEIGHTS, RECORD] if resume else _RESULTS, force=replace)
        return None if init is None else load(init, device="cpu")
    if not (run / RECORD).is_file():
        raise DiffosegError(
            "holds no Stage I model for Stage II to start from.",
            "Train --stage 1 here first, or name a model with --init.",
            run,
        )
    earlier = load(run, device="cpu")
    if earlier.raters and not replace:
        raise DiffosegError(
            "already has a Stage II.",
            "Pass --force to train it again, or name it with --init and choose another --out.",
            run,
        )
    return earlier


def _checked(cohort: Cohort) -> Survey:
    findings = survey(cohort)
    findings.raise_problems()
    return findings


def _fingerprint(findings: Survey) -> str:
    cases = [
        (case.id, case.shape, case.raters, case.union_size, case.disputed_size, case.maximum)
        for case in findings.cases
        if case.split == "train"
    ]
    return hashlib.sha256(repr(cases).encode()).hexdigest()


def _plan(
    requested: Config, stages: tuple[int, ...], cohort: Cohort, earlier: Model | None
) -> Plan:
    findings = _checked(cohort)
    if earlier is None:
        spec = derive_spec(requested, cohort, findings)
    else:
        spec = derive_continued_spec(requested, earlier.spec, cohort, findings)
    split = {
        name: sorted({entry.patient for entry in cohort.entries if entry.split == name})
        for name in ("train", "val", "test")
    }
    record = Record(
        config=spec.config,
        facts=spec.fingerprint,
        split=split,
        training_patients=sorted(
            {*split["train"], *(earlier.training_patients if earlier else ())}
        ),
        stages=read_record(earlier.path).stages if earlier else [],
        versions=versions(),
    )
    _announce(requested, record, cohort)
    return Plan(requested=requested, record=record, stages=stages, data=_fingerprint(findings))


def _reopened(data: StrPath, plan: Plan, request: TrainRequest) -> Cohort:
    asked, stored = request.applied_to(plan.requested).flat(), plan.requested.flat()
    for key, value in asked.items():
        if value != stored[key]:
            raise DiffosegError(
                f"the interrupted run has {key}={stored[key]}, not {value}.",
                "Resume it as it was, or start again with --force.",
            )
    cohort = _reread(data, plan)
    if _fingerprint(_checked(cohort)) != plan.data:
        raise DiffosegError(
            "the training cases are not those that the interrupted run had.",
            "Resume on the same data, or start again with --force.",
            data,
        )
    return cohort


def _announce(requested: Config, record: Record, cohort: Cohort) -> None:
    facts = record.facts
    sizes = ", ".join(f"{len(patients)} {name}" for name, patients in record.split.items())
    log.info("Patients: %s. Raters: %s.", sizes, ", ".join(facts.raters))
    log.info("From the data: channels=%d, labels=%s", facts.channels, list(facts.labels))
    resolved = record.config.flat()
    for key, value in requested.flat().items():
        if value == "auto" and resolved[key] != "auto":
            log.info("  %s=%s", key, json.dumps(resolved[key], separators=(",", ":")).strip('"'))
    if absent := [rater for rater in cohort.raters if rater not in facts.raters]:
        log.warning("no training case has a mask by %s, who gets no prompt.", ", ".join(absent))
    if not record.split["val"]:
        log.warning("no patient is in the val split, so training cannot show validation GED.")
