"""Deciding what is to be trained, and from what."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from diffoseg.bundle.card import METADATA
from diffoseg.bundle.configs import CONFIGS
from diffoseg.bundle.record import RECORD, WEIGHTS, Record, read_record
from diffoseg.bundle.writing import MODEL_FILES, versions
from diffoseg.config import Config
from diffoseg.data.cohort import Cohort
from diffoseg.data.source import DataSource
from diffoseg.data.validation.survey import Survey, survey
from diffoseg.inference.loading import load
from diffoseg.inference.model import Model
from diffoseg.inference.point_prompts.lesion_cases import as_lesion_crops
from diffoseg.networks.backbones import BackboneFactory, backbone_factory
from diffoseg.networks.methods import method_named
from diffoseg.training.cache import read_once
from diffoseg.training.derived_settings import derive_continued_spec, derive_spec
from diffoseg.training.objective import DiffusionLoss
from diffoseg.training.patch_transform import transform_name
from diffoseg.training.plan import Plan
from diffoseg.training.requests import TrainRequest
from diffoseg.training.workspace import Workspace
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
    cohort: Cohort | None
    earlier: Weights | None = None
    checkpoint: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A cohort holds readers, which cannot be sent to another process.
        return vars(self) | {"cohort": None}


def training_cohort(source: DataSource, config: Config) -> Cohort:
    """Of a dataset, only the training cases that it holds. The held-out ones stay as they are."""
    cohort = source.open(config.data).as_classes()
    if source.cases is None:
        return cohort
    entries = [e for e in cohort.entries if e.split != "train" or e.id in source.cases]
    if not any(entry.split == "train" for entry in entries):
        raise DiffosegError(
            "the dataset holds no case of the train split, and the others are held out.",
            'Make it with split="train", or move patients in splits.csv.',
            source.path,
        )
    return replace(cohort, entries=entries)


@dataclass(frozen=True)
class Planner:
    source: DataSource
    workspace: Workspace
    request: TrainRequest
    parts: UserParts
    stages: tuple[int, ...]

    def job(self, init: StrPath | Model | None, *, resume: bool, force: bool) -> Job | None:
        """None if there is nothing left to do."""
        workspace = self.workspace
        if resume and workspace.has_checkpoint():
            checkpoint = workspace.load()
            plan = Plan.model_validate_json(checkpoint["plan"])
            workspace.output.claim([WEIGHTS, RECORD, *CONFIGS.values(), METADATA], force=True)
            return Job(plan, self._reopened(plan), checkpoint=checkpoint)
        if resume and self._is_finished():
            workspace.refuse_stale_model()
            self._refuse_other_run(read_record(workspace.run))
            log.info("%s: this run is already finished.", workspace.run)
            return None
        if resume:
            log.info("%s: there is no checkpoint, so training starts afresh.", workspace.run)
        earlier = self._starting_model(init, force=force, resume=resume)
        requested = self.request.applied_to(earlier.config.as_request() if earlier else None)
        cohort = self._opened(requested)
        cohort = as_lesion_crops(cohort, earlier.spec) if earlier else cohort
        cohort = read_once(cohort, requested.train.cache_gb * 2**30)
        weights = earlier.network.state_dict() if earlier else None
        return Job(self._plan(requested, cohort, earlier), cohort, weights)

    def _opened(self, requested: Config) -> Cohort:
        # Reading the data can take minutes, so a mistyped network is refused first.
        method_named(requested.network.kind)
        if requested.network.backbone is not None:
            backbone_factory(requested.network.backbone, self.parts.backbone)
        return training_cohort(self.source, requested)

    def _is_finished(self) -> bool:
        run = self.workspace.run
        return (run / RECORD).is_file() and read_record(run).stages[-1]["stage"] >= self.stages[-1]

    def _refuse_other_run(self, record: Record) -> None:
        """A command that was killed as it started has left no trace but what it is asked for."""
        stored = record.config.flat()
        asked = self.request.applied_to(record.config.as_request()).flat()
        fix = "Pass --force in place of --resume to replace it, or choose another --out."
        for key, value in asked.items():
            # Training fits these to the data, so the record need not hold what was asked for.
            if value not in ("auto", stored.get(key)) and key != "train.patch_size":
                cause = f"holds a finished run with {key}={stored.get(key)}, not {value}."
                raise DiffosegError(cause, fix, self.workspace.run)
        cohort = training_cohort(self.source, record.config)
        cohort = as_lesion_crops(cohort, record.spec)
        if {entry.patient for entry in cohort.select("train")} != set(record.split["train"]):
            raise DiffosegError("holds a finished run on other patients.", fix, self.workspace.run)

    def _starting_model(
        self, init: StrPath | Model | None, *, force: bool, resume: bool
    ) -> Model | None:
        """The model that training continues, once it is sure that nothing will be lost."""
        run, output, backbone = self.workspace.run, self.workspace.output, self.parts.backbone
        if self.request.config is not None:
            output.protect([self.request.config])
        if self.workspace.has_checkpoint() and not force:
            raise DiffosegError(
                "holds an unfinished run.",
                "Pass --resume to continue it, or --force to start again.",
                run,
            )
        if init is not None or self.stages != (2,):
            earlier = None if init is None else load(init, device="cpu", backbone=backbone)
            if earlier is not None and self.stages != (2,):
                output.protect([earlier.path / WEIGHTS])
            output.claim([WEIGHTS, RECORD])
            # A run killed before its first checkpoint has left only a curve and a picture.
            output.claim(MODEL_FILES, force=force or resume)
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
        output.claim(MODEL_FILES, force=True)
        return earlier

    def _plan(self, requested: Config, cohort: Cohort, earlier: Model | None) -> Plan:
        findings = _checked(cohort)
        # The model reads all later data with these structures, in this order.
        named = requested.updated({"data.structures": cohort.structures})
        if earlier is None:
            spec = derive_spec(named, cohort, findings, self.parts.backbone)
        else:
            earlier.check_structures(cohort)
            spec = derive_continued_spec(named, earlier, cohort, findings)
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
            **self._origin(earlier, cohort),
        )
        if self.parts.check is not None:
            self.parts.check(record)
        _announce(requested, record, cohort)
        return Plan(
            requested=requested,
            record=record,
            stages=self.stages,
            data=_digest(findings),
            user_parts=self.parts.names,
        )

    def _origin(self, earlier: Model | None, cohort: Cohort) -> dict[str, Any]:
        if earlier is None:
            return {}
        if earlier.path.resolve() == self.workspace.run.resolve():
            return read_record(earlier.path).model_dump(include={"started_from", "trained_on"})
        return {
            "started_from": earlier.path.absolute().name,
            "trained_on": cohort.path.absolute().name,
        }

    def _reopened(self, plan: Plan) -> Cohort:
        asked = self.request.applied_to(plan.requested).flat() | self.parts.names
        stored = plan.requested.flat() | plan.user_parts
        for key in dict.fromkeys([*asked, *stored]):
            if asked.get(key) != stored.get(key):
                raise DiffosegError(
                    f"the interrupted run has {key}={stored.get(key)}, not {asked.get(key)}.",
                    "Resume it as it was, or start again with --force.",
                )
        cohort = as_lesion_crops(self._opened(plan.requested), plan.record.spec)
        cohort = read_once(cohort, plan.requested.train.cache_gb * 2**30)
        if _digest(_checked(cohort)) != plan.data:
            raise DiffosegError(
                "the training cases are not those that the interrupted run had.",
                "Resume on the same data, or start again with --force.",
                self.source.path,
            )
        return cohort


def _checked(cohort: Cohort) -> Survey:
    findings = survey(cohort, as_classes=True)
    findings.raise_problems()
    return findings


def _digest(findings: Survey) -> str:
    cases = [
        (case.id, case.shape, case.raters, case.union_size, case.disputed_size, case.maximum)
        for case in findings.cases
        if case.split == "train"
    ]
    return hashlib.sha256(repr(cases).encode()).hexdigest()


def _announce(requested: Config, record: Record, cohort: Cohort) -> None:
    fingerprint = record.facts
    sizes = ", ".join(f"{len(patients)} {name}" for name, patients in record.split.items())
    log.info("Patients: %s. Raters: %s.", sizes, ", ".join(fingerprint.raters))
    classes = f"labels={list(fingerprint.labels)}"
    if cohort.structures:
        classes = f"structures={','.join(cohort.structures)}, as {len(fingerprint.labels)} classes"
    log.info("From the data: channels=%d, %s", fingerprint.channels, classes)
    resolved = record.config.flat()
    for key, value in requested.flat().items():
        if value == "auto" and resolved[key] != "auto":
            log.info("  %s=%s", key, json.dumps(resolved[key], separators=(",", ":")).strip('"'))
    log.info("--set changes any of these. The manual's page on settings gives the rule for each.")
    if absent := [rater for rater in cohort.raters if rater not in fingerprint.raters]:
        log.warning("no training case has a mask by %s, who gets no prompt.", ", ".join(absent))
    if not record.split["val"]:
        log.warning("no patient is in the val split, so training cannot show validation GED.")
