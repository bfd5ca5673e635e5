"""Whether a tool or a trainee is as near to the observers as they are to each other.

Its masks are those of a rater of the data, or a folder's.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from diffoseg.agreement.measures import DISTANCES, FAILED, MEASURES
from diffoseg.data.case import Case
from diffoseg.data.dataset import Dataset
from diffoseg.data.listing import full_path
from diffoseg.evaluation.authorship import Leakage
from diffoseg.evaluation.locating import LAYOUT, predicted_cases
from diffoseg.evaluation.masks import CopiedOutlines, by_class, region_of
from diffoseg.evaluation.outlines import Legend
from diffoseg.evaluation.saved import SavedCase, SavedPredictions
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT, Bootstrap
from diffoseg.evaluation.table import ScoreTable, rounded
from diffoseg.io.regions import Region, nothing
from diffoseg.metrics.packing import ratio
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath
from diffoseg.utils.names import identity
from diffoseg.utils.problems import some

LEVEL = 0.05
TESTED = ("dice", *DISTANCES, FAILED)
WITHIN, OUTSIDE, UNKNOWN = "within", "outside", "cannot tell"


class Candidate:
    def __init__(
        self, given: StrPath, cohort: Dataset, cases: Collection[str], margin: float
    ) -> None:
        """`cases` are the ids of those to study."""
        self._cohort, self._saved, folder = cohort, None, Path(given)
        same = [rater for rater in cohort.raters if identity(rater) == identity(str(given))]
        if same and not isinstance(given, PathLike):
            self.name = same[0]
        elif not folder.exists():
            cause = f"the candidate {str(given)!r} is neither a rater nor a folder."
            raise DiffosegError(cause, suggest(str(given), cohort.raters), cohort.path)
        else:
            self._saved = SavedPredictions.find(folder, cohort).only(cases)
            name = full_path(folder).name
            self.name = f"{name} (folder)" if name in cohort.raters else name
            if not self._saved.places:
                found = some(list(predicted_cases(folder)), 3)
                cause = f"none of its cases ({found}) is among {some(list(cases), 3)}."
                raise DiffosegError(cause, LAYOUT, folder)
        self.margin, self.leakage, self.copied = margin, Leakage(), CopiedOutlines(self.name)
        self._listed: Mapping[str, SavedCase] = {}

    def files(self) -> Iterator[Path]:
        for place in self._saved.places.values() if self._saved else ():
            yield from (place.path, *place.dicom, *place.path.rglob("*"))

    def list_files(self, labels: Sequence[int], legend: Legend) -> None:
        """Find a folder's structures and who made them, before any case is judged."""
        self._listed = self._saved.listed(labels, legend) if self._saved else {}
        self.leakage.check_saved({c: own.origin for c, own in self._listed.items()}, self._cohort)

    def with_room(self, case: Case, own: Sequence[Path]) -> Case:
        """`case`, read from `own`, on a grid that holds the candidate's outlines too."""
        saved = self._listed.get(case.id)
        return saved.widened(case, own, self._cohort.options) if saved else case

    def outlines(
        self, case: Case, structures: Sequence[str], labels: Sequence[int]
    ) -> dict[str, Region]:
        """Its outline of each structure, if only an empty one. Of samples, their consensus."""
        found: dict[str, Region] = {}
        if saved := self._listed.get(case.id):
            read = replace(saved, prompted={}).read(case, labels, self._cohort.options)
            masks = by_class({name: own.unprompted for name, own in read.items()}, structures)
            for name, mask in masks.items():
                contours = read[name].contours if name in read else None
                found[name] = replace(region_of(mask), contours=contours)
        elif drawn := case.structures.get(self.name):
            found = dict(drawn)
        elif not case.structures and self.name in case.masks:
            # Label by label, because one that it alone uses is not judged.
            classes = zip(structures, labels[1:], strict=True)
            found = {name: Region.of(case.masks[self.name] == label) for name, label in classes}
        return dict.fromkeys(structures, nothing(case.image.ndim - 1)) | found

    def judged(
        self, table: ScoreTable, structure: str, tolerance: float, left_out: Collection[str]
    ) -> dict[str, Any]:
        """The verdict on one structure, where it failed, and each measure's paired difference."""
        copied = self.copied.shares(structure)
        measures = [name for name in (*MEASURES, FAILED) if name not in left_out]
        values = {name: _both_sides(table, structure, name) for name in measures}
        patients, failed = np.array(table.patients), values[FAILED][:, 0] > 0
        shares = np.array([copied.get(case.id, 0) for case in table.cases])
        tested = {}
        for name in (name for name in TESTED if name in values):
            own = _without_copies(name, values[name], shares)
            tested[name] = disagreements(name, table.patients, own, failed, tolerance)
        differences = {}
        for name, own in values.items():
            if len(both := np.flatnonzero(~np.isnan(own).any(1))):
                bootstrap = Bootstrap(patients[both].tolist(), own[both], np.ones((len(both), 2)))
                count = {"patients": int(bootstrap.patients[0])}
                differences[name] = bootstrap.difference(0, 1) | count
        by_measure = verdicts(tested, self.margin)
        candidate, observers = tested["dice"].sum(0)
        return {
            "verdict": overall(by_measure),
            "verdicts": by_measure,
            "patients": len(tested["dice"]),
            "patients_with_distances": len(tested.get("hausdorff", ())),
            "failed_patients": len(set(patients[failed])),
            "failed_cases": [table.cases[row].id for row in np.flatnonzero(failed)],
            "copied_cases": [case.id for case in table.cases if case.id in copied],
            "difference": differences,
            "by_patient": _by_patient(table, values),
            "disagreement_ratio": float(candidate / observers) if observers else None,
        }

    def summary(self) -> dict[str, Any]:
        test = {"measures": list(TESTED), "margin": self.margin, "level": LEVEL}
        return {"name": self.name, **test, "leakage": self.leakage.overall}

    def warnings(self, structures: Mapping[str, Any]) -> list[str]:
        """Where it has failed in a study's `structures`, was trained on them, or is a copy."""
        failed = [
            f"{name} in {some(cases, 3)}"
            for name, part in structures.items()
            if (cases := part["candidate"]["failed_cases"])
        ]
        warning = (
            f"{self.name} gives nothing for {'; '.join(failed)}. That counts against it. If it had "
            "only a part to do, choose that part with --split, data.cases or data.structures."
        )
        if self._saved and self._saved.strays:
            warning += f" Its folder also holds {some(self._saved.strays, 3)}, matched to no case."
        against = "It is judged against the other observers there."
        copies = (f"{line} {against}" for line in self.copied.found())
        return [*[warning] * bool(failed), *self.leakage.warnings, *copies]


def disagreements(
    measure: str, patients: Sequence[str], values: np.ndarray, failed: np.ndarray, tolerance: float
) -> np.ndarray:
    """What is tested: (patients, 2) means of the candidate and of the observers.

    Args:
        values: (cases, 2) of the measure, NaN where it is undefined.
        failed: (cases,) where the candidate has failed.
    """
    kept = ~np.isnan(values).any(1)
    if measure in DISTANCES:
        # Failures have a test of their own, against the observers'. Those have no distance.
        kept &= ~failed
    names, owner = np.unique(np.asarray(patients)[kept], return_inverse=True)
    sums = np.zeros((len(names), 2))
    np.add.at(sums, owner, values[kept])
    means = sums / np.bincount(owner)[:, None]
    if measure in DISTANCES:
        # Or observers who agree to the voxel would rule out a distance that does not matter.
        return np.maximum(means, [0, tolerance])
    return 1 - means if measure == "dice" else means


def verdicts(tested: Mapping[str, np.ndarray], margin: float) -> dict[str, str]:
    """For each of TESTED, one-sided paired t-tests of candidate against (1 + margin) x observers.

    Any one measure can make a candidate outside, so those tests share the level among them.

    Args:
        tested: The `disagreements` of each measure that has any.
    """
    found = dict.fromkeys(TESTED, UNKNOWN)
    for measure, values in tested.items():
        if len(values) < FEWEST_FOR_VERDICT:
            continue
        own, theirs = values.T
        allowed = [(1 + margin) * theirs]
        if measure not in DISTANCES:
            # No share exceeds 1, so beside observers who differ much, anything would be within.
            # What is left of it, the overlap or the successes, must keep the margin too.
            allowed.append(1 - (1 - theirs) / (1 + margin))
        excess = own - np.array(allowed)
        mean, error = excess.mean(1), excess.std(1, ddof=1) / np.sqrt(len(own))
        above, below = special.stdtrit(len(own) - 1, [1 - LEVEL, 1 - LEVEL / len(TESTED)])
        if (mean + above * error <= 0).all():
            found[measure] = WITHIN
        elif (mean - below * error > 0).any():
            found[measure] = OUTSIDE
    return found


def overall(by_measure: Mapping[str, str]) -> str:
    found = set(by_measure.values())
    if OUTSIDE in found:
        return OUTSIDE
    return WITHIN if found == {WITHIN} else UNKNOWN


def _by_patient(table: ScoreTable, values: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    """Each measure's mean over a patient's cases, for both sides. The lowest Dice comes first."""
    rows, patients = [], np.array(table.patients)
    for patient in dict.fromkeys(patients[~np.isnan(values["dice"][:, 0])].tolist()):
        cases = [table.cases[n].id for n in np.flatnonzero(patients == patient)]
        row: dict[str, Any] = {"patient": patient, "cases": cases, "metrics": {}, "observers": {}}
        for name, both in values.items():
            for side, own in zip(
                ("metrics", "observers"), both[patients == patient].T, strict=True
            ):
                if len(known := own[~np.isnan(own)]):
                    row[side][name] = rounded(known.mean())
        rows.append(row)
    return sorted(rows, key=lambda row: (row["metrics"]["dice"], -row["metrics"][FAILED]))


def _without_copies(measure: str, values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The candidate's mean over the other observers: its match with the copied one flatters."""
    if measure == FAILED:
        return values
    best, others = float(measure == "dice"), np.where(shares < 1, 1 - shares, 1)
    return np.column_stack([best + (values[:, 0] - best) / others, values[:, 1]])


def _both_sides(table: ScoreTable, structure: str, measure: str) -> np.ndarray:
    """(cases, 2): the candidate's and the observers', NaN where either is undefined."""
    keys = [("structures", structure, "candidate", s, measure) for s in ("metrics", "observers")]
    if not all(key in table.columns for key in keys):
        return np.full((len(table.cases), 2), np.nan)
    return ratio(*table.values(keys), empty=np.nan)
