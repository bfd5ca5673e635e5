"""Training and scoring a method fold by fold, keeping whatever an earlier call has finished."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from diffoseg import __version__
from diffoseg.benchmarking.methods import Method
from diffoseg.bundle.writing import PROMPTS
from diffoseg.data.case import CaseFiles
from diffoseg.data.digests import cases_digest, digest_of, files_digest
from diffoseg.data.opening import open_data
from diffoseg.data.options import DataOptions, data_options
from diffoseg.evaluation.measures import FORMAT, REPRESENTATIVE, SCORES_FILE
from diffoseg.evaluation.per_case import ScoringOptions, UserMetrics
from diffoseg.evaluation.selection import select_cases
from diffoseg.model import Model
from diffoseg.outputs import finish_commit
from diffoseg.scoring.cases import Sampling
from diffoseg.scoring.evaluate import score_model
from diffoseg.training import train
from diffoseg.training.settings import SharedSettings
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, read_versioned_json
from diffoseg.utils.settings import Overrides

Transform = Callable | Sequence[Callable]


@dataclass(frozen=True)
class Fold:
    """One training run of each method, and the cases that it holds out.

    Attributes:
        folder: Its place below a method's own folder. Empty if there is no other fold.
        shared: How all folds read the data.
        settings: The `data.` settings that make this fold.
        split: The cases to score. None stands for test, or val if there is no test split.
    """

    folder: str
    seed: int
    data: StrPath
    shared: DataOptions
    settings: Overrides
    split: str | None

    @property
    def options(self) -> DataOptions:
        return data_options(self.settings, self.shared)

    def held_out(self) -> tuple[str, list[CaseFiles]]:
        dataset = open_data(self.data, self.options, real_only=True)
        split = self.split or ("test" if dataset.select("test") else "val")
        return split, select_cases(dataset, split)

    @cached_property
    def split_and_digest(self) -> tuple[str, str]:
        split, cases = self.held_out()
        attributes = [sorted(case.attributes.items()) for case in cases]
        return split, digest_of(cases_digest(cases), attributes, self.options)

    def title(self, method: str) -> str:
        return f"{method}, {self.folder}" if self.folder else method


@dataclass(frozen=True)
class FoldRunner:
    """The conditions that all methods share."""

    folds: Sequence[Fold]
    num_samples: int
    convention: str
    device: str | None
    transform: Transform | None = None
    metrics: UserMetrics = field(default_factory=dict)

    @cached_property
    def fold_of(self) -> dict[str, int]:
        """For each case to score, the number of a fold that holds it out."""
        held_out = (fold.held_out()[1] for fold in self.folds if fold.seed == self.folds[0].seed)
        return {case.id: number for number, cases in enumerate(held_out) for case in cases}

    def train(
        self, method: Method, runs: Path, *, stage: int | str = "both", init: Path | None = None
    ) -> Iterator[Model]:
        """A model for each fold, trained only when it is asked for.

        Args:
            init: The `runs` of an earlier call, whose models these start from.
        """
        for fold in self.folds:
            log.info(f"Training {fold.title(method.name)}.")
            run = runs / fold.folder
            yield train(
                fold.data,
                run,
                preset=method.config.preset,
                overrides=SharedSettings({**method.changes(), **fold.settings, "seed": fold.seed}),
                backbone=method.backbone,
                transform=copy.deepcopy(self.transform),  # Calls can change its `code_digest`.
                stage=stage,
                init=None if init is None or run.exists() else init / fold.folder,
                resume=run.exists(),
                device=self.device,
            )

    def score(
        self, name: str, models: Iterable[Model], out: Path, steps: int | None, kind: str
    ) -> list[Path]:
        """Score each model on the cases that its fold held out. Returns the folders."""
        representative = kind == REPRESENTATIVE
        for fold, trained in zip(self.folds, models, strict=True):
            model = _without_raters(trained) if representative else trained
            sampling = Sampling(self.num_samples, representative, steps, fold.seed)
            (split, cases), own = fold.split_and_digest, out / fold.folder
            terms = (FORMAT, __version__, self.convention, sampling, list(self.metrics))
            inputs = digest_of(cases, _model_digest(model), *terms)
            # A user's metric may read anything, so its earlier values prove nothing.
            if not self.metrics and _scored_from(own) == inputs:
                log.info(f"{fold.title(name)} is already scored.")
                continue
            log.info(f"Scoring the {kind} samples of {fold.title(name)}.")
            scoring = ScoringOptions(self.convention, metrics=self.metrics)
            reading = every_setting(fold.options)
            score_model(
                model, fold.data, own, sampling, scoring, split, reading, force=True, inputs=inputs
            )
        return [out / fold.folder for fold in self.folds]


def every_setting(options: DataOptions) -> dict[str, Any]:
    """Defaults too, so that no model's own settings choose other cases."""
    return {f"data.{key}": value for key, value in options.flat().items()}


def _scored_from(folder: Path) -> str | None:
    """The digest of the model, cases and settings that gave the scores in `folder`."""
    finish_commit(folder)
    with suppress(DiffosegError):
        stored = read_versioned_json(folder / SCORES_FILE, newest=FORMAT)
        return stored.get("source", {}).get("inputs")
    return None


def _model_digest(model: Model) -> str:
    weights = (tensor.cpu().numpy() for tensor in model.network.state_dict().values())
    adapted = files_digest([model.path / PROMPTS])
    about = (model.raters, model.config.model_dump_json(), model.training_patients.trained)
    return digest_of(*weights, adapted, *about)


def _without_raters(model: Model) -> Model:
    """The same samples for less work: no rater's mask is drawn beside them."""
    alone = copy.copy(model)
    alone.trained_raters, alone.adapted = (), {}
    return alone
