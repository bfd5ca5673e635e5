"""`score`: score the masks that any tool has saved."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from diffoseg.data.case import Entry
from diffoseg.data.cohort import Cohort
from diffoseg.data.listing import composed, full_path
from diffoseg.data.source import Data, DataSource
from diffoseg.evaluation.case_scores import ScoringOptions
from diffoseg.evaluation.leakage import leakage_warning
from diffoseg.evaluation.predictions import (
    LAYOUT,
    SavedCase,
    check_alike,
    list_case,
    predicted_cases,
)
from diffoseg.evaluation.results import RESULTS, SCORES, Results, check_options, telling_name
from diffoseg.evaluation.scored_case import ScoredCase
from diffoseg.evaluation.selection import check_cases, select_cases
from diffoseg.evaluation.user_metrics import UserMetrics, checked_metrics
from diffoseg.utils.console import log, progress
from diffoseg.utils.defaults import CONVENTION, TOLERANCE
from diffoseg.utils.errors import DiffosegError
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
            all the cases that are predicted.
        convention: Two empty masks have IoU 1 under "standard" and 0 under "diffoseg".
        tolerance: Of surface Dice, in millimetres, or in pixels where the files give no size.
        metrics: Functions of your own by name, as `evaluate` takes them.
        overrides: `data.` settings.

    Returns:
        The content of scores.json.
    """
    check_options(convention, tolerance)
    metrics = checked_metrics(metrics)
    with Output(out, SCORES, force=force) as output:
        output.claim(RESULTS)
        predictions = Path(predictions)
        paths = predicted_cases(predictions)
        cohort = DataSource.of(data).to_score(overrides, need_images=False)
        entries, warnings = _match(cohort, split, set(paths), predictions)
        labels, told, _ = check_cases(cohort, entries)
        saved = [list_case(paths[composed(entry.id)], cohort, labels) for entry in entries]
        check_alike(saved)
        scoring = ScoringOptions(labels, convention, float(tolerance), saved[0].sampling, metrics)
        results = Results(cohort.raters, scoring, told)
        for warning in [
            *_leakage(saved, cohort, entries),
            *warnings,
            *_lacking(saved, cohort.structures),
        ]:
            results.warn(warning)
        for entry, files in progress(list(zip(entries, saved, strict=True)), "Scoring"):
            results.add(_scored(entry, files, cohort, scoring))
        source = {
            "name": telling_name(predictions),
            "data": full_path(cohort.path).name,
            "split": split or "all predicted",
        }
        return results.finish(output, source)


def _scored(entry: Entry, files: SavedCase, cohort: Cohort, scoring: ScoringOptions) -> ScoredCase:
    case = entry.load()
    if cohort.structures:
        return ScoredCase.of_structures(
            entry, case, files.read_structures(case, cohort.options), scoring
        )
    prediction = files.read(case, scoring.labels, cohort.options)
    return ScoredCase.of(entry, case, prediction, cohort.raters, scoring)


def _lacking(saved: list[SavedCase], structures: Sequence[str]) -> list[str]:
    lacking = [
        f"{name} in {files.path.name}"
        for files in saved
        for name in structures
        if files.parts and any(name not in own for own in files.parts.values())
    ]
    return [f"Not predicted, and so scored as empty: {some(lacking)}."] * bool(lacking)


def _match(
    cohort: Cohort, split: str | None, predicted: set[str], folder: Path
) -> tuple[list[Entry], list[str]]:
    """The cases to score, and warnings that name the missing and the extra ones."""
    known = {composed(entry.id): entry for entry in cohort.select(None)}
    extra = sorted(predicted - set(known))
    if len(extra) == len(predicted):
        raise DiffosegError(
            f"none of its cases ({some(extra, 3)}) is in {cohort.path}, "
            f"whose cases are {some(list(known), 3)}.",
            LAYOUT,
            folder,
        )
    warnings = [f"Extra cases, not in the data and not scored: {some(extra, 20)}."] * bool(extra)
    if split is None:
        splits = {known[name].split for name in predicted & set(known)}
        expected = [entry for entry in known.values() if entry.split in splits]
    else:
        expected = select_cases(cohort, split)
    entries = [entry for entry in expected if composed(entry.id) in predicted]
    if missing := [entry.id for entry in expected if composed(entry.id) not in predicted]:
        names = some(missing, 20)
        if split is not None:
            raise DiffosegError(
                f"predictions are missing for {len(missing)} of the {len(expected)} cases in the "
                f"split {split!r}: {names}. {' '.join(warnings)}".strip(),
                "Predict them, or leave out --split to score only what is here.",
                folder,
            )
        warnings.append(f"Missing cases, in the same splits but not predicted: {names}.")
    if outside := len(predicted) - len(extra) - len(entries):
        log.info(f"Leaving out {outside:,} predicted cases that are not in the {split} split.")
    return entries, warnings


def _leakage(saved: list[SavedCase], cohort: Cohort, entries: list[Entry]) -> Iterator[str]:
    # In cross-validation, each fold's cases have their own model.
    by_model = defaultdict(list)
    for files, entry in zip(saved, entries, strict=True):
        if files.model:
            by_model[files.model].append(entry)
    for model, own in by_model.items():
        from diffoseg.bundle.record import read_record  # This imports MONAI.

        try:
            record = read_record(model)
        except DiffosegError:
            yield (
                f"The model {model.name} that made these masks cannot be read, "
                "so it is not known whether it was trained on these patients."
            )
            continue
        if warning := leakage_warning(record.patients, record.facts.profile, cohort, own):
            yield warning
