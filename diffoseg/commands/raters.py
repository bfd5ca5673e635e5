"""`raters`: how the raters agree, with no model."""

import json
import math
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from os import PathLike
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from diffoseg import __version__
from diffoseg.agreement.candidate import LEVEL, TESTED
from diffoseg.agreement.candidate_masks import Candidate
from diffoseg.agreement.fused_files import write_fused
from diffoseg.agreement.pair_scores import MOST_PAIRED
from diffoseg.agreement.raters import DICE, patients_with
from diffoseg.agreement.report import agreement_page
from diffoseg.agreement.study import Study, label_names
from diffoseg.data.case import Case, CaseFiles, files_of
from diffoseg.data.dataset import Dataset
from diffoseg.data.listing import full_path
from diffoseg.data.opening import open_data
from diffoseg.data.options import DataOptions, data_options, data_settings
from diffoseg.data.reading.masks import labels_in
from diffoseg.evaluation.per_case import check_options
from diffoseg.evaluation.selection import Checked, check_cases, select_cases
from diffoseg.evaluation.statistics import few_patients
from diffoseg.io.structures import check_format
from diffoseg.outputs import Output, ResultKind, beside
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.defaults import CONVENTION, FUSIONS, MARGIN, TOLERANCE
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath, write_text
from diffoseg.utils.names import identity
from diffoseg.utils.problems import some
from diffoseg.utils.settings import Overrides
from diffoseg.utils.tables import as_csv

_FORMAT = 2
_RESULTS = ["raters.json", "cases.csv", "report.html"]
_PAIRS = "pairs.csv"
_MIXED = "the cases mix millimetres with pixels, or slices with volumes"
_AGREEMENT = ResultKind("agreement report", beside(*_RESULTS, *(f"{name}/*" for name in FUSIONS)))


def raters(
    data: StrPath,
    *,
    out: StrPath,
    split: str = "all",
    write: Sequence[str] = (),
    format: str = "nifti",
    candidate: StrPath | None = None,
    margin: float = MARGIN,
    tolerance: float = TOLERANCE,
    force: bool = False,
    overrides: Overrides | None = None,
) -> dict[str, Any]:
    """Measure the raters' agreement. Writes report.html, raters.json and two tables into `out`.

    Args:
        write: Any of "majority", "staple" and "mean". Each gives `out/<name>/<case>` files.
        format: Of the first two: "nifti", "seg", "rtstruct" or "slicer".
        candidate: A rater's name, or a folder of masks, to judge against the other raters.
        margin: By what share the candidate may disagree more than they do, and still be within.
        tolerance: The distance that does not matter, for surface Dice, added path length and the
            verdict. In millimetres, or in pixels where the files give no size.
        overrides: `data.` settings.

    Returns:
        The content of raters.json.
    """
    fusions = _checked(write, format, margin, tolerance)
    options = _with_candidate(data_options(overrides), candidate)
    _refuse_unused(options, split, candidate, margin)
    # In full, so that a folder is never taken for a rater of its name.
    given = str(full_path(Path(candidate))) if isinstance(candidate, PathLike) else candidate
    with ExitStack() as stack:
        output = stack.enter_context(Output(out, _AGREEMENT, force=force))
        cohort = open_data(data, options, real_only=True, need_images=False, candidate=given)
        entries = {entry.id: entry for entry in select_cases(cohort, split)}
        judged = None if candidate is None else Candidate.named(candidate, cohort, entries)
        inputs = chain(files_of(cohort.entries), judged.files() if judged else ())
        # Staged, since fused masks of only some cases are no result.
        output.replace([*_RESULTS, _PAIRS, *fusions], inputs=inputs, staged=True)
        name = judged.name if judged else None
        observers = [rater for rater in cohort.raters if rater != name]
        scratch = stack.enter_context(TemporaryFile(dir=output.folder))

        def add(case: Case) -> None:
            case = judged.with_room(case, entries[case.id].files) if judged else case
            if panels := study.panels(case):
                with output.writing() as folder:
                    write_fused(folder, fusions, format, case, panels, study)
                study.add(
                    entries[case.id], case, panels, judged.masks(case, study) if judged else {}
                )

        if cohort.structures:  # Their names are known already, so one reading of the data does.
            study = Study(observers, {}, float(tolerance), name, scratch)
            if judged:
                judged.list_files(study.labels, {})
            checked = check_cases(cohort, list(entries.values()), add)
        else:
            checked = _check_labels(cohort, list(entries.values()), name)
            labels = label_names(checked.labels, checked.legend, cohort.options.legend)
            study = Study(observers, labels, float(tolerance), name, scratch)
            if judged:
                judged.list_files(study.labels, checked.legend)
            for entry in progress(entries.values(), "Comparing raters", len(entries)):
                add(entry.load())
        if DICE not in study.table.columns:
            raise _no_pairs(cohort, name)
        if study.left_out and tolerance != TOLERANCE:
            fix = "Leave --tolerance out, or study each kind of case alone."
            raise DiffosegError(f"{_MIXED}, so no tolerance applies to all.", fix, cohort.path)
        results = study.results(cohort.structures, margin)
        test = {"name": name, "measures": list(TESTED), "margin": margin, "level": LEVEL}
        content = {
            "format": _FORMAT,
            "cases": len(study.table.cases),
            "patients": len(set(study.table.patients)),
            "warnings": [*checked.warnings, *_warnings(study, cohort, results, judged)],
            "source": {
                "data": full_path(cohort.path).name,
                "split": split,
                "diffoseg": __version__,
            },
            "raters": observers,
            "ranked": cohort.ranked,
            "labels": list(study.labels),
            "unit": study.unit[0],
            "spatial_dims": study.unit[1],
            "tolerance": study.tolerance,
            "candidate": test | {"leakage": judged.leakage.overall} if judged else None,
            **results,
        }
        with output.writing() as folder:
            _write_results(folder, content, study, cohort)
    return content


def _check_labels(cohort: Dataset, entries: Sequence[CaseFiles], candidate: str | None) -> Checked:
    """A label that only the candidate uses is left out: the observers would agree on it fully."""
    own, theirs = set[int](), set[int]()

    def note(case: Case) -> None:
        for rater, mask in case.masks.items():
            (own if rater == candidate else theirs).update(labels_in(mask))

    checked = check_cases(cohort, entries, note if candidate in cohort.raters else None)
    if not (theirs and (extra := sorted(own - theirs))):
        return checked
    warning = f"Only {candidate} uses the labels {extra}, so they are not judged."
    log.warning(warning)
    labels = tuple(label for label in checked.labels if label not in extra)
    return checked._replace(labels=labels, warnings=(*checked.warnings, warning))


def _write_results(folder: Path, content: dict[str, Any], study: Study, cohort: Dataset) -> None:
    pictured = study.gallery.highest() if not cohort.structures else []
    write_text(
        folder / "report.html", agreement_page(content, pictured, study.worst, cohort.skipped)
    )
    write_text(folder / "cases.csv", as_csv(study.case_rows()))
    # These two hold every pair of raters, so their text is never in memory whole.
    with (folder / _PAIRS).open("w", encoding="utf-8", newline="") as file:
        file.writelines(as_csv([row]) for row in study.pair_rows())
    with (folder / "raters.json").open("w", encoding="utf-8", newline="") as file:
        json.dump(content, file, indent=2, ensure_ascii=False, allow_nan=False)
        file.write("\n")


def _checked(write: Sequence[str], format: str, margin: float, tolerance: float) -> list[str]:
    fusions = list(dict.fromkeys([write] if isinstance(write, str) else write))
    for name in fusions:
        if name not in FUSIONS:
            raise DiffosegError(f"{name!r} is not a kind of fused mask.", suggest(name, FUSIONS))
    check_format(format)
    if format != "nifti" and not set(fusions) - {"mean"}:
        cause = f"--format {format} is for fused masks, and none is asked for."
        raise DiffosegError(cause, "Add --write majority or --write staple.")
    check_options(CONVENTION, tolerance)
    if not 0 <= margin < math.inf:
        raise DiffosegError(f"the margin is {margin}.", "Pass a share of 0 or more, such as 0.25.")
    return fusions


def _with_candidate(options: DataOptions, candidate: StrPath | None) -> DataOptions:
    """`data.raters` chooses the observers, and need not repeat the candidate's name."""
    if not options.raters or candidate is None or isinstance(candidate, PathLike):
        return options
    if Path(candidate).exists() or identity(candidate) in map(identity, options.raters):
        return options
    return options.model_copy(update={"raters": (*options.raters, candidate)})


def _refuse_unused(
    options: DataOptions, split: str, candidate: StrPath | None, margin: float
) -> None:
    if candidate is None and margin != MARGIN:
        cause = "--margin is for judging a candidate, and none is given."
        raise DiffosegError(cause, "Name one with --candidate, or leave --margin out.")
    for key in ("data.fold", "data.folds", "data.split_seed"):
        if split == "all" and key in data_settings(options):
            cause = f"{key} decides the splits, but the study takes all cases."
            raise DiffosegError(cause, f"Add --split test, or leave {key} out.")


def _no_pairs(cohort: Dataset, candidate: str | None) -> DiffosegError:
    fix = "Add a second rater's masks."
    if cohort.structures:
        fix += (
            f" The raters are {some(cohort.raters)}, and the structures {some(cohort.structures)}."
            " data.rename joins the structures' names, and data.observers finds raters in them."
        )
    fix = cohort.observers_fix or fix
    beside = f" beside {candidate}" if candidate else ""
    cause = f"no case has masks by two raters{beside}, so there is no agreement to measure."
    return DiffosegError(cause, fix, cohort.path)


def _warnings(
    study: Study, cohort: Dataset, results: dict[str, Any], judged: Candidate | None
) -> list[str]:
    warnings = few_patients(patients_with(study.table, DICE))
    if alone := [name for name in cohort.structures if name not in results["structures"]]:
        warnings.append(
            f"No case has two raters' outlines of {some(alone, 20)}. If a name is another "
            "structure's, join them with data.rename."
        )
    if judged:
        warnings += judged.warnings(results["structures"])
        warnings += [
            f"{line} It is judged against the other observers there."
            for line in study.copied.found()
        ]
    if study.left_out:
        warnings.append(f"Lengths are left out, because {_MIXED}.")
    if len(study.raters) > MOST_PAIRED:
        warnings.append(
            f"With {counted(len(study.raters), 'rater')}, over {MOST_PAIRED}, the figures of "
            f"single pairs are in {_PAIRS} alone."
        )
    for warning in warnings:
        log.warning(warning)
    return warnings
