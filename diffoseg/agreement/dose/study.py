"""The dose to each outline: cases go in one at a time, and their rows go straight to the files."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diffoseg.agreement.dose.finding import DoseFile
from diffoseg.agreement.dose.grid import DoseGrid
from diffoseg.agreement.dose.histogram import Histogram
from diffoseg.agreement.dose.metrics import DIGITS, Constraint, Metric, in_force
from diffoseg.agreement.dose.points import points_in
from diffoseg.agreement.dose.samples import ModelSamples
from diffoseg.agreement.record import LeftOut
from diffoseg.data.case import Case
from diffoseg.evaluation.table import CaseInfo, CaseScores, ScoreTable
from diffoseg.io.regions import Region
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some
from diffoseg.utils.tables import Cell, as_csv
from diffoseg.utils.threads import in_threads

FILES = DOSE_TABLE, CURVES, CONSTRAINTS = "dose.csv", "dvh.csv", "constraints.csv"
OBSERVER, CANDIDATE, CONSENSUS, SAMPLE = "observer", "candidate", "consensus", "sample"
OUTSIDE_GRID = "It lies partly outside the dose grid, so figures that depend on that part are blank"
OUTCOMES = MET, FAILED, DISPUTED, UNKNOWN = "met", "failed", "disputed", "unknown"

_NO_DOSE = "It has no RTDOSE, so it is in no figure of dose"
_WHO = ("case", "structure", "rater")
_MOST_STEPS, _DRAWN = 400, 3


class _Outline(NamedTuple):
    """It holds what at least half of its `regions` do."""

    structure: str
    rater: str
    role: str
    regions: Sequence[Region]


class _Dosed(NamedTuple):
    """An outline's figures. NaN stands for one that is not known."""

    rater: str
    role: str
    volume: float
    outside: float
    values: Mapping[Metric, float]
    curve: np.ndarray


@dataclass(frozen=True)
class Curves:
    """One structure of one case. `by_role` has (outlines, doses) percentages of the volume."""

    case: str
    doses: np.ndarray
    by_role: Mapping[str, np.ndarray]

    @property
    def width(self) -> float:
        """The area of the band that holds every curve, in Gy."""
        every = np.concatenate(list(self.by_role.values()))
        return float(np.nansum(np.ptp(every, axis=0)) * self.doses[1] / 100)


class DoseStudy:
    """Attributes:
    drawn: For each structure, the cases whose curves differ most.
    """

    def __init__(
        self,
        files: Mapping[str, DoseFile],
        metrics: Sequence[Metric],
        constraints: Sequence[Constraint],
        samples: ModelSamples | None,
        folder: Path,
        left_out: LeftOut,
    ) -> None:
        self._files, self._constraints, self._samples = files, constraints, samples
        self._metrics = list(dict.fromkeys([*metrics, *(each.metric for each in constraints)]))
        self._of_all = metrics
        self._folder, self._left_out, self._table = folder, left_out, ScoreTable()
        self.drawn: dict[str, list[Curves]] = defaultdict(list)
        self._outcomes: dict[tuple[str, str], dict[str, set[str]]] = {}
        self._compared: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._disputed: list[dict[str, Any]] = []
        names = map(str, self._metrics)
        self._write(DOSE_TABLE, [[*_WHO, "volume_cc", *names, "outside_cc", "role", "patient"]])
        self._write(CURVES, [[*_WHO, "role", "dose_gy", "volume_percent"]])
        if constraints:
            self._write(CONSTRAINTS, [[*_WHO, "role", "constraint", "value", "met"]])

    def add(
        self,
        case: Case,
        observers: Mapping[str, Mapping[str, Region]],
        candidate: tuple[str, Mapping[str, Region]] | None,
    ) -> None:
        """`observers` are by structure, then by name. The candidate has its name and structures."""
        if (file := self._files.get(case.id)) is None:
            self._left_out.add(_NO_DOSE, case.id)
            return
        if not case.geometry.is_placed_volume:
            cause = f"cannot be laid over {case.id}, whose masks are no volume with a position."
            fix = "Give the outlines as DICOM, or with the scan's header. Or pass --no-dose."
            raise DiffosegError(cause, fix, file.path)
        grid, outlines = DoseGrid.read(file.path), list[_Outline]()
        samples = self._samples.of(case) if self._samples else {}
        for name, own in observers.items():
            outlines += [_Outline(name, rater, OBSERVER, [each]) for rater, each in own.items()]
            if len(own) > 1:
                outlines.append(_Outline(name, CONSENSUS, CONSENSUS, list(own.values())))
            if candidate:
                outlines.append(_Outline(name, candidate[0], CANDIDATE, [candidate[1][name]]))
            for number, each in enumerate(samples.get(name, ())):
                outlines.append(_Outline(name, f"sample_{number:02}", SAMPLE, [each]))
        doses = _doses_up_to(grid.highest)

        def dosed(outline: _Outline) -> _Dosed:
            own = Histogram.of(points_in(outline.regions, case.geometry, grid.finest), grid)
            values = {metric: round(own.value(metric), DIGITS) for metric in self._metrics}
            who = outline.rater, outline.role
            return _Dosed(*who, own.volume, own.outside, values, own.curve(doses))

        found, scores = in_threads(dosed, outlines), CaseScores()
        if not any(each.volume > each.outside for each in found):
            cause = f"covers none of the structures of {case.id}."
            raise DiffosegError(cause, "Give the dose of this scan, or pass --no-dose.", file.path)
        for name in observers:
            rows = [f for each, f in zip(outlines, found, strict=True) if each.structure == name]
            self._keep(case, name, rows, doses)
            self._score(scores, name, rows)
            self._test(case, name, rows)
        self._table.add(CaseInfo(case.id, case.patient, {}), scores)

    def _keep(self, case: Case, name: str, rows: Sequence[_Dosed], doses: np.ndarray) -> None:
        for row in rows:
            who = [case.id, name, row.rater]
            figures = map(_cell, (row.volume, *row.values.values(), row.outside))
            self._write(DOSE_TABLE, [[*who, *figures, row.role, case.patient]])
            last = np.count_nonzero(row.curve != 0) + 1
            points = zip(doses[:last].tolist(), row.curve[:last].tolist(), strict=True)
            if row.volume and row.role != SAMPLE:
                self._write(CURVES, [[*who, row.role, _cell(x), _cell(y)] for x, y in points])
        if any(row.outside and np.isnan([*row.values.values()]).any() for row in rows):
            self._left_out.add(OUTSIDE_GRID, f"{name} in {case.id}")
        by_role = defaultdict(list)
        for row in (row for row in rows if row.volume and not np.isnan(row.curve[1:]).all()):
            by_role[row.role].append(row.curve)
        if OBSERVER in by_role:
            own = Curves(case.id, doses, {role: np.array(each) for role, each in by_role.items()})
            self.drawn[name] = sorted([*self.drawn[name], own], key=lambda c: -c.width)[:_DRAWN]

    def _score(self, scores: CaseScores, name: str, rows: Sequence[_Dosed]) -> None:
        """One unknown value makes all that rest on it unknown, or a spread would seem smaller."""
        limited = (each.metric for each in self._constraints if each.structure == name)
        for metric in dict.fromkeys([*self._of_all, *limited]):
            own = {
                role: {r.rater: r.values[metric] for r in rows if r.role == role and r.volume}
                for role in (OBSERVER, CANDIDATE, SAMPLE)
            }
            key, values = (name, str(metric)), np.array([*own[OBSERVER].values()])
            if len(own[SAMPLE]) > 1:
                spread = np.std([*own[SAMPLE].values()], ddof=1)
                scores.put_overall((*key, "model_sd"), float(spread))
            if len(values):
                scores.put_overall((*key, "mean"), values.mean())
                for value in own[CANDIDATE].values():
                    scores.put_overall((*key, CANDIDATE), value - values.mean())
            if len(values) > 1:
                scores.put_overall((*key, "range"), np.ptp(values))
                scores.put_overall((*key, "sd"), values.std(ddof=1))
                for rater, value in own[OBSERVER].items():
                    others = (values.sum() - value) / (len(values) - 1)
                    scores.put_overall((*key, "by_rater", rater), value - others)

    def _test(self, case: Case, name: str, rows: Sequence[_Dosed]) -> None:
        for constraint in in_force(self._constraints, name, case.id, case.patient):
            tested = [(r, v := r.values[constraint.metric], constraint.is_met(v)) for r in rows]
            words = {True: "yes", False: "no", None: None}
            cells = (
                [case.id, name, row.rater, row.role, str(constraint), _cell(value), words[is_met]]
                for row, value, is_met in tested
            )
            self._write(CONSTRAINTS, list(cells))
            theirs = {is_met for row, _, is_met in tested if row.role == OBSERVER}
            outcome = UNKNOWN if None in theirs else MET if True in theirs else FAILED
            outcome = DISPUTED if theirs >= {True, False} else outcome
            outcomes = self._outcomes.setdefault((name, str(constraint)), defaultdict(set))
            outcomes[case.patient].add(outcome)
            if sum(row.role == OBSERVER for row in rows) > 1:
                self._compared[name, str(constraint)].add(case.patient)
            if not {is_met for row, _, is_met in tested if row.role != CONSENSUS} >= {True, False}:
                continue
            samples = [met for row, _, met in tested if row.role == SAMPLE and met is not None]
            outlines = [
                {"rater": row.rater, "role": row.role, "value": _cell(value), "met": is_met}
                for row, value, is_met in tested
                if row.role in (OBSERVER, CANDIDATE)
            ]
            found: dict[str, Any] = {
                "case": case.id,
                "structure": name,
                "constraint": str(constraint),
            }
            found |= {"outlines": outlines, "samples": len(samples), "samples_met": sum(samples)}
            self._disputed.append(found)

    def warnings(self) -> list[str]:
        reasons = self._left_out.by_reason
        found = [
            f"{why}: {some(reasons[why])}." for why in (OUTSIDE_GRID, _NO_DOSE) if why in reasons
        ]
        found += self._samples.leakage.warnings if self._samples else []
        untested = {(c.structure, str(c)) for c in self._constraints} - set(self._outcomes)
        if names := [", ".join(each) for each in sorted(untested)]:
            found.append(f"No case with a dose could be tested for {some(names)}.")
        return found

    def results(self) -> dict[str, Any]:
        """The "dose" of raters.json."""
        table, constraints = self._table, []
        for (structure, constraint), patients in self._outcomes.items():
            # A patient with several cases counts once, by the outcome that most needs a look.
            order = (DISPUTED, FAILED, UNKNOWN, MET)
            each = [min(own, key=order.index) for own in patients.values()]
            counts = {outcome: each.count(outcome) for outcome in OUTCOMES}
            named: dict[str, Any] = {"structure": structure, "constraint": constraint}
            compared = len(self._compared[structure, constraint])
            constraints.append({**named, "patients": len(each), "compared": compared, **counts})
        files = {case.id: self._files[case.id] for case in table.cases}
        return {
            "patients": len(set(table.patients)),
            "metrics": {str(metric): metric.unit for metric in self._metrics},
            "model": self._samples and self._samples.summary(),
            "files": {
                case: {
                    "file": f.path.name,
                    "plan": f.plan,
                    "summation": f.summation,
                    "type": f.kind,
                }
                for case, f in files.items()
            },
            "structures": table.estimates(list(table.columns), counted=True) if files else {},
            "constraints": constraints,
            "disputed": self._disputed,
        }

    def _write(self, name: str, rows: Sequence[Sequence[Cell]]) -> None:
        with (self._folder / name).open("a", encoding="utf-8", newline="") as file:
            file.write(as_csv(rows))


def _doses_up_to(highest: float) -> np.ndarray:
    """From 0 to just past `highest`, in round steps."""
    least = highest / _MOST_STEPS
    unit = 10.0 ** math.floor(math.log10(least))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
    return step * np.arange(math.floor(highest / step) + 2)


def _cell(value: float) -> float | None:
    """A lens is a fraction of a cc, so small values keep four digits."""
    if math.isnan(value):
        return None
    return round(float(value), DIGITS) if abs(value) >= 1 else float(f"{value:.4g}")
