"""The models in the table, and what each costs."""

import copy
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from diffoseg.data.case import Case
from diffoseg.inference.model import Model
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.networks.baselines.unet import OwnLevelSets
from diffoseg.networks.fast import FastNetwork

_MOST_SECONDS = 20


@dataclass(frozen=True)
class Row:
    name: str
    model: Model
    steps: int | None = None

    def panel_only(self) -> Model:
        """The same samples for less work: no rater's mask is drawn beside them."""
        network = copy.deepcopy(self.model.network)
        network.prompt_block = None
        return _with_network(self.model, network)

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
    if not isinstance(network := first.model.network, FastNetwork):
        return list(rows)
    cut = Row(level_sets_of(first.name), _with_network(first.model, OwnLevelSets(network)))
    return [first, cut, *others]


def _with_network(model: Model, network: MultiRaterNetwork) -> Model:
    return Model(network, model.spec, model.path, model.training_patients)
