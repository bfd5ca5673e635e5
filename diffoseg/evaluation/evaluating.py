"""`evaluate`: draw masks from a model, and score them."""

from typing import Any

from diffoseg.console import counted, log, progress
from diffoseg.data.case import Case, Entry
from diffoseg.data.cohort import Cohort, open_data
from diffoseg.data.listing import full_path
from diffoseg.data.options import data_options
from diffoseg.data.problems import collect, raise_all
from diffoseg.defaults import NUM_SAMPLES, SEED
from diffoseg.errors import DiffosegError, whole_number
from diffoseg.evaluation.leakage import leakage_warning
from diffoseg.evaluation.measured import Measured, packed_raters
from diffoseg.evaluation.measures import CONVENTION, INDEPENDENT, REPRESENTATIVE, TOLERANCE
from diffoseg.evaluation.measuring import Prediction, Rules
from diffoseg.evaluation.scorer import RESULTS, Scorer, check_rules
from diffoseg.evaluation.selection import select_cases
from diffoseg.files import StrPath, check_output
from diffoseg.inference.loading import load
from diffoseg.inference.model import Model
from diffoseg.metrics.inputs import as_batch, pack_checked
from diffoseg.metrics.packing import PackedMasks
from diffoseg.settings import Overrides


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

    Args:
        split: "train", "val", "test" or "all". By default test, or val if there is no test split.
        representative: Score evenly spread sets in place of independent draws.
        convention: Two empty masks have IoU 1 under "standard" and 0 under "diffoseg".
        tolerance: Of surface Dice, in millimetres, or in pixels where the files give no size.
        overrides: `data.` settings, over those that the model was trained with.

    Returns:
        The content of scores.json.
    """
    check_rules(convention, tolerance)
    num_samples = whole_number("num_samples", num_samples, least=1)
    seed = whole_number("seed", seed, least=0)
    steps = None if steps is None else whole_number("steps", steps, least=1)
    folder = check_output(out, RESULTS, force=force)
    loaded = load(model, device=device)
    cohort = open_data(data, data_options(overrides, loaded.config.data), real_only=True)
    split = split or ("test" if cohort.select("test") else "val")
    entries = select_cases(cohort, split)
    log.info(f"Scoring {counted(len(entries), 'case')}. Split: {split} ({cohort.split_origin}).")
    _check_cases(cohort, entries, loaded.labels)

    sampling = REPRESENTATIVE if representative else INDEPENDENT
    rules = Rules(loaded.labels, convention, float(tolerance), sampling)
    scorer = Scorer(cohort.raters, rules, cohort.warnings)
    if warning := leakage_warning(
        loaded.training_patients, loaded.trained_on_lidc, cohort, entries
    ):
        scorer.warn(warning)
    for entry in progress(entries, "Evaluating"):
        case = entry.load()
        prediction = _predict(loaded, case, num_samples, representative, steps=steps, seed=seed)
        scorer.add(Measured.of(entry, case, prediction, cohort.raters, rules))
        del case  # Or two volumes would be held while the next one loads.
    source = {
        "name": full_path(loaded.path).name,
        "data": full_path(cohort.path).name,
        "split": split,
        "preset": loaded.config.preset,
        "seed": seed,
        "steps": steps,
    }
    return scorer.finish(folder, source)


def _check_cases(cohort: Cohort, entries: list[Entry], labels: tuple[int, ...]) -> None:
    """Find every bad file now, and not one at a time after hours of sampling."""
    problems: list[DiffosegError] = []
    for entry in progress(entries, "Checking"):
        with collect(problems):
            packed_raters(entry.load(), cohort.raters, labels)
    raise_all(problems)


def _predict(
    model: Model, case: Case, num_samples: int, representative: bool, **options: Any
) -> Prediction:
    def packed(masks: Any) -> PackedMasks:
        return pack_checked(as_batch(masks[None], "samples")[0], "samples", len(model.labels))

    drawing = {"representative": True, **options} if representative else options
    return Prediction(
        samples=packed(model.sample_case(case, num_samples=num_samples, **drawing)),
        unprompted=packed(model.segment_case(case, **options)[None]),
        prompted={
            rater: packed(model.segment_case(case, rater=rater, **options)[None])
            for rater in model.raters
        },
    )
