"""The scheduler: a noise schedule joined to the categorical process."""

from collections.abc import Iterator
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from diffoseg.diffusion import process, schedules
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.rng import uniform
from diffoseg.utils.settings import checked_arguments

ScheduleName = Literal["geometric", "cosine"]
StartingLevel = Annotated[float, Field(gt=0, le=0.5)]


class BatchGenerator(torch.Generator):
    """What the reverse chain gives to `step`, so that each image of a batch keeps its own noise.

    Attributes:
        uniforms: The (R, *S) numbers of each step. None asks for steps without any noise.
    """

    uniforms: Iterator[Tensor] | None = None


class CategoricalScheduler:
    """q(x_t | x_0) = Cat(alpha_bar_t * onehot(x_0) + (1 - alpha_bar_t) / K), and its reverse steps.

    Timesteps run from 0, the least noise, to `num_train_timesteps` - 1. Without a `generator`,
    noise comes from PyTorch's global one.

    Args:
        num_classes: Counting the background.
        schedule: "cosine", as in the paper, or "geometric", which is even in log(alpha_bar).
        lowest_level: The geometric schedule's smallest alpha_bar. By default 0.03.
        first_level: Where geometric sampling starts, if not at `lowest_level`.

    Example:
        >>> import torch
        >>> scheduler = diffoseg.diffusion.CategoricalScheduler(num_classes=3)
        >>> noisy = scheduler.add_noise(torch.zeros(1, 1, 8, 8), timesteps=torch.tensor([249]))
        >>> first, second = scheduler.sampling_alpha_bars(steps=2)
        >>> scheduler.step(torch.zeros(1, 3, 8, 8), noisy, first, second).shape
        torch.Size([1, 3, 8, 8])
    """

    @checked_arguments
    def __init__(
        self,
        num_classes: Annotated[int, Field(ge=2)] = 2,
        num_train_timesteps: Annotated[int, Field(ge=2)] = schedules.TIMESTEPS,
        schedule: ScheduleName = "cosine",
        *,
        lowest_level: StartingLevel | None = None,
        first_level: StartingLevel | None = None,
    ) -> None:
        self.num_classes, self.num_train_timesteps = num_classes, num_train_timesteps
        self.schedule, self.lowest_level, self.first_level = schedule, lowest_level, first_level
        self._schedule: schedules.CosineSchedule | schedules.GeometricSchedule
        if schedule == "cosine":
            self._schedule = schedules.CosineSchedule(num_train_timesteps)
            self.default_steps = num_train_timesteps
        else:
            lowest, first = lowest_level or schedules.LARGEST_LOWEST_LEVEL, first_level or 0
            self._schedule = schedules.GeometricSchedule(num_train_timesteps, lowest, first)
            self.default_steps = schedules.default_steps(max(lowest, first))

    def alpha_bar(self, timesteps: Tensor) -> Tensor:
        """The fraction of the signal that is kept at each of `timesteps`."""
        return self._schedule.alpha_bar(timesteps)

    def previous_alpha_bar(self, timesteps: Tensor) -> Tensor:
        """The neighbouring level with less noise, which the KL loss looks back to."""
        return self._schedule.previous_alpha_bar(timesteps)

    def timesteps_at(self, alpha_bar: Tensor) -> Tensor:
        """The inverse of `alpha_bar`."""
        return self._schedule.timesteps_at(alpha_bar)

    def sampling_alpha_bars(self, steps: int) -> list[float]:
        """The rising noise levels at which a chain of `steps` calls its network."""
        return self.alpha_bar(self._schedule.sampling_timesteps(steps)).tolist()

    def training_timesteps(
        self, count: int, device: torch.device, generator: torch.Generator | None = None
    ) -> Tensor:
        """One from each of `count` equal parts of the range, which lowers the loss's variance."""
        order, within = uniform((2, count), generator or torch.default_generator, device)
        uniforms = (order.argsort() + within) / count
        return self._schedule.training_timesteps(uniforms.clamp_max(1 - 1e-6))

    def add_noise(
        self, label: Tensor, timesteps: Tensor, generator: torch.Generator | None = None
    ) -> Tensor:
        """Labels (B, 1, *S) and timesteps (B,) -> one-hot noisy masks (B, K, *S)."""
        x_0, timesteps = self.checked(label, timesteps)
        return process.add_noise(
            x_0,
            alpha_bar=self.alpha_bar(timesteps),
            num_classes=self.num_classes,
            generator=generator or torch.default_generator,
        )

    def step(
        self,
        logits: Tensor,
        noisy: Tensor,
        alpha_bar: float,
        next_alpha_bar: float,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """One reverse step between any two noise levels, from the network's logits of x_0.

        Every diffusion sample goes through this, so a subclass changes how they are all drawn.
        It should pass `generator` on, or draw from it.
        """
        if not isinstance(generator, BatchGenerator):
            generator = generator or torch.default_generator
            uniforms = uniform(noisy[:, 0].shape, generator, noisy.device)
        elif generator.uniforms is None:
            return process.expected_noisy(logits, alpha_bar=next_alpha_bar)
        else:
            uniforms = next(generator.uniforms)
        return process.step_back(noisy, logits, uniforms, a=alpha_bar, b=next_alpha_bar)

    def checked(self, label: Tensor, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """(B, *S) integers and (B,) timesteps, as plain tensors on one device."""
        label = label.as_subclass(Tensor)
        timesteps = torch.as_tensor(timesteps, device=label.device).as_subclass(Tensor)
        if label.ndim < 3 or label.shape[1] != 1 or timesteps.shape != label.shape[:1]:
            raise DiffosegError(
                f"label is {tuple(label.shape)} and timesteps is {tuple(timesteps.shape)}.",
                "Pass class indices as (batch, 1, *spatial), and one timestep per image.",
            )
        x_0 = label[:, 0].long()
        if label.device.type != "cpu":  # Reading values back would stall every training step.
            return x_0, timesteps
        low, high = x_0.aminmax()
        fractional = label.is_floating_point() and not torch.equal(label[:, 0], x_0.to(label.dtype))
        if low < 0 or high >= self.num_classes or fractional:
            raise DiffosegError(
                f"label holds values other than the whole numbers 0 to {self.num_classes - 1}.",
                "Pass class indices, and set num_classes to their count, background included.",
            )
        if timesteps.min() < 0 or timesteps.max() > self.num_train_timesteps - 1:
            raise DiffosegError(
                f"timesteps run from {timesteps.min():g} to {timesteps.max():g}.",
                f"Draw them from 0 to {self.num_train_timesteps - 1}.",
            )
        return x_0, timesteps
