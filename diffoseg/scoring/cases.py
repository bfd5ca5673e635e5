"""What the commands that sample case by case share with the bundles that run them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from diffoseg.evaluation.measures import INDEPENDENT, REPRESENTATIVE
from diffoseg.utils.errors import whole_number

# Calls `work` on each of so many cases. A bundle's evaluator does that as a MONAI engine.
CaseLoop = Callable[[Callable[[Any], dict[str, Any]], Iterable[Any], int], None]


def plain_loop(work: Callable[[Any], dict[str, Any]], cases: Iterable[Any], count: int) -> None:
    for case in cases:
        work(case)


@dataclass
class Sampling:
    num_samples: int
    representative: bool
    steps: int | None
    seed: int

    def __post_init__(self) -> None:
        self.num_samples = whole_number("num_samples", self.num_samples, least=1)
        self.seed = whole_number("seed", self.seed, least=0)
        if self.steps is not None:
            self.steps = whole_number("steps", self.steps, least=1)

    @property
    def kind(self) -> str:
        return REPRESENTATIVE if self.representative else INDEPENDENT
