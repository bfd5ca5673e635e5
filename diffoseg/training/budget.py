"""How long each stage trains, and the learning rate that fits."""

import time
from dataclasses import dataclass, field

from diffoseg.config.training import TrainSettings

_LONGEST_WARMUP_SHARE = 0.1
_LEAST_ITERATIONS = 150


@dataclass
class Budget:
    """One stage's allowance, in iterations or else in seconds.

    Attributes:
        spare: The seconds that the next stage has. If those would be too few iterations at this
            stage's pace, it gets up to half of their time together.
        agreed: The elapsed time that all processes go by, so that they take the same steps.
    """

    iterations: int | None
    seconds: float
    done: int = 0
    started: float = field(default_factory=time.monotonic)
    agreed: float | None = None
    spare: float = 0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def progress(self) -> float:
        """From 0 to 1. A stage always gets one iteration."""
        if self.iterations is not None:
            return self.done / self.iterations
        elapsed = self.elapsed if self.agreed is None else self.agreed
        if not self.done:
            return 0
        seconds, both = self.seconds, self.seconds + self.spare
        if self.spare:
            seconds = min(seconds, both * max(1 / 2, self.done / (self.done + _LEAST_ITERATIONS)))
        return min(elapsed / max(seconds, 1e-9), 1)

    def in_last(self, share: float) -> bool:
        """Whether the next iteration ends in the last `share` of the stage."""
        return self.progress * (self.done + 1) >= (1 - share) * self.done and (
            self.done > 0 or share == 1 or self.iterations == 1
        )


def stage_budget(
    settings: TrainSettings, stage: int, stages: tuple[int, ...], seconds_left: float
) -> Budget:
    """Split the command's budget. In seconds, Stage II takes whatever Stage I left."""
    if settings.iterations is None:
        share = 1 - settings.stage2_share if len(stages) > 1 and stage == 1 else 1
        return Budget(None, seconds_left * share, spare=max(seconds_left, 0) * (1 - share))
    if len(stages) == 1:
        return Budget(settings.iterations, 0)
    second = max(round(settings.iterations * settings.stage2_share), 1)
    return Budget(second if stage == 2 else max(settings.iterations - second, 1), 0)


def learning_rate(settings: TrainSettings, budget: Budget) -> float:
    """A linear rise, a plateau, then a linear fall that ends with the budget."""
    warmed = (budget.done + 1) / (settings.warmup_iterations + 1)
    rise = max(warmed, budget.progress / _LONGEST_WARMUP_SHARE)
    fall = min((1 - budget.progress) / settings.decay_share, 1)
    final = settings.final_learning_rate
    return min(rise, 1) * (final + (settings.learning_rate - final) * fall)
