"""Running a plan's stages in order, with checkpoints, and publishing the model after each."""

import logging
import signal
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Events

from diffoseg.config import Config
from diffoseg.console import log
from diffoseg.data.cohort import Cohort
from diffoseg.errors import DiffosegError
from diffoseg.inference.stored import Record
from diffoseg.networks.base import DiffusionNetwork
from diffoseg.networks.building import build_network
from diffoseg.settings import Settings
from diffoseg.training.budget import stage_budget
from diffoseg.training.bundle import write_bundle
from diffoseg.training.checkpoints import Workspace, deferred_signals
from diffoseg.training.monitor import Monitor, read_curve
from diffoseg.training.store import CaseStore
from diffoseg.training.trainer import StageTrainer
from diffoseg.training.validation import MOST_CASES, Validation

# Kept back from a time budget, for the last validation and for saving.
_CLOSING_SHARE, _CLOSING_SECONDS = 0.05, 10


class Plan(Settings):
    """What a command set out to do. `data` is a fingerprint of the training cases."""

    requested: Config
    record: Record
    stages: tuple[int, ...]
    data: str


class Stages:
    def __init__(
        self, plan: Plan, cohort: Cohort, workspace: Workspace, device: torch.device, started: float
    ) -> None:
        self._plan, self._workspace, self._device = plan, workspace, device
        self._started = started
        self._description = description = plan.record.description
        self._settings = description.config.train
        self._curve: list[list[Any]] = []
        self._saved = started
        limit = self._settings.cache_gb * 2**30
        self._store = CaseStore(
            cohort.select("train"), description, workspace.cache / "train", limit
        )
        held_out = [entry for entry in cohort.entries if entry.split == "val"]
        order = np.random.default_rng(0).permutation(len(held_out))[:MOST_CASES]
        limit -= self._store.bytes_in_memory
        store = CaseStore([held_out[i] for i in order], description, workspace.cache / "val", limit)
        self._validation = Validation(store, description)

    def start(self, earlier: DiffusionNetwork | None) -> None:
        self._workspace.discard_checkpoints()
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
        self,
        stages: Sequence[int],
        earlier: DiffusionNetwork | None,
        snapshot: dict[str, Any] | None,
    ) -> None:
        for stage in stages:
            network = self._network(stage, earlier)
            budget = stage_budget(self._settings, stage, self._plan.stages, self._seconds_left())
            trainer = StageTrainer(network, self._store, self._description, budget, self._device)
            if snapshot is not None:
                trainer.restore(snapshot)
            self._train(trainer)
            self._publish(trainer)
            earlier, snapshot = trainer.average.network, None
        self._workspace.discard_checkpoints()

    def _network(self, stage: int, earlier: DiffusionNetwork | None) -> DiffusionNetwork:
        arguments = self._description.network_arguments(prompts=stage == 2)
        network = build_network(**arguments, seed=self._description.config.seed)
        if earlier is not None:
            weights = earlier.state_dict().items()
            stage1 = {name: w for name, w in weights if not name.startswith("prompt_block.")}
            network.load_state_dict(stage1, strict=False)
        return network

    def _seconds_left(self) -> float:
        total = 60 * (self._settings.minutes or 0)
        closing = min(_CLOSING_SHARE * total, _CLOSING_SECONDS)
        return total - closing - (time.monotonic() - self._started)

    def _train(self, trainer: StageTrainer) -> None:
        monitor = Monitor(trainer, self._validation, self._workspace.run, self._curve)
        # Ignite would log each error that ends the loop, before the caller reports it.
        trainer.logger.setLevel(logging.CRITICAL)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, monitor.update)
        with deferred_signals() as signals, monitor.bar:
            trainer.add_event_handler(Events.ITERATION_COMPLETED, self._keep_safe, signals)
            try:
                if trainer.budget.progress < 1:
                    trainer.run()
            except torch.OutOfMemoryError:
                raise DiffosegError(
                    f"{self._device} ran out of memory.",
                    f"Lower train.batch_size, which is {self._settings.batch_size}, "
                    "or train.patch_size.",
                ) from None
        # With this checkpoint, a kill before the next stage's first one loses nothing.
        self._save(trainer)
        monitor.report()

    def _keep_safe(self, trainer: StageTrainer, signals: list[int]) -> None:
        if signals:
            if self._save(trainer):
                log.info("Stopped and saved. Run the same command with --resume to continue.")
            if signals[0] == signal.SIGINT:
                raise KeyboardInterrupt
            raise SystemExit(128 + signals[0])
        if time.monotonic() - self._saved >= self._settings.checkpoint_seconds:
            self._save(trainer)

    def _save(self, trainer: StageTrainer) -> bool:
        self._saved = time.monotonic()
        return self._workspace.save(
            {
                "plan": self._plan.model_dump_json(),
                "trainer": trainer.snapshot(),
                "curve": self._curve,
                "spent": self._saved - self._started,
            }
        )

    def _publish(self, trainer: StageTrainer) -> None:
        summary = {
            "stage": trainer.stage,
            "iterations": trainer.budget.done,
            "seconds": round(trainer.budget.elapsed, 1),
            "device": self._device.type,
            "precision": "bfloat16" if trainer.bfloat16 else "float32",
        }
        record = self._plan.record
        record = record.model_copy(update={"stages": [*record.stages, summary]})
        self._plan = self._plan.model_copy(update={"record": record})
        write_bundle(self._workspace.run, record, trainer.average.network)
