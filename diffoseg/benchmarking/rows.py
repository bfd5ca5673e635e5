"""The models in the table, and what each costs."""

import copy
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from diffoseg.data.case import Case
from diffoseg.model import Model
from diffoseg.networks.baselines.unet import OwnLevelSets
from diffoseg.networks.fast.network import FastNetwork

_MOST_SECONDS = 20


@dataclass(frozen=True)
class Row:
    """Attributes:
    models: One for each fold and seed.
    """

    name: str
    models: Sequence[Model]
    steps: int | None = None

    @property
    def model(self) -> Model:
        return self.models[0]

    def seconds_per_mask(
        self, cases: Sequence[Case], num_samples: int, *, representative: bool
    ) -> float:
        times: list[float] = []
        # The first call sets up kernels and buffers, and is not counted.
        for case in (cases[0], *cases):
            started = time.perf_counter()
            self.model.sample_case(
                case, num_samples=num_samples, steps=self.steps, representative=representative
            )
            times.append(time.perf_counter() - started)
            if sum(times[1:]) > _MOST_SECONDS:
                break
        return statistics.mean(times[1:]) / num_samples


def level_sets_of(row: str) -> str:
    return f"{row}-level-sets"


def with_own_level_sets(rows: Sequence[Row]) -> list[Row]:
    """After the first row, level sets of its own encoder, which show what diffusion adds."""
    first, *others = rows
    cuts = [
        Model(OwnLevelSets(model.network), model.spec, model.path, model.training_patients)
        for model in first.models
        if isinstance(model.network, FastNetwork)
    ]
    if not cuts:
        return list(rows)
    return [first, Row(level_sets_of(first.name), cuts), *others]


def panel_only(model: Model) -> Model:
    """The same samples for less work: no rater's mask is drawn beside them."""
    alone = copy.copy(model)
    alone.trained_raters, alone.adapted = (), {}
    return alone
