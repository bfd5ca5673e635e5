"""`raters`: how the raters agree, with no model."""

import json
import math
from collections.abc import Iterable, Sequence
from itertools import chain
from os import PathLike
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any

from diffoseg import __version__
from diffoseg.agreement.blinding import Names, people_in
from diffoseg.agreement.candidate import Candidate
from diffoseg.agreement.dose.options import DoseOptions
from diffoseg.agreement.fusing import styles_in, write_fused
from diffoseg.agreement.measures import DICE
from diffoseg.agreement.pages import Pages
from diffoseg.agreement.record import INPUTS, LeftOut, checksums, command_line, files_read, made
from diffoseg.agreement.study import MOST_PAIRED, Study
from diffoseg.data.case import Case, CaseFiles, files_of
from diffoseg.data.dataset import Dataset
from diffoseg.data.listing import full_path
from diffoseg.data.opening import open_data
from diffoseg.data.options import DataOptions, data_options, data_settings
from diffoseg.data.reading.masks import labels_in
from diffoseg.evaluation.per_case import check_options
from diffoseg.evaluation.selection import Checked, check_cases, select_cases
from diffoseg.evaluation.statistics import few_patients
from diffoseg.evaluation.table import BINARY
from diffoseg.io.regions import label_name
from diffoseg.io.structures import check_format
from diffoseg.outputs import Output, ResultKind, beside
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.defaults import CONVENTION, FUSIONS, MARGIN, TOLERANCE
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath, write_text
from diffoseg.utils.names import folded, identity
from diffoseg.utils.problems import some
from diffoseg.utils.settings import Overrides
from diffoseg.utils.tables import as_csv

if TYPE_CHECKING:
    from diffoseg.model import Model

_FORMAT = 3
_RESULTS = ["raters.json", "cases.csv", "report.html"]
_PAIRS, _BLINDED, _KEY = "pairs.csv", "report-blinded.html", "blinding-key.csv"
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
    dose: bool = True,
    plan: str | None = None,
    dose_metrics: Sequence[str] = (),
    constraints: StrPath | None = None,
    model: "Model | StrPath | None" = None,
    force: bool = False,
    overrides: Overrides | None = None,
) -> dict[str, Any]:
    """Measure the raters' agreement. Writes report.html, raters.json and tables into `out`.

    Args:
        write: Any of "majority", "staple", "mean" and "spread", for `out/<name>/<case>` files.
        format: Of the first two: "nifti", "seg", "rtstruct" or "slicer".
        candidate: A rater's name, or a folder of masks, to judge against the other raters.
        margin: By what share the candidate may disagree more than they do, and still be within.
            The default is about the range among real experts.
        tolerance: The distance that does not matter, for surface Dice, added path length and the
            verdict. In millimetres, or in pixels where the files give no size.
        dose: Whether to give each outline's dose, where a case has an RTDOSE.
        plan: Chooses among a patient's doses, by the plan's label or the file's name.
        dose_metrics: Further ones, such as "D0.03cc" or "V20".
        constraints: A table with the columns structure and constraint, such as "D95 >= 57 Gy".
        model: Also give the dose to this model's samples.
        overrides: `data.` settings.

    Returns:
        The content of raters.json.

    Example:
        >>> study = diffoseg.raters("diffoseg-demo/phantoms", out="agreement", split="test")
        >>> bias = {name: own["volume_bias"]["mean"] for name, own in study["by_rater"].items()}
        >>> bias["tight"] < 0 < bias["generous"]
        True
    """
    fusions = _checked(write, format, margin, tolerance)
    if candidate is None and margin != MARGIN:
        cause = "--margin is for judging a candidate, and none is given."
        raise DiffosegError(cause, "Name one with --candidate, or leave --margin out.")
    options = _options(overrides, split, candidate)
    wanted = DoseOptions(dose, plan, dose_metrics, constraints, model)
    # In full, so that a folder is never taken for a rater of its name.
    given = str(full_path(Path(candidate))) if isinstance(candidate, PathLike) else candidate
    with Output(out, _AGREEMENT, force=force) as output, TemporaryFile(dir=out) as scratch:
        cohort = open_data(data, options, real_only=True, need_images=False, candidate=given)
        entries = {entry.id: entry for entry in select_cases(cohort, split)}
        judged = None if candidate is None else Candidate(candidate, cohort, entries, margin)
        name, chosen, omitted = judged.name if judged else None, list(entries.values()), LeftOut()
        omitted.add("The files hold it, but it gives no mask", *cohort.skipped)
        elsewhere = (entry.id for entry in cohort.entries if entry.id not in entries)
        omitted.add("It is in another split", *elsewhere)
        doses = wanted.found(cohort, chosen, omitted)
        others = [file for each in doses.values() for file in each.files]
        others += judged.files() if judged else ()
        others += [Path(path) for path in (constraints, data) if path and Path(path).is_file()]
        # Staged, since fused masks of only some cases are no result.
        files = [*_RESULTS, _PAIRS, _BLINDED, _KEY, INPUTS, *wanted.results(doses), *fusions]
        output.replace(files, inputs=chain(files_of(cohort.entries), others), staged=True)
        # Labels are known only once every case has been read. Names need no such first reading.
        checked = Checked(BINARY, (), {}) if cohort.structures else _labels(cohort, chosen, name)
        structures = cohort.structures or _label_names(checked, cohort.options)
        observers = [rater for rater in cohort.raters if rater != name]
        dosed = wanted.study(
            doses, cohort, structures, checked.labels, output.working_folder(), omitted
        )
        study = Study(
            observers, structures, checked.labels, float(tolerance), judged, scratch, omitted, dosed
        )
        if judged:
            judged.list_files(checked.labels, checked.legend)

        def add(case: Case) -> None:
            case = judged.with_room(case, entries[case.id].files) if judged else case
            if panels := study.panels(case):
                styles = styles_in(entries[case.id])
                with output.writing() as folder:
                    write_fused(folder, fusions, format, case, panels, study.labels, styles)
                study.add(entries[case.id], case, panels)

        if cohort.structures:
            checked = check_cases(cohort, chosen, add, "Comparing raters")
        else:
            for entry in progress(chosen, "Comparing raters"):
                add(entry.load())
        if DICE not in study.table.columns and not (dosed and study.table.cases and not judged):
            raise _no_pairs(cohort, name)
        if study.left_out and tolerance != TOLERANCE:
            fix = "Leave --tolerance out, or study each kind of case alone."
            raise DiffosegError(f"{_MIXED}, so no tolerance applies to all.", fix, cohort.path)
        results, source = study.results(), full_path(cohort.path).name
        flags: dict[str, Any] = {"out": out, "split": split, "write": fusions, "format": format}
        flags |= {"tolerance": tolerance, "candidate": candidate, "margin": judged and margin}
        settings = data_settings(options)
        command = command_line(data, flags | wanted.flags(), settings)
        inputs = checksums(chain(files_read(chosen), others), cohort.path)
        content = {
            "format": _FORMAT,
            "cases": len(study.table.cases),
            "patients": len(set(study.table.patients)),
            "warnings": [*checked.warnings, *_warnings(study, results)],
            "source": {"data": source, "split": split, "diffoseg": __version__},
            "record": made(command, settings, inputs),
            "left_out": omitted.by_reason,
            "ranked": cohort.ranked,
            **results,
        }
        with output.writing() as folder:
            _write(folder, content, study, inputs, people_in(chosen))
    return content


def _write(
    folder: Path, content: dict[str, Any], study: Study, inputs: str, people: Iterable[str]
) -> None:
    pages = Pages(content, study)
    blinded = Names.blinded(content, study.table.cases, study.structures, inputs, people)
    write_text(folder / "report.html", pages.page(Names()))
    write_text(folder / _BLINDED, pages.page(blinded))
    write_text(folder / _KEY, as_csv(blinded.key()))
    write_text(folder / INPUTS, inputs)
    write_text(folder / "cases.csv", as_csv(study.case_rows()))
    # These two hold every pair of raters, so their text is never in memory whole.
    with (folder / _PAIRS).open("w", encoding="utf-8", newline="") as file:
        file.writelines(as_csv([row]) for row in study.pairs.rows(study.left_out))
    with (folder / "raters.json").open("w", encoding="utf-8", newline="") as file:
        json.dump(content, file, indent=2, ensure_ascii=False, allow_nan=False)
        file.write("\n")


def _labels(cohort: Dataset, entries: Sequence[CaseFiles], candidate: str | None) -> Checked:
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


def _label_names(checked: Checked, options: DataOptions) -> list[str]:
    """Each label's segment name as the files or the settings spell it, if it has just one."""
    spelt = {folded(name): name for name in reversed(list(options.legend))}
    named = {label: min(own) for label, own in checked.legend.items() if len(own) == 1}
    return [
        spelt.get(named[n], named[n]) if n in named else label_name(n) for n in checked.labels[1:]
    ]


def _checked(write: Sequence[str], format: str, margin: float, tolerance: float) -> list[str]:
    fusions = list(dict.fromkeys([write] if isinstance(write, str) else write))
    for name in fusions:
        if name not in FUSIONS:
            raise DiffosegError(f"{name!r} is not a kind of fused mask.", suggest(name, FUSIONS))
    check_format(format)
    if format != "nifti" and not set(fusions) - {"mean", "spread"}:
        cause = f"--format {format} is for fused masks, and none is asked for."
        raise DiffosegError(cause, "Add --write majority or --write staple.")
    check_options(CONVENTION, tolerance)
    if not 0 <= margin < math.inf:
        raise DiffosegError(f"the margin is {margin}.", "Pass a share of 0 or more, such as 0.25.")
    return fusions


def _options(overrides: Overrides | None, split: str, candidate: StrPath | None) -> DataOptions:
    options = data_options(overrides)
    for key in ("data.fold", "data.folds", "data.split_seed"):
        if split == "all" and key in data_settings(options):
            cause = f"{key} decides the splits, but the study takes all cases."
            raise DiffosegError(cause, f"Add --split test, or leave {key} out.")
    # `data.raters` chooses the observers, and need not repeat the candidate's name.
    if not (options.raters and isinstance(candidate, str)) or Path(candidate).exists():
        return options
    if identity(candidate) in map(identity, options.raters):
        return options
    return options.model_copy(update={"raters": (*options.raters, candidate)})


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


def _warnings(study: Study, results: dict[str, Any]) -> list[str]:
    paired = results["structures"]
    warnings = few_patients(len(set(study.patients_with(DICE) if paired else study.table.patients)))
    if paired and len(set(study.patients_with(DICE))) == 1 < len(set(study.table.patients)):
        warnings = ["Only one patient has two raters' masks, so the agreement has no intervals."]
    if paired and (alone := [name for name in study.structures if name not in paired]):
        warnings.append(
            f"No case has two raters' outlines of {some(alone, 20)}. If a name is another "
            "structure's, join them with data.rename."
        )
    if study.candidate:
        warnings += study.candidate.warnings(results["structures"])
    if study.dose:
        warnings += study.dose.warnings()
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
