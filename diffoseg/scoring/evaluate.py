"""`evaluate`: draw masks from a model, and score them."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.opening import Data, DataSource
from diffoseg.evaluation.authorship import Leakage
from diffoseg.evaluation.masks import LABEL_MAP, Prediction, raters_masks
from diffoseg.evaluation.per_case import GED, ScoredCase, ScoringOptions, UserMetrics
from diffoseg.evaluation.selection import cases_to_score, check_cases, select_cases
from diffoseg.evaluation.table import BINARY
from diffoseg.io.regions import members
from diffoseg.loading import load
from diffoseg.metrics.functional import pack_checked
from diffoseg.metrics.packing import PackedMasks
from diffoseg.model import Model
from diffoseg.outputs import Output
from diffoseg.scoring.cases import CaseLoop, Sampling, plain_loop
from diffoseg.scoring.results import RESULTS, SCORES, Draw, Results
from diffoseg.transforms.lesion_crops import as_lesion_crops
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.defaults import CONVENTION, NUM_SAMPLES, SEED, TOLERANCE
from diffoseg.utils.distributed import distributed_context
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.settings import Overrides


def evaluate(
    model: Model | StrPath,
    data: Data,
    *,
    out: StrPath,
    split: str | None = None,
    num_samples: int = NUM_SAMPLES,
    representative: bool = False,
    seed: int = SEED,
    steps: int | None = None,
    convention: str = CONVENTION,
    tolerance: float = TOLERANCE,
    metrics: UserMetrics | None = None,
    device: str | None = None,
    force: bool = False,
    overrides: Overrides | None = None,
) -> dict[str, Any]:
    """Score a model against the raters. Writes report.html, cases.csv and scores.json into `out`.

    Under torchrun, every process makes this call. They share the cases, and one of them writes.

    Args:
        data: A path, or a `MultiRaterDataset`.
        split: "train", "val", "test" or "all". By default test, or val if there is no test split.
        representative: Score evenly spread sets in place of independent draws.
        convention: Two empty masks have IoU 1 under "standard" and 0 under "diffoseg".
        tolerance: Of surface Dice, in millimetres, or in pixels where the files give no size.
        metrics: Functions of your own by name. Each takes samples (B, N, *S) and raters (B, M, *S),
            and returns (B,). One that takes `image` and `mask` is a feature, and gets its spread.
        overrides: `data.` settings, over those that the model was trained with.

    Returns:
        The content of scores.json. Each score has its `mean`, and `low` and `high` over patients.

        - `metrics`: the model's. `groups` splits some by each of the cases' attributes.
        - `references`: the same for the raters' `majority`, for `nothing`, and for each of the
          `raters` against the rest. `between_raters` is the mean of the rest against each.
        - `differences`: the model's minus those, case by case, and whether each is `detectable`.
        - `cross_rater`: each prompt against each rater. `reliability`: the calibration curve.
        - `classes`, `structures`: all but `groups` again, for each label or named structure.
        - `leakage`: whether the model learnt from these patients. `per_case`: for `compare`.

    Example:
        >>> data = diffoseg.data.write_phantoms("few", cases=3, shape=(32, 32))
        >>> scores = diffoseg.evaluate("diffoseg-demo/run", data, out="scores", split="all")
        >>> sorted(scores["metrics"]["ged"])
        ['high', 'low', 'mean']
    """
    sampling = Sampling(num_samples, representative, steps, seed)
    scoring = ScoringOptions(convention, tolerance, metrics)
    return score_model(model, data, out, sampling, scoring, split, overrides, device, force)


def score_model(
    model: Model | StrPath,
    data: Data,
    out: StrPath,
    sampling: Sampling,
    scoring: ScoringOptions,
    split: str | None,
    overrides: Overrides | None,
    device: str | None = None,
    force: bool = False,
    loop: CaseLoop = plain_loop,
    inputs: str | None = None,
) -> dict[str, Any]:
    """For a bundle's evaluator and for studies. `inputs` digests all that decides the scores."""
    source = DataSource.of(data)
    with distributed_context(device) as context, ExitStack() as lock:
        output = Output(out, SCORES, force=force)
        context.on_main(lambda: lock.enter_context(output).replace(RESULTS))
        loaded = context.each(
            lambda: load(model, device=context.device if context.size > 1 else device)
        )
        # A bundle's config always gives the model's own number.
        if not (loaded.network.diffuses or sampling.steps in (None, loaded.config.diffusion.steps)):
            raise steps_without_effect(loaded.config.preset)
        cohort = context.each(lambda: cases_to_score(loaded, source, overrides))
        if not cohort.structures:
            cohort = context.each(lambda: as_lesion_crops(cohort, loaded.spec.fingerprint))
        # A dataset of training cases alone was made so on purpose.
        fallback = "val" if source.cases is None else "train"
        split, entries = context.each(lambda: _chosen_cases(cohort, split, fallback))
        if len(set(context.gather(tuple(entry.id for entry in entries)))) > 1:
            cause = "holds different cases for different processes."
            raise DiffosegError(cause, "Give every machine the same data.", cohort.path)
        classes = _structures_classes(loaded, cohort)
        labels = BINARY if classes else loaded.labels
        # Every bad file is found now, and not one at a time after hours of sampling.
        fits = partial(raters_masks, labels=labels)
        checked = context.on_main(lambda: check_cases(cohort, entries, fits))
        scoring = replace(scoring, labels=labels, sampling=sampling.kind)
        leakage = context.on_main(
            lambda: Leakage().check(loaded.training_patients, loaded.profile, cohort, entries)
        )
        results = Results(cohort, scoring, leakage, list(checked.warnings))

        def add(pictured: tuple[ScoredCase, Draw]) -> dict[str, Any]:
            if context.is_main:
                results.keep(*pictured)
            return {"id": pictured[0].info.id, "ged": pictured[0].scores.mean(GED)}

        def score_each(some: Iterable[CaseFiles]) -> Iterator[tuple[ScoredCase, Draw]]:
            for entry, case, whole in _predictions(loaded, sampling, some):
                masks = {name: whole.of_classes(own) for name, own in classes.items()}
                scored, draw = results.score(entry, case, masks or {LABEL_MAP: whole}, case)
                yield scored, partial(list, draw())  # Close-ups are cheaper to send than an image.

        scored = context.map_stream(score_each, entries)
        loop(add, progress(scored, "Evaluating", len(entries)), len(entries))
        steps = loaded.steps_or_default(sampling.steps) if loaded.network.diffuses else None
        about = {"preset": loaded.config.preset, "seed": sampling.seed, "steps": steps}
        about |= {"inputs": inputs} if inputs else {}
        scores = context.on_main(lambda: results.write(output, loaded.path, split, **about))
        context.on_main(lock.close)
        return scores


def steps_without_effect(preset: str) -> DiffosegError:
    cause = f"{preset} draws a mask in one pass, so the number of steps has no effect."
    return DiffosegError(cause, "Leave out --steps.")


def _chosen_cases(cohort: Dataset, split: str | None, fallback: str) -> tuple[str, list[CaseFiles]]:
    split = split or next((name for name in ("test", "val") if cohort.select(name)), fallback)
    entries = select_cases(cohort, split)
    log.info(f"Scoring {counted(len(entries), 'case')}. Split: {split} ({cohort.split_origin}).")
    return split, entries


def _structures_classes(model: Model, cohort: Dataset) -> dict[str, np.ndarray]:
    """Which of the model's classes lie in each of the data's named structures, if it has any."""
    classes = members(model.labels, model.structures)
    return {name: classes[own] for name, own in model.structures_in(cohort).items()}


def _predictions(
    model: Model, sampling: Sampling, entries: Iterable[CaseFiles]
) -> Iterator[tuple[CaseFiles, Case, Prediction]]:
    """A case's draws depend on its image and the seed alone, so any process gives the same."""

    def packed(each: Iterable[Any]) -> list[PackedMasks]:
        return [pack_checked(masks.numpy(), "samples", len(model.labels)) for masks in each]

    drawing: dict[str, Any] = {"steps": sampling.steps, "seed": sampling.seed}
    for cases, batch in model.batched_cases(entries):
        samples = packed(model.sample_batch(batch, **vars(sampling)))
        best = {
            rater: packed(mask[None] for mask in model.segment_batch(batch, rater=rater, **drawing))
            for rater in model.raters
        }
        for row, (entry, case) in enumerate(cases):
            yield entry, case, Prediction(samples[row], {name: best[name][row] for name in best})
