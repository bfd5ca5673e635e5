"""A candidate's or a tool's outlines that are a rater's own, and so say nothing of it."""

from collections.abc import Mapping

import numpy as np

from diffoseg.data.validation.copies import Copies, Place
from diffoseg.metrics.packing import PackedMasks, align


class CopiedOutlines:
    """By the rule that finds copies among the raters."""

    def __init__(self, author: str) -> None:
        self._author, self._copies = author, Copies()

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

    def cases(self, structure: str) -> set[str]:
        found = self._copies.by_pair().values()
        return {place.case for places in found for place in places if place.structure == structure}

    def found(self) -> list[str]:
        return self._copies.found()


def _are_identical(one: PackedMasks, other: PackedMasks) -> bool:
    one, other = align([one, other])
    return np.array_equal(one.bits, other.bits)
