"""How long each stage trains, and the learning rate that fits."""

import math
import time
from dataclasses import dataclass, field

from diffoseg.config.training import TrainSettings

_LONGEST_WARMUP_SHARE = 0.1
# Of Stage II in a timed run: its iterations, and the part of its planned time.
_LEAST_ITERATIONS, _LEAST_PART = 150, 0.5


@dataclass
class Budget:
    """One stage's allowance, in iterations or else in seconds.

    Attributes:
        share: Its part of the time that it shares with the next stage. It gives up some, down to
            half, if the next would get too few iterations at this one's pace.
        agreed: The elapsed time that all processes go by, so that they take the same steps.
    """

    iterations: int | None
    seconds: float
    done: int = 0
    started: float = field(default_factory=time.monotonic)
    agreed: float | None = None
    share: float = 1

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
        share = min(self.share, max(self.done / (self.done + _LEAST_ITERATIONS), 1 / 2))
        seconds = self.seconds * (share / self.share if self.share < 1 else 1)
        return min(elapsed / max(seconds, 1e-9), 1)

    def in_last(self, share: float) -> bool:
        """Whether the next iteration ends in the last `share` of the stage."""
        one = self.progress / self.done if self.done else 1 / (self.iterations or math.inf)
        return self.progress + one >= 1 - share


def stage_budget(
    settings: TrainSettings, stage: int, stages: tuple[int, ...], seconds_left: float
) -> Budget:
    """Split the command's budget. In seconds, Stage II takes whatever Stage I left."""
    if settings.iterations is None:
        if len(stages) == 1:
            return Budget(None, seconds_left)
        if stage == 1:
            share = 1 - settings.stage2_share
            return Budget(None, seconds_left * share, share=share)
        # On a slow machine, scoring and storing Stage I can use up all that was left.
        least = _LEAST_PART * 60 * (settings.minutes or 0) * settings.stage2_share
        return Budget(None, max(seconds_left, least))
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
