"""A run that trains a segmentation model: what it learns, from what, and whether it may."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from diffoseg.bundle import pipeline
from diffoseg.bundle.migrations import upgraded_config
from diffoseg.bundle.patients import Patients, without
from diffoseg.bundle.record import (
    WEIGHTS,
    Record,
    model_folder,
    read_record,
    read_record_as,
    weights_digest,
)
from diffoseg.bundle.writing import PICTURE, versions, write_bundle
from diffoseg.config import Config
from diffoseg.data.opening import DataSource
from diffoseg.loading import load
from diffoseg.model import Model
from diffoseg.networks.backbones import BackboneFactory, backbone_factory
from diffoseg.networks.methods import method_named
from diffoseg.networks.pretrained import stored_name
from diffoseg.training.balance import tell_shares
from diffoseg.training.budget import Budget
from diffoseg.training.cases import CaseCache, TrainingData
from diffoseg.training.objective import Loss, Objective
from diffoseg.training.own_code import code_digest
from diffoseg.training.patches import PatchBatches, RaterQuantiles, transform_name
from diffoseg.training.pretrained import DEPTH, SOURCE, for_its_resnet, new_start
from diffoseg.training.readings import Readings
from diffoseg.training.run_folder import RunFolder
from diffoseg.training.settings import GivenSettings, announce, refuse_unused, turned_off
from diffoseg.training.trainer import Stage, Weights
from diffoseg.utils.console import log
from diffoseg.utils.distributed import DistributedContext
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath

_MOST_VALIDATION_CASES = 128
_PATCHES_PER_NEGATIVE = 4
_FIRST_PATCH_SHARE = 0.75


@dataclass
class TrainingRun:
    """The arguments of `train`, and once it is prepared, the model's record and its cases.

    A run of another network replaces `opened`, `completed`, `read`, `stage` and `write`.

    Attributes:
        check: May refuse the record of a new run, before anything is trained.
        requested: The settings, with `auto` still in them. `record` has them derived.
    """

    source: DataSource
    folder: RunFolder
    given: GivenSettings
    stages: tuple[int, ...] = (1, 2)
    init: StrPath | Model | None = None
    backbone: BackboneFactory | None = None
    transform: Callable[[Any], Any] | None = None
    loss: Loss | None = None
    check: Callable[[Record], None] = lambda record: None
    record_type: ClassVar[type[Record]] = Record

    def __post_init__(self) -> None:
        parts = {"transform": self.transform, "loss": self.loss}
        # No checkpoint can hold the user's code, so it keeps the names.
        self._user_parts = {k: transform_name(v) for k, v in parts.items() if v is not None}
        self._code = code_digest([self.transform, self.loss], deep=False)
        self.checkpoint: dict[str, Any] | None = None
        self._weights: Weights | None = None
        self._data: TrainingData | None = None

    def prepare(self, context: DistributedContext) -> bool:
        self._device = context.device
        # A GPU takes as long over small patches, and a user's transform may expect one size.
        self._patches_grow = context.device.type == "cpu" and self.transform is None
        if not context.on_main(self._decide):
            return False
        plan, self._weights, self.checkpoint = context.on_main(
            lambda: (self.plan(), self._weights, self.checkpoint)
        )
        self._follow(plan)
        self.settings, self.seed = self.record.config.train, self.record.config.seed
        data = context.each(lambda: self._data or self._reopened(self.requested, self.record))
        context.each(lambda: self.read(data, validates=context.is_main))
        return True

    def plan(self) -> str:
        requested = self.requested.updated(without(self.record.patients.withheld))
        parts = {"requested": requested, "record": self.record}
        plan = {name: each.model_dump(mode="json") for name, each in parts.items()}
        own = {"user_parts": self._user_parts, "code": self._code}
        return json.dumps({**plan, "stages": self.stages, **own})

    def stage(
        self, number: int, earlier: Weights | None, budget: Budget, context: DistributedContext
    ) -> Stage:
        """Stage I trains the network. Stage II adds the prompt block, and trains that."""
        spec, config = self.record.spec, self.record.config
        by_name = number == 2 or config.train.early_prompts
        network = pipeline.new_network(spec, self.backbone, prompts=by_name)
        start = (earlier or self._weights or {}).items()
        kept = {name: weight for name, weight in start if not name.startswith("prompt_block.")}
        network.load_state_dict(kept, strict=False)
        network.place(context.device)
        if config.train.compile:
            network.compile_core()
        learner = network.prompt_block if number == 2 and config.train.freeze_stage1 else network
        count = -(-config.train.batch_size // context.size)
        learns_presence = network.options.spotter and learner is network
        negatives = -(-count // _PATCHES_PER_NEGATIVE) if learns_presence else 0
        quantiles = RaterQuantiles(self._cache.areas) if config.network.local else None
        batches = PatchBatches(
            self._cache,
            self._readings,
            config,
            count,
            negatives,
            self.transform,
            quantiles,
            by_name,
        )
        first, full = config.train.first_patch_size, config.train.patch_size
        # Small patches buy more iterations, so they are of use only against the clock.
        grows = number == 1 and self._patches_grow and budget.iterations is None
        early = tuple(map(min, first, full)) if first and grows else full

        def batch(key: tuple[int, ...]) -> Any:
            return batches(key, early if budget.progress < _FIRST_PATCH_SHARE else full)

        late = partial(budget.in_last, config.train.denoiser_share if number == 1 else 1)
        objective = Objective(network, spec, self.loss, negatives, number, late)
        return Stage(network, learner, batch, objective, objective.in_bfloat16)

    def write(self, network: Any) -> None:
        self.summaries[-1] |= self._user_parts
        if self.summaries[-1]["stage"] == 1 and network.prompt_block is not None:
            network = copy.deepcopy(network)
            network.prompt_block = None
        with self.folder.writing(PICTURE) as folder:
            write_bundle(folder, self.record, network, self.folder.output)

    def opened(self, config: Config, record: Record | None, *, is_same_run: bool) -> TrainingData:
        return TrainingData(self.source, config, self.given.named, record, is_same_run=is_same_run)

    def completed(self, record: Record, data: TrainingData) -> Record:
        """A new run's record as it is stored, once the user has been told of it."""
        announce(self.requested, record, data.dataset)
        return record

    def read(self, data: TrainingData, *, validates: bool) -> None:
        spec, folder, limit = self.record.spec, self.folder.path, self.settings.cache_gb * 2**30
        self._cache = CaseCache(data.dataset.select("train"), spec, folder, limit)
        present = ~np.isnan(self._cache.areas)
        self._readings = Readings(present, np.array(self._cache.undrawn), data.repeats, data.groups)
        if data.groups and validates:
            tell_shares(data.groups)
        held_out = data.dataset.select("val") if validates else []
        order = np.random.default_rng(0).permutation(len(held_out))[:_MOST_VALIDATION_CASES]
        entries = [held_out[index].real() for index in order]
        self.validation = CaseCache(entries, spec, folder, limit - self._cache.bytes_in_memory)

    def _follow(self, plan: str) -> dict[str, Any]:
        """Take up a `plan`, of any release."""
        stored = json.loads(plan)
        requested = upgraded_config(stored["requested"], stored["record"].get("format"))
        self.requested: Config = Config.model_validate(requested)
        self.record: Record = self.record_type.model_validate(stored["record"])
        # The trainer adds to the record's own list.
        self.stages, self.summaries = tuple(stored["stages"]), self.record.stages
        return stored

    def _decide(self) -> bool:
        """Resume, start, or find that there is nothing left to do."""
        folder = self.folder
        if folder.resume and folder.has_checkpoint():
            self._resume()
            return True
        if folder.resume and folder.has_model():
            record = read_record_as(self.record_type, folder.path, folder.kind.record)
            if record.stages[-1]["stage"] >= self.stages[-1]:
                folder.refuse_stale_model()
                self._refuse_other_run(record)
                log.info("%s: this run is already finished.", folder.path)
                return False
        if folder.resume:
            log.info("%s: there is no checkpoint, so training starts afresh.", folder.path)
        self._start(self._starting_model())
        return True

    def _starting_model(self) -> Model | None:
        """The model that training continues, once it is sure that nothing will be lost."""
        folder, inputs = self.folder, [self.given.config] if self.given.config else []
        if folder.has_checkpoint() and not folder.force:
            fix = "Pass --resume to continue it, or --force to start again."
            raise DiffosegError("holds an unfinished run.", fix, folder.path)
        continues = self.init is None and self.stages == (2,)
        if continues and not folder.has_model():
            raise DiffosegError(
                "holds no Stage I model for Stage II to start from.",
                "Train --stage 1 here first, or name a model with --init.",
                folder.path,
            )
        start = folder.path if continues else self.init
        earlier = None if start is None else load(start, device="cpu", backbone=self.backbone)
        if earlier and continues and earlier.raters and not folder.force:
            raise DiffosegError(
                "already has a Stage II.",
                "Pass --force to train it again, or name it with --init and choose another --out.",
                folder.path,
            )
        if earlier and self.stages != (2,):
            inputs.append(earlier.path / WEIGHTS)
        folder.claim(inputs, continues=continues)
        return earlier

    def _start(self, earlier: Model | None) -> None:
        before = read_record(earlier.path) if earlier else None
        base = earlier.config if earlier else None
        self.requested = requested = self.given.applied_to(base)
        given, unused = self.given.changes(base), requested.unused()
        self._check_network()
        is_timed = requested.train.minutes is not None and 1 in self.stages
        if requested.train.first_patch_size and not (is_timed and self._patches_grow):
            needs = "Stage I on a CPU, --minutes, and no transform of yours"
            unused["train.first_patch_size"] = needs
        refuse_unused(given, unused)
        self._data = data = self.opened(requested, before, is_same_run=False)
        kept = {*given, *(self.given.overrides or {})}
        spec = data.spec(
            for_its_resnet(requested, earlier), earlier, self.backbone, kept, self._device
        )
        refuse_unused(given, spec.config.unused() | turned_off(requested, spec.config))
        spec, self._weights = (
            (spec, earlier.network.state_dict()) if earlier else new_start(spec, requested, given)
        )
        origin: dict[str, Any] = {}
        if before and earlier and earlier.path.resolve() == self.folder.path.resolve():
            origin = before.model_dump(include={"started_from", "init_digest"})
        elif earlier:
            name, digest = earlier.path.absolute().name, weights_digest(earlier.network)
            origin = {"started_from": name, "init_digest": digest}
        record = Record(
            config=spec.config,
            facts=spec.fingerprint,
            patients=before.patients if before else Patients(),
            stages=before.stages if before else [],
            versions=versions(),
            **origin,
        )
        self.check(record := data.noted_in(record))
        self.record = self.completed(record, data)

    def _resume(self) -> None:
        """Take up the interrupted run, if it is the one that is asked for."""
        stages, self.checkpoint = self.stages, self.folder.load()
        plan = self._follow(self.checkpoint["plan"])
        self.folder.claim_to_resume()
        fix = "Resume it as it was, or start again with --force."
        asked = self.given.applied_to(self.requested).flat() | self._user_parts
        stored = self.requested.flat() | plan.get("user_parts", {})
        withheld = without(self.record.patients.withheld)
        for key in asked | stored:
            if asked.get(key) != stored.get(key) and key not in withheld:
                cause = f"the interrupted run has {key}={stored.get(key)}, not {asked.get(key)}."
                raise DiffosegError(cause, fix)
        if plan.get("code", self._code) != self._code:
            raise DiffosegError(
                "the transform or the loss is not as it was when the interrupted run began.",
                "Make each anew as it was, or start again with --force.",
            )
        if len(stages) == 1 and stages != self.stages:
            raise DiffosegError(f"the interrupted run is not --stage {stages[0]}.", fix)
        if self._has_other_init(self.record):
            raise DiffosegError("the interrupted run started from other weights.", fix)
        self._check_network()
        self._data = data = self._reopened(self.requested, self.record)
        # This checks the cases too. Only a checkpoint before format 5 has figures to compare.
        figures, before_format_5 = data.figures(), plan.get("data")
        if not (figures == before_format_5 if before_format_5 else data.is_that_of(self.record)):
            raise DiffosegError(
                "the training cases are not those that the interrupted run had.",
                "Resume on the same data, or start again with --force.",
                self.source.path,
            )
        if before_format_5:  # From here on it is a run of today's format.
            self.record = data.noted_in(self.record)

    def _refuse_other_run(self, record: Record) -> None:
        """A command that was killed as it started has left no trace but what it is asked for."""
        stored, path = record.config.flat(), self.folder.path
        fix = "Pass --force in place of --resume to replace it, or choose another --out."
        # Training fits these to the data, so the record need not hold what was asked for.
        fitted = {"train.patch_size", "data.legend", DEPTH, *without(record.patients.withheld)}
        for key, value in self.given.applied_to(record.config).flat().items():
            value = stored_name(value) if value and key == SOURCE else value
            if value not in ("auto", stored.get(key, value)) and key not in fitted:
                cause = f"holds a finished run with {key}={stored[key]}, not {value}."
                raise DiffosegError(cause, fix, path)
        if self._has_other_init(record):
            raise DiffosegError("holds a finished run that started from other weights.", fix, path)
        if not self._reopened(record.config, record).is_that_of(record):
            cause = "holds a finished run on other patients, images or masks."
            raise DiffosegError(cause, fix, path)

    def _has_other_init(self, record: Record) -> bool:
        if self.init is None or record.cases_digest is None:  # Before format 5, none was noted.
            return False
        folder = self.init.path if isinstance(self.init, Model) else model_folder(self.init)
        if folder.resolve() == self.folder.path.resolve():
            return False
        return weights_digest(load(self.init, backbone=self.backbone).network) != record.init_digest

    def _check_network(self) -> None:
        # Reading the data can take minutes, so a mistyped network is refused first.
        network = self.requested.network
        method_named(network.kind)
        if network.backbone is not None:
            backbone_factory(network.backbone, self.backbone)

    def _reopened(self, requested: Config, record: Record) -> TrainingData:
        return self.opened(self.given.applied_to(requested), record, is_same_run=True)
