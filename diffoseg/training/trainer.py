"""The training loop, with its budget, reports and checkpoints. It knows nothing of masks."""

import itertools
import logging
import math
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from ignite.engine import Engine, EventEnum, Events
from monai import engines
from monai.handlers import EarlyStopHandler
from rich.progress import BarColumn, Progress, TextColumn
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from diffoseg.config.training import TrainSettings
from diffoseg.training.budget import Budget, learning_rate, stage_budget
from diffoseg.training.optimiser import MovingAverage, Optimiser
from diffoseg.training.run_folder import RunFolder
from diffoseg.utils.console import console, log, shows_progress
from diffoseg.utils.devices import DeviceName, advising_on_memory, keep_freed_memory
from diffoseg.utils.distributed import DistributedContext, distributed_context
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.rng import global_seed, seeded

Weights = dict[str, Tensor]

# Looking at the loss makes the host wait for a GPU, so it is done only this often.
_CHECK_EVERY = 25
# Healthy runs stay far below both. Adam can blow a network up without ever reaching infinity.
_DIVERGED_LOSS, _DIVERGED_WEIGHT = 1e6, 1000
# The most of a time budget that reading the data can use up.
_READING_SHARE = 0.5
# Kept back from a time budget, for the last validation and for saving.
_CLOSING_SHARE, _CLOSING_SECONDS = 0.05, 10
_REPORTS_PER_STAGE = 8
_SECONDS_BETWEEN_REPORTS = (20, 1800)


class TrainerEvents(EventEnum):
    """`REPORT` comes a few times a stage and at its end, in the main process alone."""

    REPORT = "report"


@dataclass(frozen=True)
class Stage:
    """What one stage trains. The loss is `objective(batch(key), generator)`.

    Attributes:
        learner: The part of `network` whose weights change.
        batch: Cuts it on the host, from the key (seed, stage, iteration, rank) alone.
    """

    network: nn.Module
    learner: nn.Module
    batch: Callable[[tuple[int, ...]], Any]
    objective: nn.Module
    bfloat16: bool = False


class Run(Protocol):
    """What the trainer needs of a run. `TrainingRun` is that of a segmentation model.

    Attributes:
        checkpoint: What to resume from, if anything.
        summaries: Of the stages that are finished.
    """

    folder: RunFolder
    stages: tuple[int, ...]
    settings: TrainSettings
    seed: int
    checkpoint: dict[str, Any] | None
    summaries: list[dict[str, Any]]

    def prepare(self, context: DistributedContext) -> bool:
        """Read the data, in the locked folder. False if there is nothing left to train."""

    def plan(self) -> str:
        """What a checkpoint keeps of the run itself."""

    def stage(
        self, number: int, earlier: Weights | None, budget: Budget, context: DistributedContext
    ) -> Stage:
        """`earlier` are the weights that this command's previous stage ended with."""

    def write(self, network: Any) -> None:
        """Store the model, after each stage."""


class Trainer(engines.Trainer):
    """A MONAI engine. `state.epoch` is the stage, and `state.iteration` counts on through both.

    Each iteration's randomness comes from (seed, stage, iteration, rank) alone, so a resumed run
    continues exactly. The processes of `torchrun` share each batch, and the main one alone writes.

    Attributes:
        loss: The mean over the last few iterations.
        curve: The rows that a handler has added, which checkpoints keep.
        validation: A handler's few words on the latest validation, for the log.
    """

    def __init__(self, train_handlers: Sequence[Any] = ()) -> None:
        super().__init__("cpu", 1, (), event_names=[TrainerEvents], decollate=False)
        self.logger.addFilter(_without_errors)
        for handler in train_handlers:
            if isinstance(handler, type) or not hasattr(handler, "attach"):
                raise DiffosegError(
                    f"{handler!r} is not a handler.", "Pass objects that have attach(engine)."
                )
            if isinstance(handler, EarlyStopHandler):
                handler.set_trainer(self)
            handler.attach(self)
        self.add_event_handler(Events.ITERATION_COMPLETED, self._report_and_save)

    def fit(self, run: Run, device: DeviceName = None) -> None:
        """Train the stages of `run` that are left."""
        self.training_run, self._started = run, time.monotonic()
        with distributed_context(device) as self.context, ExitStack() as lock:
            on_main = self.context.on_main
            on_main(lambda: lock.enter_context(run.folder.locked()))
            if not run.prepare(self.context):
                return
            on_main(lambda: run.folder.begin(run.stages, resumed=bool(run.checkpoint)))
            keep_freed_memory()
            snapshot, weights = self._take_up(run), None
            fix = f"Lower train.batch_size, now {run.settings.batch_size}, or train.patch_size."
            for self.stage in [s for s in run.stages if not snapshot or s >= snapshot["stage"]]:
                with advising_on_memory(self.context.device, fix):
                    self._start_stage(run, weights)
                    if snapshot:
                        self._restore(snapshot)
                    self._train_stage(run)
                    self._report()
                run.summaries.append(self._summary())
                weights, snapshot = on_main(self._write), None
            on_main(run.folder.finish)

    def _take_up(self, run: Run) -> dict[str, Any] | None:
        """Set the clock and the curve, and return the snapshot to resume from."""
        self.state.metrics.clear()
        self.validation = ""
        if run.checkpoint is not None:
            snapshot, self.curve = run.checkpoint["trainer"], run.checkpoint["curve"]
            log.info("Resuming stage %d after iteration %d.", snapshot["stage"], snapshot["done"])
            self._started = time.monotonic() - run.checkpoint["spent"]
            return snapshot
        self.curve = run.folder.curve(before_stage=run.stages[0])
        latest = time.monotonic() - 60 * (run.settings.minutes or math.inf) * _READING_SHARE
        if self._started < latest:
            self._started = latest
            log.info("Reading took over half of the budget. Training still gets its half.")
        return None

    def _start_stage(self, run: Run, earlier: Weights | None) -> None:
        settings, context = run.settings, self.context
        total = 60 * (settings.minutes or 0)
        total -= min(_CLOSING_SHARE * total, _CLOSING_SECONDS)
        left = context.on_main(lambda: total - (time.monotonic() - self._started))
        self.budget = stage_budget(settings, self.stage, run.stages, left)
        self._parts = parts = run.stage(self.stage, earlier, self.budget, context)
        self.network = parts.network
        _train_only(parts.learner, self.network)
        self.average = MovingAverage(self.network, settings.moving_average)
        self.optimizer = Optimiser(parts.learner, settings)
        self._objective = parts.objective
        if context.size > 1:
            # A 1 x 1 kernel is in both layouts at once, which PyTorch takes for a mismatch.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            # A denoiser may join late, and MONAI's U-Net holds layers that it never uses.
            self._objective = DistributedDataParallel(parts.objective, find_unused_parameters=True)
        self.loss = math.nan
        self._losses: list[Tensor] = []

    def _train_stage(self, run: Run) -> None:
        """Use up the budget, and save."""
        budget, state = self.budget, self.state
        before = 0 if self.stage == run.stages[0] else run.summaries[-1]["iterations"]
        state.device, state.rank = self.context.device, self.context.rank
        state.epoch, state.max_epochs = self.stage - 1, self.stage
        state.iteration = before + budget.done
        state.epoch_length = budget.iterations and before + budget.iterations
        self.data_loader = DataLoader(
            range(sys.maxsize),  # type: ignore[arg-type]
            batch_size=None,
            sampler=itertools.islice(itertools.count(), budget.done, budget.iterations),
            collate_fn=lambda iteration: self._parts.batch(self._key(iteration)),
            generator=seeded(0),  # Or the loader would draw from PyTorch's global one.
        )
        columns = (f"Stage {'I' * self.stage}", BarColumn(), TextColumn("{task.description}"))
        self._bar = Progress(
            *columns, console=console, transient=True, disable=not shows_progress()
        )
        self._task = self._bar.add_task("", total=1)
        with _deferred_signals() as self._signals, self._bar:
            self._agree()
            self._saved, self._reported = time.monotonic(), (budget.progress, budget.elapsed)
            if budget.progress < 1:
                engines.Trainer.run(self)
            else:
                self.fire_event(Events.STARTED)
                self.fire_event(Events.COMPLETED)
            # With this checkpoint, a kill before the next stage's first one loses nothing.
            self.context.on_main(self._save)
        self._agree()
        self._stop_if_signalled()

    def _key(self, iteration: Any) -> tuple[int, ...]:
        return self.training_run.seed, self.stage, iteration, self.context.rank

    def _iteration(self, engine: Engine, batchdata: Any) -> Any:
        budget, device = self.budget, self.context.device
        key = self._key(budget.done)
        with global_seed(*key, "layers", device=device):
            loss = self._objective(batchdata, seeded(*key, device=device))
        # A list, as MONAI's handlers expect of a trainer.
        self.state.output = [{"loss": loss.detach()}]
        self.fire_event(engines.IterationEvents.LOSS_COMPLETED)
        self._parts.learner.zero_grad()
        loss.backward()
        self.fire_event(engines.IterationEvents.BACKWARD_COMPLETED)
        # Gradients are not clipped: that favours empty masks, whose gradients are small.
        self.optimizer.step(learning_rate(self.training_run.settings, budget))
        self.average.update(budget.done)
        budget.done += 1
        self._losses.append(loss.detach())
        self.fire_event(engines.IterationEvents.MODEL_COMPLETED)
        self._agree()
        if budget.progress >= 1:
            self.terminate_epoch()
        if budget.progress >= 1 or len(self._losses) >= _CHECK_EVERY:
            self._check_health()
        return self.state.output

    def _report_and_save(self) -> None:
        """After the handlers of an iteration."""
        progress, (soonest, latest) = self.budget.progress, _SECONDS_BETWEEN_REPORTS
        self._bar.update(self._task, completed=progress, description=self._status())
        waited = self.budget.elapsed - self._reported[1]
        due = progress - self._reported[0] >= 1 / _REPORTS_PER_STAGE and waited > soonest
        if (due or waited > latest) and progress < 1 - 0.5 / _REPORTS_PER_STAGE:
            self._report()
        self._stop_if_signalled()
        unsaved = time.monotonic() - self._saved
        if self.context.is_main and unsaved >= self.training_run.settings.checkpoint_seconds:
            self._save()

    def _summary(self) -> dict[str, Any]:
        return {
            "stage": self.stage,
            "iterations": self.budget.done,
            "seconds": round(self.budget.elapsed, 1),
            "device": self.context.device.type,
            "processes": self.context.size,
            "precision": "bfloat16" if self._parts.bfloat16 else "float32",
        }

    def _write(self) -> Weights:
        self.training_run.write(self.average.network)
        return {name: w.cpu() for name, w in self.average.network.state_dict().items()}

    def _agree(self) -> None:
        """Take one clock and one signal for all processes, so that they keep in step."""
        own = (self.budget.elapsed, self._signals[0] if self._signals else 0)
        self.budget.agreed, self._signal = self.context.largest(own)

    def _stop_if_signalled(self) -> None:
        if self._signal:
            if self.context.on_main(self._save):
                log.info("Stopped and saved. Run the same command with --resume to continue.")
            is_ctrl_c = self._signal == signal.SIGINT
            raise KeyboardInterrupt if is_ctrl_c else SystemExit(128 + int(self._signal))

    def _check_health(self) -> None:
        """Update `loss`, and stop the run if it has diverged."""
        if not self._losses:
            return
        self.loss = float(torch.stack(self._losses).mean())
        self._losses.clear()
        learnt = (p for p in self._parts.learner.parameters() if p.requires_grad and p.numel())
        weights = [p.detach().abs().max() for p in learnt]
        largest = float(torch.stack(weights).max())
        if not (self.loss < _DIVERGED_LOSS and largest < _DIVERGED_WEIGHT):
            raise DiffosegError(
                f"training diverged by iteration {self.budget.done} of stage {self.stage}: "
                f"the loss is {self.loss:.3g} and the largest weight is {largest:.3g}.",
                f"Lower train.learning_rate, which is {self.training_run.settings.learning_rate:g}"
                + (", or set train.precision=float32." if self._parts.bfloat16 else "."),
            )

    def _report(self) -> None:
        if self.context.is_main:
            self._check_health()
            self.fire_event(TrainerEvents.REPORT)
            self._reported = (self.budget.progress, self.budget.elapsed)
            log.info("Stage %s: %s", "I" * self.stage, self._status())

    def _status(self) -> str:
        loss = "" if math.isnan(self.loss) else f"loss {self.loss:.3g}"
        words = [f"iteration {self.budget.done}", loss, self.validation]
        if 0 < (progress := self.budget.progress) < 1:
            minutes, seconds = divmod(round(self.budget.elapsed * (1 - progress) / progress), 60)
            words.append(f"{minutes}:{seconds:02d} left")
        return ", ".join(filter(None, words))

    def _save(self) -> bool:
        self._check_health()
        self._saved, run = time.monotonic(), self.training_run
        snapshot = {
            "stage": self.stage,
            "loss": self.loss,
            "done": self.budget.done,
            "elapsed": self.budget.elapsed,
            "seconds": self.budget.seconds,
            "network": self.network.state_dict(),
            "average": self.average.network.state_dict(),
            "optimiser": self.optimizer.state_dict(),
        }
        progress = {"trainer": snapshot, "curve": self.curve, "spent": self._saved - self._started}
        return run.folder.save({"plan": run.plan(), **progress})

    def _restore(self, snapshot: dict[str, Any]) -> None:
        self.network.load_state_dict(snapshot["network"])
        self.average.network.load_state_dict(snapshot["average"])
        self.optimizer.load_state_dict(snapshot["optimiser"])
        self.budget.done, self.budget.seconds = snapshot["done"], snapshot["seconds"]
        self.budget.started -= snapshot["elapsed"]
        self.loss = snapshot["loss"]


def _train_only(learner: nn.Module, network: nn.Module) -> None:
    """What its maker froze stays frozen, and so do the running statistics in there."""
    learnt = [each for each in learner.parameters() if each.requires_grad]
    network.eval().requires_grad_(False)
    learner.train()
    for each in learnt:
        each.requires_grad_(True)
    for module in learner.modules():
        if (own := list(module.parameters())) and not any(each.requires_grad for each in own):
            module.eval()


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, to stop between iterations. A second signal acts at once."""
    received: list[int] = []

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        restore()

    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    earlier = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        restore()


def _without_errors(record: logging.LogRecord) -> bool:
    """Ignite would log each error that ends the loop, before the caller reports it."""
    return record.levelno < logging.ERROR
