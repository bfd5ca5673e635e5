"""`score`: score the masks that any tool has saved."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from diffoseg.data.case import CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.listing import full_path
from diffoseg.data.opening import Data, DataSource
from diffoseg.evaluation.as_trained import cases_for_saved
from diffoseg.evaluation.authorship import Leakage
from diffoseg.evaluation.copied import CopiedOutlines
from diffoseg.evaluation.matching import Matching
from diffoseg.evaluation.per_case import ScoringOptions
from diffoseg.evaluation.predictions import SavedCase, check_alike, list_cases, predicted_cases
from diffoseg.evaluation.results import RESULTS, SCORES, Results, check_options, telling_name
from diffoseg.evaluation.scored_case import ScoredCase, packed_raters, packed_structure
from diffoseg.evaluation.selection import check_cases
from diffoseg.evaluation.user_metrics import UserMetrics, checked_metrics
from diffoseg.evaluation.widening import widened
from diffoseg.utils.console import progress
from diffoseg.utils.defaults import CONVENTION, TOLERANCE
from diffoseg.utils.files import StrPath
from diffoseg.utils.outputs import Output
from diffoseg.utils.problems import some
from diffoseg.utils.settings import Overrides


def score(
    predictions: StrPath,
    data: Data,
    *,
    out: StrPath,
    split: str | None = None,
    convention: str = CONVENTION,
    tolerance: float = TOLERANCE,
    metrics: UserMetrics | None = None,
    force: bool = False,
    overrides: Overrides | None = None,
) -> dict[str, Any]:
    """Score saved masks against the raters. Writes report.html, cases.csv and scores.json.

    Args:
        predictions: A folder with `<case>/sample_*` files, or with one mask per case.
            `<case>/rater_<name>` files are scored as that rater's prompt.
        split: "train", "val", "test" or "all": every case in it must be predicted. By default,
            the splits that hold predictions. A case there for which the tool saved nothing has
            failed, and is scored as empty.
        convention: Two empty masks have IoU 1 under "standard" and 0 under "diffoseg".
        tolerance: Of surface Dice, in millimetres, or in pixels where the files give no size.
        metrics: Functions of your own by name, as `evaluate` takes them.
        overrides: `data.` settings. For `predict`'s masks, patients and splits are the model's.

    Returns:
        The content of scores.json.
    """
    check_options(convention, tolerance)
    metrics = checked_metrics(metrics)
    with Output(out, SCORES, force=force) as output:
        output.claim(RESULTS)
        predictions = Path(predictions)
        paths = predicted_cases(predictions)
        cohort = cases_for_saved(predictions, paths, DataSource.of(data), split, overrides)
        matching = Matching.of(predictions, paths, cohort, split)
        labels, told, legend = check_cases(cohort, matching.entries)
        labels = labels if cohort.structures else matching.with_models_labels(labels)
        saved = _with_failures(list_cases(matching.places, cohort, labels, legend), matching)
        origins = {case: files.origin for case, files in saved.items()}
        sampling = next(iter(origins.values())).sampling
        scoring = ScoringOptions(labels, convention, float(tolerance), sampling, metrics)
        leakage = Leakage().check_saved(origins, cohort)
        results = Results(cohort.raters, scoring, leakage, told)
        for warning in [*matching.warnings, *_failures(saved, matching.entries)]:
            results.warn(warning)
        copied = CopiedOutlines(telling_name(predictions))
        for entry in progress(matching.entries, "Scoring"):
            results.add(_scored(entry, saved[entry.id], cohort, scoring, copied))
        for line in copied.found():
            results.warn(f"{line} Its scores there are too good.")
        source = {
            "name": telling_name(predictions),
            "data": full_path(cohort.path).name,
            "split": matching.split,
            "absent": [case for case, files in saved.items() if files.absent],
        }
        return results.finish(output, source)


def _with_failures(listed: Mapping[str, SavedCase], matching: Matching) -> dict[str, SavedCase]:
    """Every case to score. One with nothing saved gets as many empty masks as the others have."""
    present = {case: files for case, files in listed.items() if not files.absent}
    if present:
        check_alike(list(present.values()))
    nothing = SavedCase.of_nothing(matching.folder, next(iter(present.values()), None))
    return {entry.id: present.get(entry.id, nothing) for entry in matching.entries}


def _scored(
    entry: CaseFiles,
    files: SavedCase,
    cohort: Dataset,
    scoring: ScoringOptions,
    copied: CopiedOutlines,
) -> ScoredCase:
    read = entry.load()
    case = widened(read, entry.files, files.files, cohort.options)
    as_read = None if case is read else read
    may_be_copy = files.origin.model is None
    if cohort.structures:
        predictions = files.read_structures(case, cohort.options)
        for name, own in predictions.items() if may_be_copy else ():
            copied.add(case.id, name, own.unprompted, packed_structure(case, name))
        return ScoredCase.of_structures(entry, case, predictions, scoring, as_read)
    prediction = files.read(case, scoring.labels, cohort.options)
    if may_be_copy:
        raters = packed_raters(case, cohort.raters, scoring.labels)
        copied.add(case.id, "", prediction.unprompted, raters)
    return ScoredCase.of(entry, case, prediction, cohort.raters, scoring, as_read)


def _failures(saved: Mapping[str, SavedCase], entries: Sequence[CaseFiles]) -> list[str]:
    warnings = []
    if absent := [case for case, files in saved.items() if files.absent]:
        warnings.append(
            f"No prediction for {len(absent)} of the {len(saved)} cases, so they are scored as "
            f"empty: {some(absent, 20)}. If the tool had only some cases to do, list those in a "
            "table, and pass --set data.cases=FILE."
        )
    lacking = [
        f"{name} in {entry.id}"
        for entry in entries
        if (files := saved[entry.id]).parts and not files.absent
        for name in sorted({name for drawn in entry.drawn.values() for name in drawn})
        if not any(name in own for own in files.parts.values())
    ]
    if lacking:
        warnings.append(f"Not predicted, and so scored as empty: {some(lacking)}.")
    return warnings
