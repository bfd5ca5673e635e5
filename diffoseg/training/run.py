"""Running a plan's stages in order."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events

from diffoseg.bundle.pipeline import new_network
from diffoseg.data.dataset import Dataset
from diffoseg.data.opening import Data, DataSource
from diffoseg.model import Model, load
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.training.budget import stage_budget
from diffoseg.training.cache import CaseCache
from diffoseg.training.handlers.bundle import BundleHandler
from diffoseg.training.handlers.checkpoint import CheckpointHandler
from diffoseg.training.handlers.curve import read_curve
from diffoseg.training.handlers.progress import ProgressHandler
from diffoseg.training.plan import RunState
from diffoseg.training.planning import Job, Planner, UserParts, Weights
from diffoseg.training.run_folder import RunFolder
from diffoseg.training.settings import GivenSettings
from diffoseg.training.trainer import MultiRaterTrainer
from diffoseg.utils.console import log
from diffoseg.utils.devices import DeviceName, advising_on_memory
from diffoseg.utils.distributed import DistributedContext, distributed_context
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath

_MOST_VALIDATION_CASES = 128
# The most of a time budget that reading the data can use up.
_READING_SHARE = 0.5
# Kept back from a time budget, for the last validation and for saving.
_CLOSING_SHARE, _CLOSING_SECONDS = 0.05, 10


class RunTrainer(MultiRaterTrainer):
    """The trainer of a run folder. After `train_handlers` come those that report and save."""

    def __init__(self, train_handlers: Sequence[Any] = ()) -> None:
        progress = ProgressHandler()
        super().__init__([*train_handlers, progress, CheckpointHandler()])
        # A stage's last report takes a while, so it follows the last checkpoint.
        self.add_event_handler(Events.COMPLETED, progress.report)
        BundleHandler().attach(self)

    def fit(
        self,
        data: "Data | DataSource",
        out: StrPath,
        request: GivenSettings,
        parts: UserParts,
        *,
        stages: tuple[int, ...],
        init: StrPath | Model | None,
        resume: bool,
        force: bool,
        device: DeviceName,
    ) -> Model:
        """Every process trains. The main one alone plans, validates and writes."""
        started, source = time.monotonic(), DataSource.of(data)
        if resume and force:
            cause = "both resume and force are given."
            raise DiffosegError(cause, "Continue the run, or replace it.")
        with distributed_context(device) as context, ExitStack() as lock:
            workspace = RunFolder(Path(out), force=force, resume=resume)
            context.on_main(lambda: lock.enter_context(workspace.locked()))
            planner = Planner(
                source, workspace, request, parts, stages, context.device.type == "cpu"
            )
            job = context.on_main(lambda: planner.job(init, resume=resume, force=force))
            if job is not None:
                cohort = context.each(lambda: job.cohort or planner.cohort_of(job.plan))
                cache = context.each(partial(self._read, job, cohort, workspace, context, started))
                self._run_stages(job, cache, parts, context)
        return load(workspace.run, device=context.device, backbone=parts.backbone)

    def _read(
        self,
        job: Job,
        cohort: Dataset,
        workspace: RunFolder,
        context: DistributedContext,
        started: float,
    ) -> CaseCache:
        spec = job.plan.record.spec
        limit, folder = spec.config.train.cache_gb * 2**30, workspace.run
        cache = CaseCache(cohort.select("train"), spec, folder, limit)
        held_out = cohort.select("val") if context.is_main else []
        order = np.random.default_rng(0).permutation(len(held_out))[:_MOST_VALIDATION_CASES]
        entries = [held_out[index].real() for index in order]
        validation = CaseCache(entries, spec, folder, limit - cache.bytes_in_memory)
        self.run_state = RunState(job.plan, workspace, validation, started)
        return cache

    def _run_stages(
        self, job: Job, cache: CaseCache, parts: UserParts, context: DistributedContext
    ) -> None:
        run, spec = self.run_state, job.plan.record.spec
        settings, earlier = spec.config.train, job.earlier
        snapshot = self._begin(job, context)
        stages = [s for s in job.plan.stages if snapshot is None or s >= snapshot["stage"]]
        # A run that resumes in Stage II has its Stage I in the record.
        iterations = run.plan.record.stages[-1]["iterations"] if stages != [*job.plan.stages] else 0
        fix = f"Lower train.batch_size, which is {settings.batch_size}, or train.patch_size."
        self.state.metrics.clear()
        for stage in stages:
            network = _from_stage_one(
                new_network(spec, parts.backbone, prompts=stage == 2), earlier
            )
            seconds = context.on_main(self._seconds_left)
            budget = stage_budget(settings, stage, job.plan.stages, seconds)
            with advising_on_memory(context.device, fix):
                self.prepare_stage(
                    network,
                    cache,
                    spec,
                    budget,
                    context,
                    transform=parts.transform,
                    loss=parts.loss,
                )
                if snapshot is not None:
                    self.restore(snapshot)
                self.run_stage(iterations)
            earlier, snapshot = context.on_main(self._averaged_weights), None
            iterations += budget.done
        context.on_main(run.workspace.finish)

    def _begin(self, job: Job, context: DistributedContext) -> dict[str, Any] | None:
        """Take up the curve and the clock, and return the trainer's snapshot if there is one."""
        run = self.run_state
        context.on_main(partial(run.workspace.begin, job.plan.stages, resumed=bool(job.checkpoint)))
        if job.checkpoint is not None:
            snapshot = job.checkpoint["trainer"]
            log.info("Resuming stage %d after iteration %d.", snapshot["stage"], snapshot["done"])
            run.curve = job.checkpoint["curve"]
            run.started = time.monotonic() - job.checkpoint["spent"]
            return snapshot
        if job.plan.stages == (2,):
            run.curve = read_curve(run.workspace.run, before_stage=2)
        if minutes := job.plan.record.config.train.minutes:
            late = time.monotonic() - run.started - 60 * minutes * _READING_SHARE
            if late > 0:
                run.started += late
                log.info("Reading took over half of the budget. Training still gets its half.")
        return None

    def _seconds_left(self) -> float:
        total = 60 * (self.run_state.plan.record.config.train.minutes or 0)
        closing = min(_CLOSING_SHARE * total, _CLOSING_SECONDS)
        return total - closing - (time.monotonic() - self.run_state.started)

    def _averaged_weights(self) -> Weights:
        return {name: w.cpu() for name, w in self.average.network.state_dict().items()}


def _from_stage_one(network: MultiRaterNetwork, earlier: Weights | None) -> MultiRaterNetwork:
    if earlier is not None:
        kept = {name: w for name, w in earlier.items() if not name.startswith("prompt_block.")}
        network.load_state_dict(kept, strict=False)
    return network
