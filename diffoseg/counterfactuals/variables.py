"""The attributes that a generator knows, as numbers or categories, and which causes which.

Their values are held as (cases, variables) arrays: a number, a category's index, or NaN.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import groupby
from typing import Self

import numpy as np

from diffoseg.data.case_lists import attribute_named, groups_of
from diffoseg.data.dataset import Dataset
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.groups import Groups, is_missing, is_same_value, number_in, why_no_groups
from diffoseg.utils.names import folded
from diffoseg.utils.problems import some
from diffoseg.utils.settings import Settings

# Measured from the masks, where no table gives it.
SIZE = "size"
MOST_VARIABLES = 16
_FEWEST_VALUES = 5
_CODES = ({"0", "1"}, {"1", "2"})


class Variable(Settings):
    """Attributes:
    categories: Empty for a number.
    mechanism: The weights by which it follows from its causes.
    """

    name: str
    causes: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    measured: bool = False
    low: float = 0
    high: float = 0
    mean: float = 0
    deviation: float = 1
    mechanism: tuple[tuple[float, ...], ...] = ()

    @property
    def width(self) -> int:
        return len(self.categories) or 1

    def value_of(self, text: str) -> float:
        """NaN if it is missing, or none of this variable's."""
        if not self.categories:
            return np.nan if (number := number_in(text)) is None else number
        same = (index for index, own in enumerate(self.categories) if is_same_value(own, text))
        return next(same, np.nan)

    def asked(self, text: str) -> float:
        """A value that a user wants cases to have."""
        value = self.value_of(text)
        if self.categories and np.isnan(value):
            cause = f"no training case of the generator has {text!r} as its {self.name}."
            raise DiffosegError(cause, suggest(text, self.categories))
        if not (self.categories or self.holds(value, 1 / 2)) or (self.measured and value <= 0):
            raise DiffosegError(
                f"{self.name} cannot be {text!r}.",
                f"Give a number in or near the training cases' {self.low:g} to {self.high:g}.",
            )
        return value

    def holds(self, value: float, margin: float = 1e-6) -> bool:
        """Whether a number lies in the training cases' range, widened by a share of it."""
        reach = margin * (self.high - self.low)
        return self.low - reach <= value <= self.high + reach

    def text_of(self, value: float) -> str:
        return self.categories[int(value)] if self.categories else f"{value:.8g}"

    def encoded(self, values: np.ndarray) -> np.ndarray:
        """(cases, width): standardised, or one-hot."""
        if self.categories:
            return (values[:, None] == np.arange(self.width)).astype(float)
        return (values[:, None] - self.mean) / self.deviation

    def scaled_to(self, values: np.ndarray) -> Self:
        if self.categories:
            return self
        if not np.ptp(known := values[~np.isnan(values)]):
            raise _constant(self.name)
        ends = {"low": known.min(), "high": known.max()}
        return self.updated(ends | {"mean": known.mean(), "deviation": known.std()})


def encoded(variables: Sequence[Variable], values: np.ndarray) -> np.ndarray:
    return np.hstack([v.encoded(own) for v, own in zip(variables, values.T, strict=True)])


def values_of(variables: Sequence[Variable], attributes: Mapping[str, str]) -> np.ndarray:
    return np.array([each.value_of(attributes.get(each.name, "")) for each in variables], float)


@dataclass(frozen=True)
class Graph:
    """What the user asked for.

    Attributes:
        causes: Of each attribute that was named, with causes before their effects.
        is_whole: The user listed the attributes, so no other is added.
    """

    causes: Mapping[str, tuple[str, ...]]
    categories: tuple[str, ...]
    is_whole: bool

    @classmethod
    def of(
        cls, arrows: Sequence[str], attributes: Sequence[str], categories: Sequence[str]
    ) -> Self:
        causes = {folded(name): dict[str, None]() for name in (*attributes, *categories)}
        for arrow in arrows:
            if len(ends := [folded(end) for end in arrow.split(":")]) != 2 or not all(ends):
                fix = "Write one cause and its effect, as in --cause size:margin."
                raise DiffosegError(f"{arrow!r} is not CAUSE:EFFECT.", fix)
            causes.setdefault(ends[1], {})[ends[0]] = None
        try:
            order = list(TopologicalSorter(causes).static_order())
        except CycleError as error:
            cause = f"the causes form a cycle: {' causes '.join(error.args[1])}."
            raise DiffosegError(cause, "Leave out one --cause of those.") from None
        ordered = {name: tuple(causes.get(name, ())) for name in order}
        return cls(ordered, tuple(map(folded, categories)), bool(attributes))

    def variables(self, dataset: Dataset) -> tuple[Variable, ...]:
        """Those that are named, and every category. Other numbers count only if none is named.

        An edit holds each variable still, and a number may well be an effect of what is edited.
        """
        columns = list(dict.fromkeys(key for entry in dataset.entries for key in entry.attributes))
        values = {
            name: [entry.attributes.get(name, "") for entry in dataset.select("train")]
            for name in columns
        }
        names = [
            attribute_named(n, [*columns, *[SIZE] * (n == SIZE or bool(columns))])
            for n in self.causes
        ]
        named = [values[name] for name in names if name in values]
        if not self.is_whole:
            names += [n for n in columns if n not in names and self._is_own_fact(values[n], named)]
        if not names:
            fix = "Give their table with --set data.attributes=FILE, or pass --attribute size."
            raise DiffosegError("the cases have no attribute to learn.", fix, dataset.path)
        if len(names) > MOST_VARIABLES:
            cause = f"there are {len(names)} attributes, and the limit is {MOST_VARIABLES}."
            raise DiffosegError(cause, "Choose some with --attribute.")
        if others := [name for name in columns if name not in names]:
            log.info(f"Not learnt, unless --attribute names them: {some(others, 12)}.")
        return tuple(self._variable(name, values.get(name)) for name in names)

    def _is_own_fact(self, values: Sequence[str], named: Sequence[Sequence[str]]) -> bool:
        """Ids and remarks are not. Nor is a repeat of the `named`, which would undo their edits."""
        groups = Groups.of(values)
        if _is_number(groups):
            return len(groups.names) > 1 and not self.causes
        most = sum(not is_missing(value) for value in values) / 2
        return 1 < len(groups.names) <= most and not (
            why_no_groups(values) or _follows_from(values, named)
        )

    def _variable(self, name: str, values: Sequence[str] | None) -> Variable:
        causes = self.causes.get(name, ())
        if values is None:
            return Variable(name=name, causes=causes, measured=True)
        groups = groups_of(name, values)
        if (count := sum(bool(groups.name_of(value)) for value in values)) < _FEWEST_VALUES:
            cause = f"only {count} of the training cases have a value of {name}."
            raise DiffosegError(cause, f"Give it for {_FEWEST_VALUES} or more.")
        if len(groups.names) < 2:
            raise _constant(name)
        if _is_number(groups) and name not in self.categories:
            return Variable(name=name, causes=causes)
        if groups.edges:  # Codes that were taken for measurements.
            groups = groups_of(name, [f"#{v}" for v in values if not is_missing(v)])
            return Variable(name=name, causes=causes, categories=tuple(n[1:] for n in groups.names))
        return Variable(name=name, causes=causes, categories=groups.names)


def _is_number(groups: Groups) -> bool:
    return groups.of_numbers and set(groups.names) not in _CODES


def _follows_from(values: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """Whether it only spells out the categories of `others`, or puts one's numbers into bands."""
    rows = [row for row in zip(values, *others, strict=True) if not any(map(is_missing, row))]
    kept = [n for n, own in enumerate(others, 1) if not _is_number(Groups.of(own))]
    keys = [tuple(row[n] for n in kept) for row in rows]
    if len(set(keys)) == len({(row[0], key) for row, key in zip(rows, keys, strict=True)}):
        return bool(rows)
    numbers = (n for n in range(1, len(others) + 1) if n not in kept)
    orders = (sorted((number_in(row[n]) or 0, row[0]) for row in rows) for n in numbers)
    runs = ([value for value, _ in groupby(value for _, value in order)] for order in orders)
    return any(len(own) == len(set(own)) for own in runs)


def _constant(name: str) -> DiffosegError:
    return DiffosegError(f"{name} is the same in every training case.", "Leave it out.")
