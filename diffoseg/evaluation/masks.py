"""A case's masks as the measures take them: packed, and by structure.

Named structures may overlap, and a rater may have drawn only some, so each is scored alone. The
classes of a label map exclude each other, so they stay together, as the one structure LABEL_MAP.
Whatever follows loops over structures, and need not know which kind the files held.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from diffoseg.data.case import LABEL_MAP, Case
from diffoseg.data.validation.across_cases import Copies, Place
from diffoseg.io.regions import Contours, Region
from diffoseg.metrics.fusion import most_frequent
from diffoseg.metrics.packing import PackedMasks, join, pack, pack_box

# One mask by each rater who drew a structure.
Panel = Mapping[str, PackedMasks]


def raters_masks(case: Case, labels: Sequence[int]) -> dict[str, Panel]:
    """By structure, for those that any rater drew. `labels` are a label map's classes."""
    if case.structures:
        return {
            name: {rater: packed([own], case.image.shape[1:]) for rater, own in regions.items()}
            for name in case.structure_names
            if (regions := case.regions(name))
        }
    panel = {rater: pack(case.stack([rater], labels), len(labels)) for rater in case.masks}
    return {LABEL_MAP: panel} if panel else {}


def by_class(masks: Mapping[str, PackedMasks], names: Sequence[str]) -> dict[str, PackedMasks]:
    """Masks by structure, with a label map split into a binary mask for each of `names`."""
    if (whole := masks.get(LABEL_MAP)) is None:
        return dict(masks)
    return {name: replace(whole, bits=whole.bits[[index]]) for index, name in enumerate(names)}


def packed(regions: Iterable[Region], shape: tuple[int, ...]) -> PackedMasks:
    return join([pack_box(region.inside, region.box, shape) for region in regions])


def region_of(mask: PackedMasks, foreground_class: int = 0) -> Region:
    rows, *rest = box = mask.box()
    return Region.of(mask.region(foreground_class, 0, rows)[:, *rest], box)


@dataclass(frozen=True)
class Prediction:
    """A model's answer for one structure of one case: its samples, and a mask for each prompt."""

    samples: PackedMasks
    prompted: Mapping[str, PackedMasks]
    # Of a sole sample that was saved as such.
    contours: Contours | None = None

    @cached_property
    def unprompted(self) -> PackedMasks:
        """The samples' consensus. Taken from them, it is the same for a model and for its files."""
        return most_frequent(self.samples)

    def of_classes(self, chosen: np.ndarray) -> "Prediction":
        """As binary masks of the classes that the (K,) booleans choose."""

        def merged(masks: PackedMasks) -> PackedMasks:
            return replace(masks, bits=np.bitwise_or.reduce(masks.bits[chosen[1:]], keepdims=True))

        prompted = {name: merged(mask) for name, mask in self.prompted.items()}
        return Prediction(merged(self.samples), prompted)


class CopiedOutlines:
    """A tool's outlines that are a rater's own, by the rule that finds copies among raters."""

    def __init__(self, author: str) -> None:
        self._author, self._copies = author, Copies()
        self._outlines: Counter[Place] = Counter()

    def add(self, case: str, structure: str, own: PackedMasks, raters: Panel) -> None:
        size = int(own.volumes().sum())
        for rater, mask in raters.items():
            if size and (theirs := mask.volumes().sum()):
                is_same = size == theirs and not np.ptp(join([own, mask]).bits, axis=1).any()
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
