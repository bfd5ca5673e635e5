"""A candidate's or a tool's outlines that are a rater's own."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from diffoseg.data.validation.copies import Copies, Place
from diffoseg.metrics.packing import PackedMasks, align


class CopiedOutlines:
    """By the rule that finds copies among the raters."""

    def __init__(self, author: str) -> None:
        self._author, self._copies = author, Copies()
        self._outlines: Counter[Place] = Counter()

    def add(
        self, case: str, structure: str, own: PackedMasks, raters: Mapping[str, PackedMasks]
    ) -> None:
        """Each is one mask. `structure` is empty for a whole label map."""
        size = int(own.volumes().sum())
        for rater, mask in raters.items():
            if size and (theirs := mask.volumes().sum()):
                is_same = size == theirs and _are_identical(own, mask)
                pair, place = (self._author, rater), Place(case, structure)
                self._copies.note(pair, place, size if is_same else None)
                self._outlines[place] += 1

    def shares(self, structure: str) -> dict[str, float]:
        """For each case with a copy, the share of the raters' outlines that it is identical to."""
        copies = Counter(place for places in self._copies.by_pair().values() for place in places)
        return {
            place.case: count / self._outlines[place]
            for place, count in copies.items()
            if place.structure == structure
        }

    def found(self) -> list[str]:
        return self._copies.found()


def _are_identical(one: PackedMasks, other: PackedMasks) -> bool:
    one, other = align([one, other])
    return np.array_equal(one.bits, other.bits)
