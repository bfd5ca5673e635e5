"""Deciding what is to be trained, and from what."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from diffoseg.bundle.card import METADATA
from diffoseg.bundle.checkpoint import weights_digest
from diffoseg.bundle.configs import CONFIGS
from diffoseg.bundle.patients import Patients, without
from diffoseg.bundle.record import RECORD, WEIGHTS, Record, read_record
from diffoseg.bundle.shipped import model_folder
from diffoseg.bundle.writing import MODEL_FILES, versions
from diffoseg.config import Config
from diffoseg.data.dataset import Dataset
from diffoseg.data.opening import DataSource
from diffoseg.data.validation.survey import Survey
from diffoseg.model import Model, load
from diffoseg.networks.backbones import BackboneFactory, backbone_factory
from diffoseg.networks.methods import method_named
from diffoseg.training.cases import TrainingData
from diffoseg.training.derived_settings import derive_continued_spec, derive_spec
from diffoseg.training.objective import DiffusionLoss
from diffoseg.training.patch_transform import transform_name
from diffoseg.training.plan import Plan
from diffoseg.training.run_folder import RunFolder
from diffoseg.training.settings import GivenSettings
from diffoseg.training.unused_settings import (
    refuse_unused,
    turned_off,
    unused_in_run,
)
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class UserParts:
    """The user's own code, which settings cannot hold.

    Attributes:
        check: May refuse the record of a new run, before anything is trained.
    """

    backbone: BackboneFactory | None = None
    transform: Callable[[Any], Any] | None = None
    loss: DiffusionLoss | None = None
    check: Callable[[Record], None] | None = None

    @property
    def names(self) -> dict[str, str]:
        parts = {"transform": self.transform, "loss": self.loss}
        return {kind: transform_name(part) for kind, part in parts.items() if part is not None}


@dataclass(frozen=True)
class Job:
    """A plan, with the weights or the checkpoint that it starts from."""

    plan: Plan
    cohort: Dataset | None
    earlier: Weights | None = None
    checkpoint: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A cohort holds readers, which cannot be sent to another process.
        return vars(self) | {"cohort": None}


@dataclass(frozen=True)
class Planner:
    source: DataSource
    workspace: RunFolder
    request: GivenSettings
    parts: UserParts
    stages: tuple[int, ...]
    on_cpu: bool = True

    def job(self, init: StrPath | Model | None, *, resume: bool, force: bool) -> Job | None:
        """None if there is nothing left to do."""
        workspace = self.workspace
        if resume and workspace.has_checkpoint():
            checkpoint = workspace.load()
            plan = Plan.model_validate_json(checkpoint["plan"])
            workspace.output.update([WEIGHTS, RECORD, *CONFIGS.values(), METADATA], force=True)
            return self._resumed(plan, checkpoint, init)
        if resume and self._is_finished():
            workspace.refuse_stale_model()
            self._refuse_other_run(read_record(workspace.run), init)
            log.info("%s: this run is already finished.", workspace.run)
            return None
        if resume:
            log.info("%s: there is no checkpoint, so training starts afresh.", workspace.run)
        earlier = self._starting_model(init, force=force, resume=resume)
        base = earlier.config if earlier else None
        requested, given = self.request.applied_to(base), self.request.changes(base)
        self._check_network(requested)
        grow = self.on_cpu and self.parts.transform is None
        refuse_unused(given, unused_in_run(requested, self.stages, patches_grow=grow))
        data = TrainingData.opened(self.source, requested, self.request.named, earlier)
        weights = earlier.network.state_dict() if earlier else None
        return Job(self._plan(requested, given, data, earlier), data.cohort, weights)

    def cohort_of(self, plan: Plan) -> Dataset:
        """For the processes that did not plan."""
        return self._reopened(plan.requested, plan.record).cohort

    def _reopened(self, requested: Config, record: Record) -> TrainingData:
        requested = self.request.applied_to(requested)
        return TrainingData.reopened(self.source, requested, self.request.named, record)

    def _check_network(self, requested: Config) -> None:
        # Reading the data can take minutes, so a mistyped network is refused first.
        method_named(requested.network.kind)
        if requested.network.backbone is not None:
            backbone_factory(requested.network.backbone, self.parts.backbone)

    def _is_finished(self) -> bool:
        run = self.workspace.run
        return (run / RECORD).is_file() and read_record(run).stages[-1]["stage"] >= self.stages[-1]

    def _refuse_other_run(self, record: Record, init: StrPath | Model | None) -> None:
        """A command that was killed as it started has left no trace but what it is asked for."""
        stored, run = record.config.flat(), self.workspace.run
        asked = self.request.applied_to(record.config).flat()
        fix = "Pass --force in place of --resume to replace it, or choose another --out."
        # Training fits these to the data, so the record need not hold what was asked for.
        fitted = {"train.patch_size", "data.legend", *without(record.patients.withheld)}
        for key, value in asked.items():
            if value not in ("auto", stored.get(key, value)) and key not in fitted:
                cause = f"holds a finished run with {key}={stored.get(key)}, not {value}."
                raise DiffosegError(cause, fix, run)
        if self._is_other_init(record, init):
            raise DiffosegError("holds a finished run that started from other weights.", fix, run)
        if not self._reopened(record.config, record).is_that_of(record):
            cause = "holds a finished run on other patients, images or masks."
            raise DiffosegError(cause, fix, run)

    def _is_other_init(self, record: Record, init: StrPath | Model | None) -> bool:
        if init is None or record.cases_digest is None:  # Before format 5, none was noted.
            return False
        folder = init.path if isinstance(init, Model) else model_folder(init)
        if folder.resolve() == self.workspace.run.resolve():
            return False
        network = load(init, backbone=self.parts.backbone).network
        return weights_digest(network) != record.init_digest

    def _starting_model(
        self, init: StrPath | Model | None, *, force: bool, resume: bool
    ) -> Model | None:
        """The model that training continues, once it is sure that nothing will be lost."""
        run, output, backbone = self.workspace.run, self.workspace.output, self.parts.backbone
        if self.request.config is not None:
            output.update((), inputs=[self.request.config])
        if self.workspace.has_checkpoint() and not force:
            raise DiffosegError(
                "holds an unfinished run.",
                "Pass --resume to continue it, or --force to start again.",
                run,
            )
        if init is not None or self.stages != (2,):
            earlier = None if init is None else load(init, device="cpu", backbone=backbone)
            if earlier is not None and self.stages != (2,):
                output.update((), inputs=[earlier.path / WEIGHTS])
            output.update([WEIGHTS, RECORD])
            # A run killed before its first checkpoint has left only a curve.
            output.update(MODEL_FILES, force=force or resume)
            return earlier
        if not (run / RECORD).is_file():
            raise DiffosegError(
                "holds no Stage I model for Stage II to start from.",
                "Train --stage 1 here first, or name a model with --init.",
                run,
            )
        earlier = load(run, device="cpu", backbone=backbone)
        if earlier.raters and not force:
            raise DiffosegError(
                "already has a Stage II.",
                "Pass --force to train it again, or name it with --init and choose another --out.",
                run,
            )
        output.update(MODEL_FILES, force=True)
        return earlier

    def _plan(
        self, requested: Config, given: list[str], data: TrainingData, earlier: Model | None
    ) -> Plan:
        cohort, findings = data.cohort, data.checked()
        # The model reads all later data as this was read: these structures, in this order.
        read_with = cohort.options.updated({"structures": cohort.structures})
        named = requested.model_copy(update={"data": read_with})
        if earlier is None:
            spec = derive_spec(named, cohort, findings, self.parts.backbone)
        else:
            earlier.check_structures(cohort)
            spec = derive_continued_spec(named, earlier, cohort, findings)
        refuse_unused(given, spec.config.unused() | turned_off(requested, spec.config))
        record = Record(
            config=spec.config,
            facts=spec.fingerprint,
            patients=earlier.training_patients if earlier else Patients(),
            stages=read_record(earlier.path).stages if earlier else [],
            versions=versions(),
            **self._origin(earlier),
        )
        record = data.noted_in(record)
        if self.parts.check is not None:
            self.parts.check(record)
        _announce(requested, record, cohort)
        return Plan(
            requested=requested.updated(without(record.patients.withheld)),
            record=record,
            stages=self.stages,
            user_parts=self.parts.names,
        )

    def _origin(self, earlier: Model | None) -> dict[str, Any]:
        if earlier is None:
            return {}
        if earlier.path.resolve() == self.workspace.run.resolve():
            return read_record(earlier.path).model_dump(include={"started_from", "init_digest"})
        name = earlier.path.absolute().name
        return {"started_from": name, "init_digest": weights_digest(earlier.network)}

    def _resumed(self, plan: Plan, checkpoint: dict[str, Any], init: StrPath | Model | None) -> Job:
        fix = "Resume it as it was, or start again with --force."
        asked = self.request.applied_to(plan.requested).flat() | self.parts.names
        stored = plan.requested.flat() | plan.user_parts
        for key in dict.fromkeys([*asked, *stored]):
            is_withheld = key in without(plan.record.patients.withheld)
            if asked.get(key) != stored.get(key) and not is_withheld:
                cause = f"the interrupted run has {key}={stored.get(key)}, not {asked.get(key)}."
                raise DiffosegError(cause, fix)
        if len(self.stages) == 1 and self.stages != plan.stages:
            raise DiffosegError(f"the interrupted run is not --stage {self.stages[0]}.", fix)
        if self._is_other_init(plan.record, init):
            raise DiffosegError("the interrupted run started from other weights.", fix)
        self._check_network(plan.requested)
        data = self._reopened(plan.requested, plan.record)
        findings = data.checked()
        if not (plan.data == _figures(findings) if plan.data else data.is_that_of(plan.record)):
            raise DiffosegError(
                "the training cases are not those that the interrupted run had.",
                "Resume on the same data, or start again with --force.",
                self.source.path,
            )
        if plan.data:  # From here on it is a run of today's format.
            record = data.noted_in(plan.record)
            requested = plan.requested.updated(without(record.patients.withheld))
            plan = plan.model_copy(update={"record": record, "requested": requested, "data": None})
        return Job(plan, data.cohort, checkpoint=checkpoint)


def _figures(findings: Survey) -> str:
    """What a checkpoint of format 4 or earlier knows of its training cases."""
    cases = [
        (case.id, case.shape, case.raters, case.union_size, case.disputed_size, case.maximum)
        for case in findings.cases
        if case.split == "train"
    ]
    return hashlib.sha256(repr(cases).encode()).hexdigest()


def _announce(requested: Config, record: Record, cohort: Dataset) -> None:
    fingerprint = record.facts
    sizes = ", ".join(f"{len(patients)} {name}" for name, patients in record.patients.split.items())
    log.info("Patients: %s. Raters: %s.", sizes, ", ".join(fingerprint.raters))
    classes = f"labels={list(fingerprint.labels)}"
    if cohort.structures:
        classes = f"structures={','.join(cohort.structures)}, as {len(fingerprint.labels)} classes"
    log.info("From the data: channels=%d, %s", fingerprint.channels, classes)
    resolved = record.config.flat()
    for key, value in requested.flat().items():
        if value == "auto" and resolved.get(key, "auto") != "auto":
            log.info("  %s=%s", key, json.dumps(resolved[key], separators=(",", ":")).strip('"'))
    log.info("--set changes any of these. The manual's page on settings gives the rule for each.")
    if absent := [rater for rater in cohort.raters if rater not in fingerprint.raters]:
        log.warning("no training case has a mask by %s, who gets no prompt.", ", ".join(absent))
    if not record.patients.split["val"]:
        log.warning("no patient is in the val split, so training cannot show validation GED.")
