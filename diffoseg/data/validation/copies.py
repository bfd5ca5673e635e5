"""Raters whose outlines are identical, which two people's hardly ever are."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from diffoseg.data.case import Case
from diffoseg.data.structures.regions import Region
from diffoseg.utils.boxes import bounding_box
from diffoseg.utils.problems import some

# Smaller outlines can be identical by chance.
_FEWEST_PIXELS = 100


class Copies:
    def __init__(self) -> None:
        self._shared: Counter[tuple[str, str]] = Counter()
        self._identical: dict[tuple[str, str], list[tuple[str, int]]] = defaultdict(list)

    def add(self, case: Case) -> None:
        for where, regions in _outlines(case):
            drawn = sorted(rater for rater, region in regions.items() if region.inside.size)
            for pair in combinations(drawn, 2):
                self._shared[pair] += 1
                one, other = (regions[rater] for rater in pair)
                if one.box == other.box and np.array_equal(one.inside, other.inside):
                    self._identical[pair].append((where, one.size))

    def found(self) -> list[str]:
        lines = []
        for (one, other), identical in self._identical.items():
            shared = self._shared[one, other]
            telling = [
                w for w, size in identical if size >= _FEWEST_PIXELS or len(identical) == shared
            ]
            if telling:
                lines.append(
                    f"{one} and {other} are identical in {len(telling)} of {shared} outlines, "
                    f"so one is a copy: {some(telling, 3)}."
                )
        return lines


def _outlines(case: Case) -> Iterator[tuple[str, dict[str, Region]]]:
    for name in case.structure_names:
        yield f"{name} in {case.id}", case.regions(name)
    if not case.structures:
        regions = {}
        for rater, mask in case.masks.items():
            box = bounding_box(mask)
            regions[rater] = Region(box, mask[box])
        yield case.id, regions
