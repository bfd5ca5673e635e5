"""`score`: score the masks that any tool has saved."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffoseg.data.case import CaseFiles
from diffoseg.data.dataset import SPLITS
from diffoseg.data.opening import Data, DataSource
from diffoseg.evaluation.authorship import Leakage
from diffoseg.evaluation.locating import LAYOUT
from diffoseg.evaluation.masks import CopiedOutlines, raters_masks
from diffoseg.evaluation.per_case import ScoringOptions, UserMetrics
from diffoseg.evaluation.saved import SavedCase, SavedPredictions, no_prediction
from diffoseg.evaluation.selection import cases_for_saved, check_cases, select_cases
from diffoseg.outputs import Output
from diffoseg.outputs.manifest import Manifest
from diffoseg.scoring.results import RESULTS, SCORES, Results, telling_name
from diffoseg.utils.console import log, progress
from diffoseg.utils.defaults import CONVENTION, TOLERANCE
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.problems import raise_all, some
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
            `<case>/rater_<name>` files are scored as that rater's prompt. Samples count as
            independent, unless `<case>/summary.json` holds
            `{"settings": {"sampling": "representative"}}`.
        split: "train", "val", "test" or "all": every case in it must be predicted. By default,
            the splits that hold predictions. A case there for which the tool saved nothing has
            failed, and is scored as empty.
        convention, tolerance, metrics: As `evaluate` takes them.
        overrides: `data.` settings. For `predict`'s masks, patients and splits are the model's.

    Returns:
        The content of scores.json, as `evaluate` gives it.

    Example:
        >>> data = diffoseg.data.write_phantoms("few", cases=3, shape=(32, 32))
        >>> _ = diffoseg.predict("diffoseg-demo/run", data, out="masks", num_samples=2)
        >>> diffoseg.score("masks", data, out="scores")["samples"]
        2
    """
    scoring = ScoringOptions(convention, tolerance, metrics)
    folder = Path(predictions)
    with Output(out, SCORES, force=force) as output:
        output.replace(RESULTS)
        cohort = cases_for_saved(folder, DataSource.of(data), split, overrides)
        raise_all(cohort.problems)
        saved = SavedPredictions.find(folder, cohort)
        split, entries, warnings = _cases_to_answer(saved, split)
        saved = saved.only({entry.id for entry in entries})
        labels, told, legend = check_cases(cohort, entries)
        if not cohort.structures:  # As in `evaluate`, the model's classes count too.
            labels = tuple(sorted({*labels, *(n for each in saved.origins for n in each.classes)}))
        listed = _with_failures(saved.listed(labels, legend), entries, folder)
        origins = {case: own.origin for case, own in listed.items()}
        scoring = replace(scoring, labels=labels, sampling=origins[entries[0].id].sampling)
        results = Results(cohort, scoring, Leakage().check_saved(origins, cohort), list(told))
        results.warn(*warnings, *_failures(listed, entries))
        copied = CopiedOutlines(telling_name(folder))

        def add(entry: CaseFiles, own: SavedCase) -> None:
            as_read = entry.load()
            case = own.widened(as_read, entry.files, cohort.options)
            masks = own.read(case, labels, cohort.options)
            if own.origin.model is None:
                for name, raters in raters_masks(case, labels).items():
                    copied.add(case.id, name, masks[name].unprompted, raters)
            results.keep(*results.score(entry, case, masks, as_read))

        for entry in progress(entries, "Scoring"):
            add(entry, listed[entry.id])
        results.warn(*(f"{line} Its scores there are too good." for line in copied.found()))
        absent = [case for case, own in listed.items() if own.absent]
        return results.write(output, folder, split, absent=absent)


def _cases_to_answer(
    saved: SavedPredictions, split: str | None
) -> tuple[str, list[CaseFiles], list[str]]:
    """Their splits in words, the cases whether or not the folder holds them, and warnings."""
    cohort, places, warnings = saved.cohort, saved.places, []
    if not places:
        raise DiffosegError(
            f"none of its cases ({some(saved.strays, 3)}) is in {cohort.path}, "
            f"whose cases are {some([entry.id for entry in cohort.entries], 3)}.",
            LAYOUT,
            saved.folder,
        )
    if saved.strays:
        warnings.append(f"Extra cases, not in the data and not scored: {some(saved.strays, 20)}.")
    if split is not None:
        entries = select_cases(cohort, split)
        if missing := [entry.id for entry in entries if entry.id not in places]:
            raise DiffosegError(
                f"predictions are missing for {len(missing)} of the {len(entries)} cases in the "
                f"split {split!r}: {some(missing, 20)}. {' '.join(warnings)}".strip(),
                "Predict them. Where the tool found nothing, save an empty mask or folder.",
                saved.folder,
            )
        if outside := len(places) - len(entries):
            log.info(f"Leaving out {outside:,} predicted cases that are not in the {split} split.")
        return split, entries, warnings
    splits = {entry.split for entry in cohort.entries if entry.id in places}
    # A tool that was run on training cases knows nothing of a split that diffoseg drew.
    is_drawn = cohort.split_origin.startswith("drawn") and "train" in splits
    entries = [entry for entry in cohort.entries if is_drawn or entry.split in splits]
    is_all = len(entries) == len(cohort.entries)
    split = "all" if is_all else " and ".join(name for name in SPLITS if name in splits)
    if all(origin.model for origin in saved.origins):
        # `predict` saves empty masks too, so a case that it never wrote is missing, and not failed.
        asked = {*places, *(name.partition("/")[0] for name in Manifest(saved.folder).files)}
        if unasked := sorted(entry.id for entry in entries if entry.id not in asked):
            warnings.append(
                f"`predict` was not run on {len(unasked)} of the {len(entries)} cases in the "
                f"same splits, so they are not scored: {some(unasked, 20)}."
            )
            return f"part of {split}", [entry for entry in entries if entry.id in asked], warnings
    return split, entries, warnings


def _with_failures(
    listed: Mapping[str, SavedCase], entries: Sequence[CaseFiles], folder: Path
) -> dict[str, SavedCase]:
    """Every case to score. One with nothing saved gets as many empty masks as the others have."""
    present = {case: own for case, own in listed.items() if not own.absent}
    first = next(iter(present.values()), no_prediction(folder))
    # Scores depend on the samples' count and kind, so a mean over unlike cases means nothing.
    for case in present.values():
        if len(case.samples) != len(first.samples):
            raise DiffosegError(
                f"holds {len(case.samples)} samples, but {first.path} holds {len(first.samples)}.",
                "Save the same number of samples for every case.",
                case.path,
            )
        if (own := case.origin.sampling) != first.origin.sampling:
            raise DiffosegError(
                f"holds {own} samples, but {first.path} holds {first.origin.sampling} ones.",
                "Predict every case with --representative, or every case without. "
                "Samples with no summary.json count as independent.",
                case.path,
            )
        if odd := sorted(set(case.prompted) ^ set(first.prompted)):
            raise DiffosegError(
                f"only one of this and {first.path} holds rater_{odd[0]}.",
                "Save the same raters' masks for every case.",
                case.path,
            )
    return {entry.id: present.get(entry.id) or first.emptied(folder) for entry in entries}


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
        if not saved[entry.id].absent
        for name in sorted({name for drawn in entry.drawn.values() for name in drawn})
        if not any(isinstance(own, Path) or name in own for own in saved[entry.id].sources)
    ]
    if lacking:
        warnings.append(f"Not predicted, and so scored as empty: {some(lacking)}.")
    return warnings
