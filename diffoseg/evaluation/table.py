"""Each case's scores as a row of numbers, and their means over all cases and over groups."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffoseg.data.case import CaseFiles
from diffoseg.evaluation.masks import LABEL_MAP, Panel
from diffoseg.evaluation.measures import MARKED_BY
from diffoseg.evaluation.statistics import Bootstrap, with_verdict
from diffoseg.utils.files import safe_name
from diffoseg.utils.tables import Cell

# Where a score goes in the JSON file, such as ("metrics", "ged").
Key = tuple[str, ...]
BINARY = (0, 1)


class CaseScores:
    """One case's scores. Each is a total and a count, so that undefined values weigh nothing."""

    def __init__(self, labels: Sequence[int] = BINARY) -> None:
        self.values: dict[Key, tuple[float, float]] = {}
        # With one foreground class, the class's scores are the overall ones.
        self._classes = [("classes", str(label)) for label in labels[1:] if len(labels) > 2]

    def put(self, key: Key, values: np.ndarray, overall: float | None = None) -> None:
        """Keep the mean of (F, ...) `values` that are not NaN, by class and over all classes."""
        by_class = np.asarray(values).reshape(len(values), -1).tolist()
        rows = [[value for value in row if not math.isnan(value)] for row in by_class]
        self.put_ratio(key, [sum(row) for row in rows], [len(row) for row in rows])
        if overall is not None and key in self.values:
            self.values[key] = (overall, 1)

    def put_overall(self, key: Key, value: float) -> None:
        """Keep a score that has no value by class."""
        if not math.isnan(value):
            self.values[key] = (value, 1)

    def put_ratio(self, key: Key, totals: Any, counts: Any) -> None:
        """Keep (F,) totals with their (F,) counts."""
        parts = [((), sum(totals), sum(counts)), *zip(self._classes, totals, counts, strict=False)]
        for prefix, total, count in parts:
            if total or count:
                self.values[(*prefix, *key)] = (total, count)

    def include(self, scores: "CaseScores", structure: str, *, pooled: bool = True) -> None:
        """Keep one structure's scores under its name, and count them in the overall ones."""
        for key, (total, count) in scores.values.items():
            if structure != LABEL_MAP:
                self.values["structures", structure, *key] = (total, count)
            if pooled:
                earlier = self.values.get(key, (0, 0))
                self.values[key] = (earlier[0] + total, earlier[1] + count)

    def mean(self, key: Key) -> float:
        total, count = self.values.get(key, (0, 0))
        return total / count if count else math.nan


@dataclass(frozen=True)
class CaseInfo:
    """`groups` says which group the case is in for each way of splitting the cases."""

    id: str
    patient: str
    groups: Mapping[str, str]


def case_info(entry: CaseFiles, *panels: Panel) -> CaseInfo:
    marked = max(sum(bool(mask.bits.any()) for mask in panel.values()) for panel in panels)
    extra = {f"table/{k}" if k == MARKED_BY else k: v for k, v in entry.attributes.items()}
    return CaseInfo(entry.id, entry.patient, {MARKED_BY: str(marked), **extra})


class ScoreTable:
    def __init__(self) -> None:
        self.cases: list[CaseInfo] = []
        self.columns: dict[Key, int] = {}
        self._rows: list[np.ndarray] = []

    def add(self, case: CaseInfo, scores: CaseScores) -> None:
        places = [self.columns.setdefault(key, len(self.columns)) for key in scores.values]
        row = np.zeros((len(self.columns), 2))
        row[places] = np.reshape(list(scores.values.values()), (-1, 2))
        self.cases.append(case)
        self._rows.append(row)

    @property
    def patients(self) -> list[str]:
        return [case.patient for case in self.cases]

    @property
    def groupings(self) -> dict[str, list[str]]:
        """For each way of splitting the cases, the group that each is in. It may be blank."""
        names = dict.fromkeys(name for case in self.cases for name in case.groups)
        return {name: [case.groups.get(name, "") for case in self.cases] for name in names}

    def values(self, keys: Sequence[Key]) -> tuple[np.ndarray, np.ndarray]:
        """(cases, keys) totals and counts."""
        places = np.array([self.columns[key] for key in keys], dtype=int)
        table = np.zeros((len(self._rows), len(keys), 2))
        for target, row in zip(table, self._rows, strict=True):
            known = places < len(row)
            target[known] = row[places[known]]
        return table[..., 0], table[..., 1]

    def estimates(self, keys: Sequence[Key], *, counted: bool = False) -> dict[str, Any]:
        """The mean and interval of each key that any case defines, nested as the keys say."""
        bootstrap = Bootstrap(self.patients, *self.values(keys))
        nested: dict[str, Any] = {}
        for column, key in enumerate(keys):
            if patients := bootstrap.patients[column]:
                estimate = bootstrap.counted(column) if counted else bootstrap.estimate(column)
                section = nested
                for parent in key[:-1]:
                    section = section.setdefault(parent, {})
                is_difference = section_of(key) == "differences"
                section[key[-1]] = with_verdict(estimate, patients) if is_difference else estimate
        return nested

    def by_measure(self, measures: Sequence[str]) -> dict[str, np.ndarray]:
        """(cases, 2) totals and counts."""
        sums = np.stack(self.values([("metrics", name) for name in measures]), 2)
        return dict(zip(measures, sums.swapaxes(0, 1), strict=True))

    def table(self, keys: Sequence[Key], constants: Mapping[str, Cell]) -> list[list[Cell]]:
        """A header, then a row per case. An undefined score is left blank."""
        names = ["/".join(safe_name(part) for part in k).removeprefix("metrics/") for k in keys]
        groups = self.groupings
        taken = {"case", "patient", "leakage", *constants, *names}
        headers = [f"table/{name}" if name in taken else name for name in groups]
        rows: list[list[Cell]] = [["case", "patient", *headers, *constants, *names]]
        for case, totals, counts in zip(self.cases, *self.values(keys), strict=True):
            pairs = zip(totals.tolist(), counts.tolist(), strict=True)
            scores = (rounded(total / count) if count else None for total, count in pairs)
            own = (case.groups.get(name, "") for name in groups)
            rows.append([case.id, case.patient, *own, *constants.values(), *scores])
        return rows


def section_of(key: Key) -> str:
    """Such as "metrics", whether the score is of all classes and structures, or of one."""
    return key[2 if key[0] in ("classes", "structures") else 0]


def rounded(value: float) -> float:
    """Ten significant digits, which keeps files readable and loses nothing that matters."""
    return float(f"{value:.10g}")
