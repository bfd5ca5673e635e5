"""Raters whose outlines are identical, which two people's hardly ever are."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from diffoseg.data.case import Case
from diffoseg.io.regions import Region
from diffoseg.utils.boxes import bounding_box
from diffoseg.utils.problems import some

# Smaller outlines can be identical by chance.
_FEWEST_PIXELS = 100

Pair = tuple[str, str]


class Place(NamedTuple):
    """`structure` is empty for a whole label map."""

    case: str
    structure: str = ""

    def __str__(self) -> str:
        return f"{self.structure} in {self.case}" if self.structure else self.case


class Copies:
    def __init__(self) -> None:
        self._shared: Counter[Pair] = Counter()
        self._identical: dict[Pair, list[tuple[Place, int]]] = defaultdict(list)

    def add(self, case: Case) -> None:
        for place, regions in _outlines(case):
            drawn = sorted(rater for rater, region in regions.items() if region.inside.size)
            for pair in combinations(drawn, 2):
                one, other = (regions[rater] for rater in pair)
                is_same = one.box == other.box and np.array_equal(one.inside, other.inside)
                self.note(pair, place, one.size if is_same else None)

    def note(self, pair: Pair, place: Place, size: int | None) -> None:
        """Both have outlined something at `place`. `size` is given if the two are identical."""
        self._shared[pair] += 1
        if size is not None:
            self._identical[pair].append((place, size))

    def by_pair(self) -> dict[Pair, list[Place]]:
        """The identical outlines that chance does not explain."""
        found = {}
        for pair, identical in self._identical.items():
            is_all = len(identical) == self._shared[pair]
            if telling := [place for place, size in identical if is_all or size >= _FEWEST_PIXELS]:
                found[pair] = telling
        return found

    def found(self) -> list[str]:
        return [
            f"{one} and {other} are identical in {len(places)} of {self._shared[one, other]} "
            f"outlines, so one is a copy: {some(list(map(str, places)), 3)}."
            for (one, other), places in self.by_pair().items()
        ]


def _outlines(case: Case) -> Iterator[tuple[Place, dict[str, Region]]]:
    for name in case.structure_names:
        yield Place(case.id, name), case.regions(name)
    if not case.structures:
        regions = {}
        for rater, mask in case.masks.items():
            box = bounding_box(mask)
            regions[rater] = Region(box, mask[box])
        yield Place(case.id), regions
