"""`raters`: how the raters agree, with no model."""

import math
from collections.abc import Sequence
from typing import Any

from diffoseg import __version__
from diffoseg.commands.candidates import Candidate
from diffoseg.commands.fused_files import write_fused
from diffoseg.data.case import Case, files_of
from diffoseg.data.cohort import Cohort, open_data
from diffoseg.data.listing import full_path
from diffoseg.data.options import data_options
from diffoseg.data.structures.writing import check_format
from diffoseg.evaluation.agreement import DICE
from diffoseg.evaluation.candidate import LEVEL
from diffoseg.evaluation.report.agreement import agreement_page
from diffoseg.evaluation.results import check_options
from diffoseg.evaluation.selection import check_cases, select_cases
from diffoseg.evaluation.statistics import few_patients
from diffoseg.evaluation.study import Study, label_names
from diffoseg.utils.console import log, progress
from diffoseg.utils.defaults import CONVENTION, FUSIONS, MARGIN, TOLERANCE
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath, write_json, write_text
from diffoseg.utils.outputs import Output, ResultKind, beside
from diffoseg.utils.problems import some
from diffoseg.utils.settings import Overrides
from diffoseg.utils.tables import as_csv

_FORMAT = 2
_RESULTS = ["raters.json", "cases.csv", "report.html"]
_PAIRS = "pairs.csv"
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
        tolerance: Of surface Dice, in millimetres, or in pixels where the files give no size.
        overrides: `data.` settings.

    Returns:
        The content of raters.json.
    """
    fusions = _checked(write, format, margin, tolerance)
    with Output(out, _AGREEMENT, force=force) as output:
        cohort = open_data(
            data,
            data_options(overrides),
            real_only=True,
            need_images=False,
            candidate=candidate if isinstance(candidate, str) else None,
        )
        output.protect(files_of(cohort.entries))
        output.claim([*_RESULTS, _PAIRS, *fusions])
        output.retire(fusions)
        output.holding = True  # Fused masks of only some cases are no result.
        entries = {entry.id: entry for entry in select_cases(cohort, split)}
        judged = None if candidate is None else Candidate.named(candidate, cohort)
        name = judged.name if judged else None
        observers = [rater for rater in cohort.raters if rater != name]
        if judged and judged.saved:
            output.protect(
                file for path in judged.saved.values() for file in (path, *path.rglob("*"))
            )

        def add(case: Case) -> None:
            if panels := study.panels(case):
                with output.writing() as folder:
                    write_fused(folder, fusions, format, case, panels, study)
                study.add(
                    entries[case.id], case, panels, judged.masks(case, study) if judged else {}
                )

        if cohort.structures:  # Their names are known already, so one reading of the data does.
            study = Study(observers, {}, float(tolerance), name)
            checked = check_cases(cohort, list(entries.values()), add)
        else:
            checked = check_cases(cohort, list(entries.values()))
            study = Study(
                observers, label_names(checked.labels, checked.legend), float(tolerance), name
            )
            for entry in progress(entries.values(), "Comparing raters", len(entries)):
                add(entry.load())
        if DICE not in study.table.columns:
            raise _no_pairs(cohort, name)
        results = study.results(cohort.structures, margin)
        test = {"name": name, "measure": "dice", "margin": margin, "level": LEVEL}
        content = {
            "format": _FORMAT,
            "cases": len(study.table.cases),
            "patients": len(set(study.table.patients)),
            "warnings": [*checked.warnings, *_warnings(study, cohort, results)],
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
            "candidate": test if judged else None,
            **results,
        }
        pictured = study.gallery.highest() if not cohort.structures else []
        page = agreement_page(content, pictured, study.worst, cohort.skipped)
        with output.writing() as folder:
            write_text(folder / "cases.csv", as_csv(study.case_rows()))
            write_text(folder / _PAIRS, as_csv(list(study.pair_rows())))
            write_text(folder / "report.html", page)
            write_json(folder / "raters.json", content)
    return content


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


def _no_pairs(cohort: Cohort, candidate: str | None) -> DiffosegError:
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


def _warnings(study: Study, cohort: Cohort, results: dict[str, Any]) -> list[str]:
    warnings = few_patients(len(set(study.table.patients)))
    if alone := [name for name in cohort.structures if name not in results["structures"]]:
        warnings.append(
            f"No case has two raters' outlines of {some(alone, 20)}. If a name is another "
            "structure's, join them with data.rename."
        )
    if study.unjudged:
        warnings.append(
            f"{study.candidate} has no outline of {some(study.unjudged)}, so is not judged there."
        )
    if study.unit[0] is None:
        warnings.append(
            "The cases mix millimetres with pixels, or slices with volumes: lengths are left out."
        )
    for warning in warnings:
        log.warning(warning)
    return warnings
