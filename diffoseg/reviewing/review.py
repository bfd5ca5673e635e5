"""`review`: score one rater's or tool's outlines against a model's panel, and say what is wrong."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg import __version__
from diffoseg.bundle.patients import image_digest
from diffoseg.bundle.record import weights_digest
from diffoseg.bundle.reopening import named_in, reopen, with_own_split
from diffoseg.data.case import Case, files_of
from diffoseg.data.dataset import Dataset
from diffoseg.data.opening import DataSource
from diffoseg.data.options import data_options
from diffoseg.evaluation.authorship import Leakage
from diffoseg.evaluation.selection import select_cases
from diffoseg.io.regions import Region
from diffoseg.loading import load
from diffoseg.model import Model
from diffoseg.nodules.points import point_at
from diffoseg.outputs import Output, ResultKind, beside
from diffoseg.report.pages import embedded
from diffoseg.report.templating import template_named
from diffoseg.reviewing.findings import Finding
from diffoseg.reviewing.picture import Picture
from diffoseg.reviewing.reviewer import Reviewer
from diffoseg.reviewing.spoiling import ERRORS
from diffoseg.reviewing.subjects import (
    Subject,
    is_at_points,
    is_too_large,
    kind_of,
    lesions_of,
    outlines_in,
    structures_for,
    subjects_in,
)
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.defaults import REVIEW_TABLE
from diffoseg.utils.devices import DeviceName
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath, write_json, write_text
from diffoseg.utils.names import identity
from diffoseg.utils.problems import collect, raise_all, some, warn_of
from diffoseg.utils.settings import Overrides
from diffoseg.utils.tables import as_csv

Row = dict[str, Any]

_FORMAT = 1
_RECORD, _REPORT = "review.json", "report.html"
_REVIEW = ResultKind("review", beside(_RECORD, REVIEW_TABLE, _REPORT))
_PICTURED, _POINTS = 40, 10


def review(
    model: Model | StrPath,
    data: StrPath,
    *,
    rater: str,
    out: StrPath,
    split: str = "all",
    overrides: Overrides | None = None,
    device: DeviceName = None,
    force: bool = False,
) -> list[Row]:
    """Write review.csv and report.html, with a row for each case and structure that `rater` drew.

    The model must be calibrated. Other raters' masks are not looked at, and nothing is random.

    Args:
        rater: A rater or a tool in `data`.
        overrides: `data.` settings, over those that the model was trained with.

    Returns:
        The table's rows, the worst first.

    Example:
        >>> data = "diffoseg-demo/phantoms"
        >>> model = diffoseg.calibrate("diffoseg-demo/run", data, out="sure")
        >>> rows = diffoseg.review(model, data, rater="tight", out="reviewed", split="test")
        >>> rows[0]["score"] >= rows[-1]["score"]
        True
    """
    model = load(model, device=device)
    model.outlines.of(None)
    cohort, rater = _opened(model, Path(data), rater, overrides)
    entries = select_cases(cohort, split)
    names = structures_for(model, cohort, each_a_lesion=True)
    reviewing, problems = _Reviewing(model, names, rater), list[DiffosegError]()
    with Output(out, _REVIEW, force=force) as output:
        output.replace([REVIEW_TABLE, _RECORD, _REPORT], inputs=files_of(entries))
        for entry in progress(entries, "Reviewing"):
            with collect(problems):
                reviewing.add(entry.load())
        # A table that lacked a case could be taken for that case's approval.
        raise_all(problems)
        own = [entry for entry in entries if entry.id in reviewing.cases]
        leaks = Leakage().check(model.training_patients, model.profile, cohort, own).warnings
        warnings = [*reviewing.left_out(), *leaks]
        if skipped := cohort.skipped:
            warnings.append(f"These give no mask ({len(skipped)}): {some(skipped, 20)}.")
        if not (rows := sorted(reviewing.rows, key=lambda row: -row["score"])):
            cause = " ".join([f"holds no outline by {rater} that can be reviewed.", *warnings])
            raise DiffosegError(cause, "Check --rater and --split.", cohort.path)
        for warning in warnings:
            log.warning(warning)
        warnings += [*cohort.warnings, *warn_of(reviewing.warnings)]
        about = {"model": model.path.absolute().name, "rater": rater, "warnings": warnings}
        pictures = [(row, embedded(picture.png())) for row, picture in reviewing.worst]
        page = template_named("review.html", "diffoseg.reviewing").render(
            about, rows=rows, pictures=pictures, errors=ERRORS, headline=headline(rows)
        )
        source = {"diffoseg": __version__, "weights": weights_digest(model.network), "split": split}
        with output.writing() as folder:
            write_json(folder / _RECORD, {"format": _FORMAT, **about, **source})
            write_text(folder / REVIEW_TABLE, as_csv([[*rows[0]], *([*r.values()] for r in rows)]))
            write_text(folder / _REPORT, page)
    return rows


def headline(rows: list[Row]) -> str:
    flagged = sum(row["flagged"] == "yes" for row in rows)
    return f"Flagged: {flagged} of {counted(len(rows), 'outline')}."


def _opened(
    model: Model, data: Path, rater: str, overrides: Overrides | None
) -> tuple[Dataset, str]:
    """With the rater's name as the data spells it. Masks that a model made count too."""
    own = data_options({"data.raters": (), "data.rank": None}, model.config.data)
    named, patients = named_in(overrides), model.training_patients
    cohort = reopen(
        DataSource(data), data_options(overrides, own), named, model.spec, patients, rater
    )
    raise_all(cohort.problems)
    if not (spelt := [name for name in cohort.raters if identity(name) == identity(rater)]):
        raise DiffosegError(f"has no rater {rater!r}.", suggest(rater, cohort.raters), data)
    return with_own_split(cohort, patients, named), rater if rater in spelt else spelt[0]


class _Reviewing:
    """Attributes:
    worst: The flagged rows that the report pictures.
    """

    def __init__(self, model: Model, names: dict[str, str], rater: str) -> None:
        self._model, self._names, self._rater = model, names, rater
        self.rows: list[Row] = []
        self.worst: list[tuple[Row, Picture]] = []
        self.cases: set[str] = set()
        self.warnings: list[DiffosegError] = []
        self._left_out: dict[str, list[str]] = {}

    def left_out(self) -> list[str]:
        return [
            f"Not reviewed, because {reason} ({len(names)}): {some(names)}."
            for reason, names in self._left_out.items()
        ]

    def add(self, case: Case) -> None:
        if self._rater not in case.raters:
            self._left_out.setdefault(f"{self._rater} has no mask there", []).append(case.id)
            return
        case, model = case.with_raters({self._rater: self._rater}), self._model
        self.cases.add(case.id)
        self.warnings += case.warnings
        calibration = model.outlines.of(kind_of(model, case))
        names = dict(self._reviewable(case, calibration.limits))
        digests = image_digest(case), model.training_patients.patient_key(case.patient)
        reviewer, found = Reviewer(calibration, digests), dict[str, tuple[Row, Picture | None]]()
        lesions: Counter[str] = Counter()
        for subject in subjects_in(case, names, model, _POINTS) if names else ():
            lesions[subject.name] += 1
            outline = subject.outlines[self._rater]
            scores = reviewer.sub_scores(subject.panel, outline, subject.structure)
            scores = {error: round(score, 3) for error, score in scores.items()}
            total = round(sum(scores.values()), 3)
            # Of a structure's several lesions, the row is that of the worst.
            if subject.name in found and found[subject.name][0]["score"] >= total:
                continue
            error = max(ERRORS, key=scores.__getitem__) if total > 1 else None
            finding = Finding.of(error, subject.panel, outline, case.geometry)
            row = {"case": case.id, "structure": subject.name, "score": total}
            row |= {"flagged": "yes" if error else "no", **scores, "finding": finding.sentence}
            row["doubts"] = _doubts(subject)
            row |= _place(case, finding.place) | {"patient": case.patient}
            place = finding.place if error else None
            found[subject.name] = row, Picture.of(subject.panel, outline, place) if place else None
        for name in (name for name, count in lesions.items() if count > 1):
            found[name][0]["finding"] += f" This is the worst of its {lesions[name]} lesions."
        self.rows += [row for row, _ in found.values()]
        self.worst += [(row, picture) for row, picture in found.values() if picture]
        self.worst = sorted(self.worst, key=lambda each: -each[0]["score"])[:_PICTURED]

    def _reviewable(self, case: Case, calibrated: dict[str, float]) -> Iterator[tuple[str, str]]:
        for name, structure in self._names.items():
            outline = outlines_in(case, name, self._model).get(self._rater)
            if outline is None and self._model.structures:
                reason = f"{self._rater} did not draw them"
            elif structure not in calibrated:
                reason = "the model is not calibrated for that structure"
            else:
                reason = self._why_no_point(case, outline) if outline else ""
            if reason:
                self._left_out.setdefault(reason, []).append(f"{name} in {case.id}")
            elif outline:
                yield name, structure

    def _why_no_point(self, case: Case, outline: Region) -> str:
        if not is_at_points(self._model, case):
            return ""
        if not outline.size:
            return "they are empty, and this model must be shown where a lesion is"
        if any(is_too_large(each, case, self._model) for each in lesions_of(outline, case)):
            return "they are wider than any lesion that this model outlines"
        return ""


def _doubts(subject: Subject) -> str:
    """Reasons to trust the panel less than usual here."""
    marking, count = len(subject.panel.regions), subject.panel.count
    doubts = list(subject.found.doubts) if subject.found else []
    if 0 < marking < count / 2:
        doubts.insert(0, f"only {marking} of the panel's {count} samples outline anything")
    return "; ".join(doubts)


def _place(case: Case, place: tuple[int, ...] | None) -> Row:
    """In LPS millimetres. In a picture without a place in space, the column and the row."""
    if place is None:
        return dict.fromkeys("xyz")
    if case.geometry.physical:
        return dict(zip("xyz", np.round(point_at(case, place), 1).tolist(), strict=True))
    return dict(zip("xyz", (*place[::-1], None), strict=False))
