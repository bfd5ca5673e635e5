"""Dose metrics and constraints, as physicists write them."""

import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from diffoseg.agreement.dose.histogram import at_least, hottest
from diffoseg.data.structure_names import structure_identity
from diffoseg.data.tables import read_table
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.names import folded, identity
from diffoseg.utils.problems import collect, raise_all

USUAL = ("mean", "D99", "D98", "D95", "D50", "D2")
DIGITS = 3

# A comma before three digits may part thousands, so it is no decimal comma.
_NUMBER = r"(\d+(?:\.\d+|,(?!\d{3}(?!\d))\d+)?|0,\d+|\.\d+)"
_UNIT = r"(?:[\[(_]?(gy|%|cc)[\])]?)?"
_STATISTIC = re.compile(rf"d?_?(mean|min|max){_UNIT}")
_DOSE = re.compile(rf"d{_NUMBER}(%|cc)?(?:[\[(]gy[\])])?")
_VOLUME = re.compile(rf"v{_NUMBER}(gy|cgy)?(?:[\[(](%|cc)[\])]|(?<=gy)_?(cc))?")
_CONSTRAINT = re.compile(rf"(.+?)(<=|>=|<|>){_NUMBER}(gy|cgy|%|cc)?")
_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_FORMS = (
    "Write mean, min, max, D95 or D0.03cc for a dose, V20 for the percentage that gets 20 Gy, or "
    "V20[cc] for that volume. Give doses in Gy, and not as a share of the prescription."
)


def _plain(text: str) -> str:
    text = folded(text).replace(" ", "").replace("cm3", "cc").replace("ml", "cc")
    return text.replace("≤", "<=").replace("≥", ">=")


def _number(text: str, unit: str | None = None) -> float:
    return float(text.replace(",", ".")) / (100 if unit == "cgy" else 1)


@dataclass(frozen=True)
class Metric:
    """`kind` is "mean", "min", "max", "D" or "V". The volume that it takes or gives is `in_cc`,
    or else a percentage."""

    kind: str
    amount: float = 0
    in_cc: bool = False

    @classmethod
    def named(cls, name: str) -> Self:
        text = _plain(str(name))
        if (match := _STATISTIC.fullmatch(text)) and match[2] in (None, "gy"):
            return cls(match[1])
        if (match := _DOSE.fullmatch(text)) and (match[2] == "cc" or _number(match[1]) <= 100):
            return cls("D", _number(match[1]), match[2] == "cc")
        if match := _VOLUME.fullmatch(text):
            return cls("V", _number(match[1], match[2]), "cc" in (match[3], match[4]))
        raise DiffosegError(f"{name!r} is not a dose metric.", _FORMS)

    def __str__(self) -> str:
        ending = {"D": "cc", "V": "[cc]"}.get(self.kind)
        return self.kind if ending is None else f"{self.kind}{self.amount:g}{ending * self.in_cc}"

    @property
    def unit(self) -> str:
        return "Gy" if self.kind != "V" else "cc" if self.in_cc else "%"

    def __call__(self, doses: np.ndarray, volumes: np.ndarray) -> float:
        whole = 1 if self.in_cc else volumes.sum() / 100
        if self.kind == "D":
            return hottest(doses, volumes, self.amount * whole)
        if self.kind == "V":
            return float(at_least(doses, volumes, self.amount) / whole)
        if self.kind == "mean":
            return float(doses @ volumes / volumes.sum())
        return float(doses[0 if self.kind == "min" else -1])


@dataclass(frozen=True)
class Constraint:
    """`case` is the case or the patient that it is for, as an `identity`, or empty for all."""

    structure: str
    metric: Metric
    sign: str
    limit: float
    case: str = ""

    @classmethod
    def written(cls, structure: str, text: str, case: str = "") -> Self:
        if not (match := _CONSTRAINT.fullmatch(_plain(text))):
            raise DiffosegError(f"{text!r} is not a constraint.", "Write it as in D95 >= 57 Gy.")
        metric, unit = Metric.named(match[1]), match[4]
        if metric.kind == "V" and unit == "cc" and not re.search("%", match[1]):
            metric = Metric("V", metric.amount, in_cc=True)
        if unit and unit.replace("cgy", "gy") != metric.unit.lower():
            raise DiffosegError(f"in {text!r}, the limit is not in {metric.unit}.", _FORMS)
        return cls(structure, metric, match[2], _number(match[3], unit), identity(case))

    def __str__(self) -> str:
        return f"{self.metric} {self.sign} {self.limit:g} {self.metric.unit}"

    def is_met(self, value: float) -> bool | None:
        return None if np.isnan(value) else bool(_COMPARE[self.sign](value, self.limit))


def in_force(constraints: Sequence[Constraint], structure: str, *names: str) -> list[Constraint]:
    """For the case with these names. Its own limit on a metric takes the place of the general."""
    every = [each for each in constraints if each.structure == structure]
    own = [each for each in every if each.case in map(identity, names)]
    taken = {(each.metric, each.sign[0]) for each in own}
    return [c for c in every if not c.case and (c.metric, c.sign[0]) not in taken] + own


def read_constraints(
    path: Path, structures: Sequence[str], cases: Iterable[str]
) -> list[Constraint]:
    """`cases` are the names that a row may be limited to."""
    spelt = {structure_identity(name): name for name in structures}
    known = {identity(name): name for name in cases}
    found, problems = list[Constraint](), list[DiffosegError]()
    for row in read_table(path, ("structure", "constraint")):
        name, own = row.cells["structure"], list[DiffosegError]()
        case = row.cells.get("case") or row.cells.get("patient", "")
        with collect(own):
            if structure_identity(name) not in spelt:
                raise DiffosegError(
                    f"the study has no structure {name!r}.", suggest(name, structures)
                )
            if case and identity(case) not in known:
                raise DiffosegError(f"the data has no {case!r}.", suggest(case, known.values()))
            structure = spelt[structure_identity(name)]
            found.append(Constraint.written(structure, row.cells["constraint"], case))
        problems += [DiffosegError(f"line {row.line}: {e.cause}", e.fix, path) for e in own]
    raise_all(problems)
    if not found:
        raise DiffosegError("holds no constraint.", "Add a row, such as PTV,D95 >= 57 Gy.", path)
    return list(dict.fromkeys(found))
