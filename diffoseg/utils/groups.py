"""The values of an attribute, such as a site or an age, and the groups that they fall into."""

import math
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import count, pairwise
from typing import NamedTuple, Self

import numpy as np

from diffoseg.utils.names import folded, identity, natural
from diffoseg.utils.problems import some

# Beyond this, a column of text holds ids or remarks.
MOST_GROUPS = 50
_MOST_BINS, _LARGEST_CODE = 5, 20
_INNER = (0.025, 0.975)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_WITH_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([,.'\s]\d{3})+([.,]\d+)?")
_DECIMAL = re.compile(r"\d+\.\d*[1-9]")
_MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null"])
# Among text, these may be values: a receptor is + or -.
_NO_NUMBER = frozenset("-?.")
_PLAIN_NUMBERS = "Write decimals with a point, and thousands with no mark."


def number_in(text: str) -> float | None:
    """A comma is a decimal one."""
    text = folded(text).replace("\N{MINUS SIGN}", "-")
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    return number if math.isfinite(number) else None


def _are_padded(texts: Collection[str]) -> bool:
    """Such as 007 and 120, which are codes."""
    has_one_length = len(set(map(len, texts))) == 1 and all(map(str.isdigit, texts))
    return has_one_length and any(text[0] == "0" and text[1:] for text in texts)


def is_missing(text: str) -> bool:
    return folded(text) in _MISSING


def is_same_value(one: str, other: str) -> bool:
    number = number_in(one)
    return identity(one) == identity(other) or (number is not None and number == number_in(other))


def as_typed(number: float) -> str:
    return f"{number + 0.0:.15g}"


@dataclass(frozen=True)
class Groups:
    """Each value is a group, unless they are numbers that `edges` cut into bins.

    Attributes:
        names: In order. Bins that hold none of the values are left out.
    """

    names: tuple[str, ...]
    of_numbers: bool = False
    edges: tuple[float, ...] = ()

    @classmethod
    def of(cls, values: Iterable[str], *, binned: bool = True) -> Self:
        given = [value for value in values if not is_missing(value)]
        parsed = {text: number_in(text) for text in set(given) - _NO_NUMBER}
        numbers = {text: number for text, number in parsed.items() if number is not None}
        if not numbers or len(numbers) < len(parsed) or _are_padded(numbers):
            return cls(tuple(sorted(set(given), key=lambda name: (natural(name), name))))
        distinct = sorted(set(numbers.values()))
        are_codes = all(n.is_integer() and 0 <= n <= _LARGEST_CODE for n in distinct)
        edges: tuple[float, ...] = ()
        if binned and len(distinct) > _MOST_BINS and not are_codes:
            low, high = np.quantile([numbers[text] for text in given if text in numbers], _INNER)
            edges = _round_edges(*((low, high) if low < high else (distinct[0], distinct[-1])))
        names = map(cls((), True, edges).name_of, map(repr, distinct))
        return cls(tuple(dict.fromkeys(names)), True, edges)

    def name_of(self, value: str) -> str:
        """Empty for a missing value."""
        if not self.of_numbers:
            return "" if is_missing(value) else value
        if (number := number_in(value)) is None:
            return ""
        if not self.edges:
            return as_typed(number)
        ends = [*map(as_typed, self.edges)]
        between = (f"{low} to under {high}" for low, high in pairwise(ends))
        return [f"under {ends[0]}", *between, f"{ends[-1]} and over"][
            bisect_right(self.edges, number)
        ]


class Fault(NamedTuple):
    cause: str
    fix: str = "Give numbers and blanks alone, or a few categories."


def why_no_groups(values: Collection[str]) -> Fault | None:
    """None if the values make groups that mean something."""
    groups = Groups.of(values)
    if groups.of_numbers and (fault := two_meanings(values)):
        return fault
    texts = [name for name in groups.names if number_in(name) is None and name not in _NO_NUMBER]
    has_words = bool(texts) and not groups.of_numbers
    if has_words and all(map(_WITH_THOUSANDS.fullmatch, texts)):
        return Fault(f"holds {texts[0]}, whose thousands are marked", _PLAIN_NUMBERS)
    if has_words and len(groups.names) - len(texts) > max(_MOST_BINS, 2 * len(texts)):
        return Fault(f"holds numbers, but also {some([*map(repr, texts)], 3)}")
    if len(groups.names) > MOST_GROUPS:
        return Fault(f"has {len(groups.names)} values, and the limit is {MOST_GROUPS} groups")
    return None


def two_meanings(numbers: Collection[str]) -> Fault | None:
    """Of a column that is written so that nothing tells which numbers it means."""
    given = set(numbers)
    commas = sorted(text for text in given if "," in text)
    if commas and all(map(_THOUSANDS.fullmatch, commas)):
        cause = f"holds {commas[0]}, whose comma may mark decimals or thousands"
        return Fault(cause, _PLAIN_NUMBERS)
    if twins := sorted(t for t in given if _DECIMAL.fullmatch(t) and f"{t}0" in given):
        cause = f"holds {twins[0]} and {twins[0]}0, which may be one number or two codes"
        return Fault(cause, "Write a number in one way, or put a letter before each code.")
    return None


def _round_edges(low: float, high: float) -> tuple[float, ...]:
    """The multiples between the two, of the smallest round width that gives few enough bins.

    Bins of equal counts would hide a rare group, and leave nothing to balance.
    """
    powers = count(math.floor(math.log10(high - low)) - 1)
    widths = (factor * 10.0**power for power in powers for factor in (1, 2, 5))

    def edges(width: float) -> tuple[float, ...]:
        steps = range(math.floor(low / width), math.ceil(high / width) + 1)
        rounded = (float(as_typed(step * width)) for step in steps)
        return tuple(edge for edge in rounded if low < edge < high)

    return next(own for own in map(edges, widths) if len(own) < _MOST_BINS)
