"""The trainer: a MONAI engine whose epochs are the two stages."""

import itertools
import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from ignite.engine import Engine, EventEnum, Events
from monai.engines import IterationEvents, Trainer
from monai.handlers import EarlyStopHandler
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from diffoseg.bundle import pipeline
from diffoseg.bundle.spec import ModelSpec
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.training.budget import Budget, learning_rate, patch_size
from diffoseg.training.cache import CaseCache
from diffoseg.training.habits import Habits
from diffoseg.training.moving_average import MovingAverage
from diffoseg.training.objective import DiffusionLoss, Objective
from diffoseg.training.optimiser import Optimiser
from diffoseg.training.patches import PatchBatches, negative_count, on_device
from diffoseg.training.plan import RunState
from diffoseg.transforms.augmentation import augment
from diffoseg.utils.devices import has_fast_bfloat16, sent
from diffoseg.utils.distributed import DistributedContext
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.rng import global_seed, seeded

# Looking at the loss makes the host wait for a GPU, so it is done only this often.
_CHECK_EVERY = 25
# Healthy runs stay far below both. Adam can blow a network up without ever reaching infinity.
_DIVERGED_LOSS = 1e6
_DIVERGED_WEIGHT = 1000


class TrainerEvents(EventEnum):
    """`REPORT` comes a few times a stage and at its end, in the main process alone."""

    REPORT = "report"


class MultiRaterTrainer(Trainer):
    """Runs once for each stage. `state.epoch` is the stage, and `state.iteration` counts on.

    Each iteration's randomness comes from (seed, stage, iteration, rank) alone, so a resumed run
    continues exactly. The processes of `torchrun` share each batch.

    Attributes:
        run_state: What the handlers that save and validate share.
        cleanup: Closed when a stage ends, however it does.
        loss: The mean over the last few iterations.
        signals: Those that this process has received.
        stop_signal: The one that any process had received by the end of the last iteration, or 0.
    """

    run_state: RunState

    def __init__(self, train_handlers: Sequence[Any] = ()) -> None:
        super().__init__("cpu", 1, (), event_names=[TrainerEvents], decollate=False)
        self.cleanup = ExitStack()
        self.logger.addFilter(_without_errors)
        self.add_event_handler(Events.ITERATION_COMPLETED, self._after_iteration)
        for handler in train_handlers:
            if isinstance(handler, type) or not hasattr(handler, "attach"):
                raise DiffosegError(
                    f"{handler!r} is not a handler.", "Pass objects that have attach(engine)."
                )
            if isinstance(handler, EarlyStopHandler):
                handler.set_trainer(self)
            handler.attach(self)

    def prepare_stage(
        self,
        network: MultiRaterNetwork,
        cache: CaseCache,
        spec: ModelSpec,
        budget: Budget,
        context: DistributedContext,
        *,
        transform: Callable[[Any], Any] | None = None,
        loss: DiffusionLoss | None = None,
    ) -> None:
        """Get ready for Stage II if `network` has a prompt block, and else for Stage I."""
        self.config, self.budget, self.context = spec.config, budget, context
        self.stage = 1 if network.prompt_block is None else 2
        self.state.device, self.state.rank = context.device, context.rank
        settings = self.config.train
        network.place(context.device)
        self.network = network.eval().requires_grad_(False)
        learner = network.prompt_block if settings.freeze_stage1 else None
        self.learner = (learner or network).train().requires_grad_(True)
        self.average = MovingAverage(network, settings.moving_average)
        self.optimizer = Optimiser(self.learner, settings)
        automatic = settings.precision == "auto" and has_fast_bfloat16(context.device)
        if context.device.type == "cpu" and network.dims == 3:
            # oneDNN's bfloat16 gradients are garbage for 3-D maps of two voxels a side.
            deepest = min(settings.patch_size) // network.size_multiple
            automatic = automatic and deepest > 2 and network.options.backbone is None
        self.bfloat16 = automatic or settings.precision == "bfloat16"
        if settings.compile:
            network.compile_core()
        default_loss = pipeline.loss(spec).build()
        self.loss_function = loss or default_loss
        self.objective: torch.nn.Module = Objective(
            network, self.config, default_loss.scheduler, self.loss_function, bfloat16=self.bfloat16
        )
        if context.size > 1:
            # A 1 x 1 kernel is in both layouts at once, which PyTorch takes for a mismatch.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            # A static graph allows the layers that MONAI's U-Net holds and never uses.
            self.objective = DistributedDataParallel(self.objective, static_graph=True)
        count = -(-settings.batch_size // context.size)
        learns_presence = network.options.spotter and self.learner is network
        self.batches = PatchBatches(
            cache,
            settings.patch_size,
            centred=self.config.input.position == "centre",
            count=count,
            negatives=negative_count(count) if learns_presence else 0,
            seed=self.config.seed,
            stage=self.stage,
            rank=context.rank,
            transform=transform,
            size_multiple=network.size_multiple,
            foreground_share=settings.foreground_share,
            habits=Habits(cache.areas) if network.options.local else None,
        )
        # A GPU takes as long over small patches, and a user's transform may expect one size.
        self._patches_grow = self.stage == 1 and context.device.type == "cpu" and transform is None
        self.signals: list[int] = []
        self.stop_signal = 0
        self.loss = float("nan")
        self._losses: list[Tensor] = []

    def run_stage(self, earlier_iterations: int = 0) -> None:
        """Train for what is left of the budget."""
        done, planned = self.budget.done, self.budget.iterations
        iterations = itertools.count(done) if planned is None else range(done, planned)
        # With a generator of its own, the loader leaves PyTorch's global one alone.
        self.data_loader = DataLoader(self.batches, None, sampler=iterations, generator=seeded(0))
        self.state.epoch, self.state.max_epochs = self.stage - 1, self.stage
        self.state.iteration = earlier_iterations + done
        self.state.epoch_length = None if planned is None else earlier_iterations + planned
        self.agree()
        with self.cleanup:
            if self.budget.progress < 1:
                Trainer.run(self)
            else:
                for event in (Events.STARTED, Events.COMPLETED):
                    self.fire_event(event)

    def _iteration(self, engine: Engine, batchdata: dict[str, Tensor]) -> Any:
        device, key = self.context.device, self.batches.key(self.budget.done)
        generator = seeded(*key, device=device)
        inputs, raters = augment(
            *on_device(batchdata, self.config.input.position, device),
            self.config.augment,
            image_channels=batchdata["image"].shape[1],
            generator=generator,
        )
        habits = sent(batchdata["habits"], device) if "habits" in batchdata else None
        with global_seed(*key, "layers", device=device):
            loss = self.objective(inputs, raters, self.batches.negatives, generator, habits)
        # A list, as MONAI's handlers expect of a trainer.
        self.state.output = [{"loss": loss.detach()}]
        self.fire_event(IterationEvents.LOSS_COMPLETED)
        if not loss.requires_grad:
            raise DiffosegError(
                f"the loss of stage {self.stage} depends on no weight that trains.",
                "In a method of your own, compute it from self.prompted(features, targets.prompt).",
            )
        self.learner.zero_grad()
        loss.backward()
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        # Gradients are not clipped: that favours empty masks, whose gradients are small.
        self.optimizer.step(learning_rate(self.config.train, self.budget))
        self.average.update(self.budget.done)
        self.budget.done += 1
        self._losses.append(loss.detach())
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    def agree(self) -> None:
        """Take one clock and one signal for all processes, so that they keep in step."""
        own = (self.budget.elapsed, self.signals[0] if self.signals else 0)
        self.budget.agreed, signal = self.context.largest(own)
        self.stop_signal = int(signal)
        if self._patches_grow:
            self.batches.size = patch_size(self.config.train, self.budget)

    def _after_iteration(self) -> None:
        self.agree()
        if finished := self.budget.progress >= 1:
            self.terminate_epoch()
        if finished or len(self._losses) >= _CHECK_EVERY:
            self.check_health()

    def check_health(self) -> None:
        """Update `loss`, and stop the run if it has diverged."""
        if not self._losses:
            return
        self.loss = float(torch.stack(self._losses).mean())
        self._losses.clear()
        weights = [p.detach().abs().max() for p in self.learner.parameters() if p.numel()]
        largest = float(torch.stack(weights).max())
        if not (self.loss < _DIVERGED_LOSS and largest < _DIVERGED_WEIGHT):
            raise DiffosegError(
                f"training diverged by iteration {self.budget.done} of stage {self.stage}: "
                f"the loss is {self.loss:.3g} and the largest weight is {largest:.3g}.",
                f"Lower train.learning_rate, which is {self.config.train.learning_rate:g}"
                + (", or set train.precision=float32." if self.bfloat16 else "."),
            )

    def snapshot(self) -> dict[str, Any]:
        """All that `restore` needs to continue."""
        self.check_health()
        return {
            "stage": self.stage,
            "loss": self.loss,
            "done": self.budget.done,
            "elapsed": self.budget.elapsed,
            "seconds": self.budget.seconds,
            "network": self.network.state_dict(),
            "average": self.average.network.state_dict(),
            "optimiser": self.optimizer.state_dict(),
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.network.load_state_dict(snapshot["network"])
        self.average.network.load_state_dict(snapshot["average"])
        self.optimizer.load_state_dict(snapshot["optimiser"])
        self.budget.done, self.budget.seconds = snapshot["done"], snapshot["seconds"]
        self.loss = snapshot["loss"]
        self.budget.started -= snapshot["elapsed"]


def _without_errors(record: logging.LogRecord) -> bool:
    """Ignite would log each error that ends the loop, before the caller reports it."""
    return record.levelno < logging.ERROR
