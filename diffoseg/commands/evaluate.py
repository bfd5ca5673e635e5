"""`evaluate`: draw masks from a model, and score them."""

from dataclasses import dataclass
from typing import Any

from diffoseg.data.case import Case, Entry
from diffoseg.data.cohort import Cohort, open_data
from diffoseg.data.listing import full_path
from diffoseg.data.options import data_options
from diffoseg.evaluation.case_scores import Prediction, ScoringOptions
from diffoseg.evaluation.leakage import leakage_warning
from diffoseg.evaluation.measures import CONVENTION, INDEPENDENT, REPRESENTATIVE, TOLERANCE
from diffoseg.evaluation.results import RESULTS, Results, check_options
from diffoseg.evaluation.scored_case import ScoredCase, packed_raters
from diffoseg.evaluation.selection import select_cases
from diffoseg.evaluation.sharing import shared
from diffoseg.inference.loading import load
from diffoseg.inference.model import Model
from diffoseg.metrics.inputs import as_batch, pack_checked
from diffoseg.metrics.packing import PackedMasks
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.defaults import NUM_SAMPLES, SEED
from diffoseg.utils.distributed import DistributedContext, distributed_context
from diffoseg.utils.errors import DiffosegError, whole_number
from diffoseg.utils.files import StrPath, check_output
from diffoseg.utils.problems import collect, raise_all
from diffoseg.utils.settings import Overrides


def evaluate(
    model: Model | StrPath,
    data: StrPath,
    *,
    out: StrPath,
    split: str | None = None,
    num_samples: int = NUM_SAMPLES,
    representative: bool = False,
    seed: int = SEED,
    steps: int | None = None,
    convention: str = CONVENTION,
    tolerance: float = TOLERANCE,
    device: str | None = None,
    force: bool = False,
    overrides: Overrides | None = None,
) -> dict[str, Any]:
    """Score a model against the raters. Writes report.html, cases.csv and scores.json into `out`.

    Under torchrun, every process makes this call. They share the cases, and one of them writes.

    Args:
        split: "train", "val", "test" or "all". By default test, or val if there is no test split.
        representative: Score evenly spread sets in place of independent draws.
        convention: Two empty masks have IoU 1 under "standard" and 0 under "diffoseg".
        tolerance: Of surface Dice, in millimetres, or in pixels where the files give no size.
        overrides: `data.` settings, over those that the model was trained with.

    Returns:
        The content of scores.json.
    """
    check_options(convention, tolerance)
    num_samples = whole_number("num_samples", num_samples, least=1)
    seed = whole_number("seed", seed, least=0)
    steps = None if steps is None else whole_number("steps", steps, least=1)
    sampling = REPRESENTATIVE if representative else INDEPENDENT
    with distributed_context(device) as context:
        folder = context.on_main(lambda: check_output(out, RESULTS, force=force))
        loaded = context.each(
            lambda: load(model, device=context.device if context.size > 1 else device)
        )
        options = data_options(overrides, loaded.config.data)
        cohort = context.each(lambda: open_data(data, options, real_only=True))
        split, entries = context.each(lambda: _chosen_cases(cohort, split))
        _check_same_cases(context, entries, cohort)
        scoring = ScoringOptions(loaded.labels, convention, float(tolerance), sampling)
        job = _Job(context, loaded, cohort, scoring, num_samples, steps, seed)
        results = job.score(entries)
        source = {
            "name": full_path(loaded.path).name,
            "data": full_path(cohort.path).name,
            "split": split,
            "preset": loaded.config.preset,
            "seed": seed,
            "steps": steps,
        }
        return context.on_main(lambda: results.finish(folder, source))


def _chosen_cases(cohort: Cohort, split: str | None) -> tuple[str, list[Entry]]:
    split = split or ("test" if cohort.select("test") else "val")
    entries = select_cases(cohort, split)
    log.info(f"Scoring {counted(len(entries), 'case')}. Split: {split} ({cohort.split_origin}).")
    return split, entries


def _check_same_cases(context: DistributedContext, entries: list[Entry], cohort: Cohort) -> None:
    """Each machine lists its own copy of the data."""
    if len(set(context.gather(tuple(entry.id for entry in entries)))) > 1:
        raise DiffosegError(
            "holds different cases for different processes.",
            "Give every machine the same data.",
            cohort.path,
        )


@dataclass(frozen=True)
class _Job:
    context: DistributedContext
    model: Model
    cohort: Cohort
    scoring: ScoringOptions
    num_samples: int
    steps: int | None
    seed: int

    def score(self, entries: list[Entry]) -> Results:
        """A scorer that, in the leading process, holds every case."""
        # Every bad file is found now, and not one at a time after hours of sampling.
        checked = progress(shared(self.context, self._problems, entries), "Checking", len(entries))
        raise_all([problem for problems in checked for problem in problems])
        model, results = self.model, Results(self.cohort.raters, self.scoring, self.cohort.warnings)
        if warning := leakage_warning(
            model.training_patients, model.trained_on_lidc, self.cohort, entries
        ):
            results.warn(warning)
        for case in progress(
            shared(self.context, self._measure, entries), "Evaluating", len(entries)
        ):
            if self.context.is_main:
                results.add(case)
        return results

    def _problems(self, entry: Entry) -> list[DiffosegError]:
        problems: list[DiffosegError] = []
        with collect(problems):
            packed_raters(entry.load(), self.cohort.raters, self.scoring.labels)
        return problems

    def _measure(self, entry: Entry) -> ScoredCase:
        case = entry.load()
        # A case's draws depend on its image and the seed alone, so any process gives the same.
        return ScoredCase.of(
            entry, case, self._predict(case), self.cohort.raters, self.scoring
        ).light()

    def _predict(self, case: Case) -> Prediction:
        model = self.model
        options: dict[str, Any] = {"steps": self.steps, "seed": self.seed}

        def packed(masks: Any) -> PackedMasks:
            return pack_checked(as_batch(masks[None], "samples")[0], "samples", len(model.labels))

        evenly = self.scoring.sampling == REPRESENTATIVE
        return Prediction(
            samples=packed(
                model.sample_case(
                    case, num_samples=self.num_samples, representative=evenly, **options
                )
            ),
            unprompted=packed(model.segment_case(case, **options)[None]),
            prompted={
                rater: packed(model.segment_case(case, rater=rater, **options)[None])
                for rater in model.raters
            },
        )
