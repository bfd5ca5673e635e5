"""`diffoseg generator`: learn what cases look like, given their attributes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn

from diffoseg.bundle.record import WEIGHTS, Record, save_tensors
from diffoseg.config import Config
from diffoseg.counterfactuals.examples import Examples, shares_by_rarity
from diffoseg.counterfactuals.mechanisms import fitted
from diffoseg.counterfactuals.network import Batch, GeneratorNetwork
from diffoseg.counterfactuals.record import GENERATOR, RECORD, GeneratorRecord, case_key
from diffoseg.counterfactuals.variables import Graph, Variable, encoded, values_of
from diffoseg.counterfactuals.window import Window
from diffoseg.data.opening import DataSource
from diffoseg.training import CurveHandler
from diffoseg.training.budget import Budget
from diffoseg.training.cases import TrainingData
from diffoseg.training.run import TrainingRun
from diffoseg.training.run_folder import RunFolder
from diffoseg.training.settings import GivenSettings
from diffoseg.training.trainer import Stage, Trainer, Weights
from diffoseg.utils.console import log
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.distributed import DistributedContext
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, write_json
from diffoseg.utils.names import listed
from diffoseg.utils.settings import Overrides

_DEFAULTS = {
    "network.width": 16,
    "train.batch_size": 16,
    "train.learning_rate": 2e-3,
    "train.stage2_share": 0.88,
}
_TRAIN = (
    *("minutes", "iterations", "optimiser", "final_learning_rate", "warmup_iterations"),
    *("decay_share", "weight_decay", "moving_average", "cache_gb", "checkpoint_seconds"),
)
_SETTINGS = {"seed", *_DEFAULTS, *(f"train.{name}" for name in _TRAIN)}
_PREDICTED_AT_ONCE = 64


def generator(
    data: StrPath,
    out: StrPath,
    *,
    causes: str | Sequence[str] = (),
    attributes: str | Sequence[str] = (),
    categories: str | Sequence[str] = (),
    minutes: float | None = None,
    iterations: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    overrides: Overrides | None = None,
    device: DeviceName = None,
    force: bool = False,
) -> Path:
    """Train a generator on the train split of `data`, for `augment`. Returns `out`.

    Args:
        causes: Each is "CAUSE:EFFECT". "size" is measured from the masks if no table has it.
        attributes: Those to learn beside the ones in `causes`. By default, every category.
        categories: Columns of numbers that are codes.
        minutes, iterations, resume: As for `train`.

    Example:
        >>> data = diffoseg.data.write_phantoms("few", cases=8, shape=(16, 16))
        >>> diffoseg.generator(data, "gen", attributes="size", iterations=2).name
        'gen'
    """
    graph = Graph.of(listed(causes), listed(attributes), listed(categories))
    given = GivenSettings(None, None, overrides, minutes, iterations, seed, defaults=_DEFAULTS)
    for key in given.changes(None):
        if key == "data.prior" or not (key in _SETTINGS or key.startswith("data.")):
            raise DiffosegError(f"{key} would have no effect on a generator.", f"Leave {key} out.")
    folder = RunFolder(out, GENERATOR, force=force, resume=resume)
    run = GeneratorRun(DataSource(Path(data), real_only=True), folder, given, graph=graph)
    Trainer([CurveHandler()]).fit(run, device)
    return folder.path


@dataclass
class GeneratorRun(TrainingRun):
    """Stage I learns to predict the attributes, which fills those that are missing. Stage II learns
    the cases given them."""

    graph: Graph = field(kw_only=True)
    record_type = GeneratorRecord

    def stage(
        self, number: int, earlier: Weights | None, budget: Budget, context: DistributedContext
    ) -> Stage:
        record, device = self._record, context.device
        network, values, known = record.network().to(device), self._values, ~np.isnan(self._values)
        # Each attribute is met as often, however few cases have it.
        shares = (known / known.sum(0)).mean(1)
        if number == 2:
            network.load_state_dict(earlier or (self.checkpoint or {})["trainer"]["average"])
            values = self._filled(network.eval(), device)
            variables = tuple(fitted(record.variables, values, known))
            self.record = record.model_copy(update={"variables": variables})
            shares = shares_by_rarity(encoded(variables, values))
        targets = np.hstack([np.nan_to_num(encoded(record.variables, values)), known])
        # The predictors normalise over a batch.
        count = max(-(-self.settings.batch_size // context.size), 2)

        def batch(key: tuple[int, ...]) -> Any:
            rng = np.random.default_rng(key)
            cases = rng.choice(len(shares), count, p=shares)
            own = torch.tensor(targets[cases], dtype=torch.float32, device=device)
            return self._examples.batch(cases, device, rng), *own.tensor_split([-len(known.T)], 1)

        learner = network.predictors if number == 1 else network.cases
        return Stage(network, learner, batch, _Objective(network, number))

    def write(self, network: Any) -> None:
        if self.summaries[-1]["stage"] == self.stages[-1]:
            with self.folder.writing() as folder:
                save_tensors(
                    folder / WEIGHTS, {k: w.cpu() for k, w in network.state_dict().items()}
                )
                write_json(folder / RECORD, self.record.model_dump(mode="json"))

    def opened(self, config: Config, record: Record | None, *, is_same_run: bool) -> TrainingData:
        data = super().opened(config, record, is_same_run=is_same_run)
        self._asked = variables = self.graph.variables(data.dataset)
        if isinstance(record, GeneratorRecord):
            own = [v.model_dump(include={"name", "causes", "categories"}) for v in variables]
            stored = [v.model_dump(include=set(own[0])) for v in record.variables]
            if (own, _known(data, variables)) != (stored, record.known):
                cause = "holds a generator of other attributes, causes or cases."
                fix = "Resume it as it was, or start again with --force."
                raise DiffosegError(cause, fix, self.folder.path)
        return data

    def completed(self, record: Record, data: TrainingData) -> Record:
        cases = [case for case in data.findings.cases if case.split == "train"]
        window = Window.of(cases, record.facts.raters, data.dataset.structures, record.facts.labels)
        log.info(f"The window has {' x '.join(map(str, window.sides))} pixels.")
        known = _known(data, self._asked)
        return GeneratorRecord(**dict(record), variables=self._asked, window=window, known=known)

    def read(self, data: TrainingData, *, validates: bool) -> None:
        record, entries = self._record, data.dataset.select("train")
        self._examples = Examples(entries, record.window, self.folder.path)
        self._values = np.array([values_of(record.variables, e.attributes) for e in entries])
        self._values[:, [each.measured for each in record.variables]] = self._examples.sizes[
            :, None
        ]
        pairs = list(zip(record.variables, self._values.T, strict=True))
        variables = tuple(each.scaled_to(own) for each, own in pairs)
        self.record = record.model_copy(update={"variables": variables})
        for each, own in zip(variables, self._values.T, strict=True) if validates else ():
            log.info(_described(each, own))

    @property
    def _record(self) -> GeneratorRecord:
        assert isinstance(self.record, GeneratorRecord)
        return self.record

    def _filled(self, network: GeneratorNetwork, device: torch.device) -> np.ndarray:
        values = self._values.copy()
        lacking = np.flatnonzero(np.isnan(values).any(1))
        for start in range(0, len(lacking), _PREDICTED_AT_ONCE):
            cases = lacking[start : start + _PREDICTED_AT_ONCE]
            predicted = network.predicted(self._examples.batch(cases, device))
            values[cases] = np.where(np.isnan(values[cases]), predicted, values[cases])
        return values


class _Objective(nn.Module):
    def __init__(self, network: GeneratorNetwork, stage: int) -> None:
        super().__init__()
        self.network, self._stage = network, stage

    def forward(self, parts: tuple[Batch, Tensor, Tensor], generator: Generator) -> Tensor:
        if self._stage == 1:
            return self.network.predictors_loss(*parts)
        return self.network.cases.loss(*parts[:2], generator)


def _known(data: TrainingData, variables: Sequence[Variable]) -> dict[str, dict[str, str]]:
    names, entries = {each.name for each in variables}, {e.id: e for e in data.dataset.entries}
    known = {}
    for case in data.findings.cases:
        if own := {k: v for k, v in entries[case.id].attributes.items() if k in names}:
            known[case_key(case, data.images)] = own
    return dict(sorted(known.items()))


def _described(variable: Variable, values: np.ndarray) -> str:
    kinds = ", ".join(variable.categories) or f"{variable.low:.4g} to {variable.high:.4g}"
    words = [f"  {variable.name}: {kinds}"]
    words += ["the masks' diameter"] * variable.measured
    words += [f"caused by {' and '.join(variable.causes)}"] * bool(variable.causes)
    if missing := np.isnan(values).sum():
        words.append(f"to be predicted for {missing:,} of {len(values):,} training cases")
    return "; ".join(words)
