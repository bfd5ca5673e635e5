"""One stage of training, as a MONAI engine."""

import itertools
import warnings
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.engines import Trainer
from torch.nn.parallel import DistributedDataParallel

from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import derived
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.training.budget import Budget, learning_rate
from diffoseg.training.cache import CaseCache
from diffoseg.training.moving_average import MovingAverage
from diffoseg.training.objective import Objective
from diffoseg.training.optimiser import Optimiser
from diffoseg.training.patches import cut_batch, negative_count
from diffoseg.transforms.augmentation import augment
from diffoseg.utils.devices import has_fast_bfloat16
from diffoseg.utils.distributed import DistributedContext
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.rng import global_seed, seeded

# Looking at the loss makes the host wait for a GPU, so it is done only this often.
_CHECK_EVERY = 25
# Healthy runs stay far below both. Adam can blow a network up without ever reaching infinity.
_DIVERGED_LOSS = 1e6
_DIVERGED_WEIGHT = 1000


class MultiRaterTrainer(Trainer):
    """Trains Stage II if the network has a prompt block, else Stage I.

    Each iteration's randomness comes from (seed, stage, iteration, rank) alone, so a resumed run
    continues exactly. The team's processes share each batch.

    Attributes:
        loss: The mean over the last few iterations.
        signals: Those that this process has received. The caller fills it.
        stop_signal: The one that any process had received by the end of the last iteration, or 0.
    """

    def __init__(
        self,
        network: MultiRaterNetwork,
        store: CaseCache,
        spec: ModelSpec,
        budget: Budget,
        context: DistributedContext,
    ) -> None:
        self.context, device = context, context.device
        super().__init__(device, max_epochs=1, data_loader=itertools.count(), decollate=False)
        self.store, self.spec, self.budget = store, spec, budget
        self.settings = settings = spec.config.train
        self.stage = 1 if network.prompt_block is None else 2
        network.place(device)
        self.network = network.eval().requires_grad_(False)
        learner = network.prompt_block if settings.freeze_stage1 else None
        self.learner = (learner or network).train().requires_grad_(True)
        self.average = MovingAverage(network, settings.moving_average)
        self.optimiser = Optimiser(self.learner, settings)
        automatic = settings.precision == "auto" and has_fast_bfloat16(device)
        self.bfloat16 = automatic or settings.precision == "bfloat16"
        if settings.compile:
            network.compile_core()
        self.objective: torch.nn.Module = Objective(network, spec, bfloat16=self.bfloat16)
        if context.size > 1:
            # A 1 x 1 kernel is in both layouts at once, which PyTorch takes for a mismatch.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            # A static graph allows the layers that MONAI's U-Net holds and never uses.
            self.objective = DistributedDataParallel(self.objective, static_graph=True)
        self.signals: list[int] = []
        self.stop_signal = 0
        self.loss = float("nan")
        self._losses: list[torch.Tensor] = []
        self.add_event_handler(Events.ITERATION_COMPLETED, self._after_iteration)

    def _iteration(self, engine: Engine, batchdata: Any) -> dict[str, Any]:
        config, device = self.spec.config, self.context.device
        key = (config.seed, self.stage, self.budget.done, self.context.rank)
        generator = seeded(*key, device=device)
        count = -(-derived(self.settings.batch_size) // self.context.size)
        frozen = self.learner is not self.network
        negatives = 0 if frozen else negative_count(self.spec, count)
        rng = np.random.default_rng(key)
        inputs, raters = augment(
            *cut_batch(self.store, self.spec, rng, count=count, negatives=negatives, device=device),
            config.augment,
            image_channels=self.spec.fingerprint.channels,
            generator=generator,
        )
        with global_seed(*key, "layers", device=device):
            loss = self.objective(inputs, raters, negatives, generator)
        self.learner.zero_grad()
        loss.backward()
        # Gradients are not clipped: that favours empty masks, whose gradients are small.
        self.optimiser.step(learning_rate(self.settings, self.budget))
        self.average.update(self.budget.done)
        self.budget.done += 1
        self._losses.append(loss.detach())
        return {"loss": self._losses[-1]}

    def agree(self) -> None:
        """Take one clock and one signal for all processes, so that they stop together."""
        own = (self.budget.elapsed, self.signals[0] if self.signals else 0)
        self.budget.agreed, signal = self.context.largest(own)
        self.stop_signal = int(signal)

    def _after_iteration(self) -> None:
        self.agree()
        if self.budget.progress >= 1:
            self.terminate()
        if self.should_terminate or len(self._losses) >= _CHECK_EVERY:
            self.check_health()

    def check_health(self) -> None:
        """Update `loss`, and stop the run if it has diverged."""
        if not self._losses:
            return
        self.loss = float(torch.stack(self._losses).mean())
        self._losses.clear()
        largest = float(
            torch.nn.utils.get_total_norm(self.learner.parameters(), torch.inf).detach()
        )
        if not (self.loss < _DIVERGED_LOSS and largest < _DIVERGED_WEIGHT):
            raise DiffosegError(
                f"training diverged by iteration {self.budget.done} of stage {self.stage}: "
                f"the loss is {self.loss:.3g} and the largest weight is {largest:.3g}.",
                f"Lower train.learning_rate, which is {self.settings.learning_rate:g}"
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
            "optimiser": self.optimiser.state_dict(),
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.network.load_state_dict(snapshot["network"])
        self.average.network.load_state_dict(snapshot["average"])
        self.optimiser.load_state_dict(snapshot["optimiser"])
        self.budget.done, self.budget.seconds = snapshot["done"], snapshot["seconds"]
        self.loss = snapshot["loss"]
        self.budget.started -= snapshot["elapsed"]
