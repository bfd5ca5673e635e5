"""Running a plan's stages in order, with checkpoints, and publishing the model after each."""

import logging
import signal
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from pydantic import model_validator

from diffoseg.bundle.record import Record, upgraded_config
from diffoseg.bundle.writing import write_bundle
from diffoseg.config import Config
from diffoseg.data.cohort import Cohort
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.networks.methods import build_network
from diffoseg.training.budget import stage_budget
from diffoseg.training.cache import CaseCache
from diffoseg.training.handlers.curve import Monitor, read_curve
from diffoseg.training.handlers.validation import MOST_CASES, Validation
from diffoseg.training.trainer import MultiRaterTrainer
from diffoseg.training.workspace import Workspace, deferred_signals
from diffoseg.utils.console import log
from diffoseg.utils.devices import advising_on_memory
from diffoseg.utils.distributed import DistributedContext
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.settings import Settings

Weights = dict[str, torch.Tensor]

# Kept back from a time budget, for the last validation and for saving.
_CLOSING_SHARE, _CLOSING_SECONDS = 0.05, 10


class Plan(Settings):
    """What a command set out to do. `data` is a fingerprint of the training cases."""

    requested: Config
    record: Record
    stages: tuple[int, ...]
    data: str

    @model_validator(mode="before")
    @classmethod
    def _as_old_as_its_record(cls, content: Any) -> Any:
        if not isinstance(content, dict) or not isinstance(content.get("record"), dict):
            return content
        version = content["record"].get("format")
        return content | {"requested": upgraded_config(content.get("requested"), version)}


class Stages:
    """Every process of the team trains. The leader alone validates and writes."""

    def __init__(
        self,
        plan: Plan,
        cohort: Cohort,
        workspace: Workspace,
        context: DistributedContext,
        started: float,
    ) -> None:
        self._plan, self._workspace, self._context = plan, workspace, context
        self._started = started
        self._spec = spec = plan.record.spec
        self._settings = spec.config.train
        self._curve: list[list[Any]] = []
        self._saved = started
        limit, cache = self._settings.cache_gb * 2**30, workspace.cache / str(context.rank)
        self._store = CaseCache(cohort.select("train"), spec, cache / "train", limit)
        held_out = cohort.select("val") if context.is_main else []
        order = np.random.default_rng(0).permutation(len(held_out))[:MOST_CASES]
        limit -= self._store.bytes_in_memory
        store = CaseCache([held_out[i].real() for i in order], spec, cache / "val", limit)
        self._validation = Validation(store, spec)

    def start(self, earlier: Weights | None) -> None:
        self._context.on_main(self._workspace.discard_checkpoints)
        if self._plan.stages == (2,):
            self._curve = read_curve(self._workspace.run, before_stage=2)
        if self._settings.minutes is not None and self._seconds_left() < 0:
            log.warning("reading the data took the whole budget, so the model will be untrained.")
        self._run(self._plan.stages, earlier, None)

    def resume(self, checkpoint: dict[str, Any]) -> None:
        snapshot = checkpoint["trainer"]
        log.info("Resuming stage %d after iteration %d.", snapshot["stage"], snapshot["done"])
        self._curve = checkpoint["curve"]
        self._started = time.monotonic() - checkpoint["spent"]
        self._run([s for s in self._plan.stages if s >= snapshot["stage"]], None, snapshot)

    def _run(
        self, stages: Sequence[int], earlier: Weights | None, snapshot: dict[str, Any] | None
    ) -> None:
        context = self._context
        fix = f"Lower train.batch_size, which is {self._settings.batch_size}, or train.patch_size."
        for stage in stages:
            network = self._network(stage, earlier)
            seconds = context.on_main(self._seconds_left)
            budget = stage_budget(self._settings, stage, self._plan.stages, seconds)
            with advising_on_memory(context.device, fix):
                trainer = MultiRaterTrainer(network, self._store, self._spec, budget, context)
                if snapshot is not None:
                    trainer.restore(snapshot)
                self._train(trainer)
            earlier, snapshot = context.on_main(partial(self._publish, trainer)), None
        context.on_main(self._workspace.discard_checkpoints)

    def _network(self, stage: int, earlier: Weights | None) -> MultiRaterNetwork:
        arguments = self._spec.network_arguments(prompts=stage == 2)
        network = build_network(**arguments, seed=self._spec.config.seed)
        if earlier is not None:
            stage1 = {
                name: w for name, w in earlier.items() if not name.startswith("prompt_block.")
            }
            network.load_state_dict(stage1, strict=False)
        return network

    def _seconds_left(self) -> float:
        total = 60 * (self._settings.minutes or 0)
        closing = min(_CLOSING_SHARE * total, _CLOSING_SECONDS)
        return total - closing - (time.monotonic() - self._started)

    def _train(self, trainer: MultiRaterTrainer) -> None:
        # Ignite would log each error that ends the loop, before the caller reports it.
        trainer.logger.setLevel(logging.CRITICAL)
        monitor = Monitor(trainer, self._validation, self._workspace.run, self._curve)
        if self._context.is_main:
            trainer.add_event_handler(Events.ITERATION_COMPLETED, monitor.update)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._keep_safe)
        with deferred_signals() as trainer.signals:
            with monitor.bar:
                trainer.agree()
                if trainer.budget.progress < 1:
                    trainer.run()
            if self._context.is_main:
                # With this checkpoint, a kill before the next stage's first one loses nothing.
                self._save(trainer)
        if late := self._context.largest([max(trainer.signals, default=0)])[0]:
            self._stop(trainer, int(late))
        if self._context.is_main:
            monitor.report()

    def _keep_safe(self, trainer: MultiRaterTrainer) -> None:
        if trainer.stop_signal:
            self._stop(trainer, trainer.stop_signal)
        if (
            self._context.is_main
            and time.monotonic() - self._saved >= self._settings.checkpoint_seconds
        ):
            self._save(trainer)

    def _stop(self, trainer: MultiRaterTrainer, number: int) -> None:
        if self._context.on_main(partial(self._save, trainer)):
            log.info("Stopped and saved. Run the same command with --resume to continue.")
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + number)

    def _save(self, trainer: MultiRaterTrainer) -> bool:
        self._saved = time.monotonic()
        return self._workspace.save(
            {
                "plan": self._plan.model_dump_json(),
                "trainer": trainer.snapshot(),
                "curve": self._curve,
                "spent": self._saved - self._started,
            }
        )

    def _publish(self, trainer: MultiRaterTrainer) -> Weights:
        summary = {
            "stage": trainer.stage,
            "iterations": trainer.budget.done,
            "seconds": round(trainer.budget.elapsed, 1),
            "device": self._context.device.type,
            "processes": self._context.size,
            "precision": "bfloat16" if trainer.bfloat16 else "float32",
        }
        record = self._plan.record
        record = record.model_copy(update={"stages": [*record.stages, summary]})
        self._plan = self._plan.model_copy(update={"record": record})
        try:
            write_bundle(self._workspace.run, record, trainer.average.network)
        except OSError as error:
            raise DiffosegError(
                f"the model could not be written ({error.strerror}). Any earlier one is kept.",
                "Free some space, then run the same command with --resume.",
                self._workspace.run,
            ) from None
        return {name: w.cpu() for name, w in trainer.average.network.state_dict().items()}
