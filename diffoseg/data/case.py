"""What every reader yields, so that nothing after it knows the layout."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from diffoseg.io.geometry import Geometry
from diffoseg.io.regions import Combinations, Region, Structures, label_name
from diffoseg.utils.boxes import Box, bounding_box
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.labels import MISSING


class DrawnOn(NamedTuple):
    """The PatientID, the series and the frames of reference that a case's DICOM files give."""

    patient: str = ""
    series: frozenset[str] = frozenset()
    frames: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Case:
    """One image with its raters' masks.

    Attributes:
        image: (C, *S), finite, in the file's own number type. `S` is (row, column) or
            (slice, row, column), in one standard orientation whatever the file's was.
        masks: (*S) integer masks with the user's label values, by rater name. A rater who did
            not read the case has no entry.
        path: The file or folder that errors name.
        centred_crop: The image is a crop centred on its lesion, on any intensity scale.
        legend: Which label each segment name or colour in the mask files was given.
        model_made: The raters whose mask here a model drew. Such a mask is never the truth.
        warnings: Where a file could be read in two ways, and which was taken.
        structures: Where the files name them: each rater's regions, by name. A structure that a
            rater did not draw has no entry. `masks` then holds their `Combinations`.
        structure_names: Those of the whole data set.
        read_slice: Gives a (C, row, column) slice of a scan that is decoded only where `block`
            asks. Its `image` then has the right shape, but holds NaN.
        has_image: False where the case has only masks. Its `image` is then blank, on their grid.
        black_and_white: The raters whose file held only 0 and 255, which was read as 0 and 1.
        drawn_on: Where the raters' outlines are DICOM, the scan that a tool's must be on too.
    """

    id: str
    patient: str
    image: np.ndarray
    masks: Mapping[str, np.ndarray]
    geometry: Geometry
    path: Path
    centred_crop: bool = False
    legend: frozenset[tuple[str, int]] = frozenset()
    model_made: frozenset[str] = frozenset()
    warnings: tuple[DiffosegError, ...] = ()
    structures: Mapping[str, Structures] = field(default_factory=dict)
    structure_names: tuple[str, ...] = ()
    read_slice: Callable[[int], np.ndarray] | None = None
    has_image: bool = True
    black_and_white: tuple[str, ...] = ()
    drawn_on: DrawnOn | None = None

    @property
    def volume_shape(self) -> tuple[int, ...]:
        """(slices, rows, columns). A 2-D image has one slice."""
        return (1, *self.image.shape[1:])[-3:]

    def block(self, box: Box) -> np.ndarray:
        """(C, slices, rows, columns): the image within a box of three axes."""
        if self.read_slice is None:
            return (self.image if self.image.ndim == 4 else self.image[:, None])[:, *box]
        indices = range(self.volume_shape[0])[box[0]]
        return np.stack([self.read_slice(index)[:, *box[1:]] for index in indices], 1)

    @property
    def raters(self) -> list[str]:
        """Those who read the case."""
        return list(self.structures or self.masks)

    def size_of(self, rater: str) -> int:
        if self.structures:
            return sum(region.size for region in self.structures[rater].values())
        return int(np.count_nonzero(self.masks[rater]))

    def with_structures(self, drawn: Mapping[str, Structures], names: tuple[str, ...]) -> Self:
        masks = Combinations(drawn, names, self.image.shape[1:])
        return replace(self, masks=masks, structures=drawn, structure_names=names)

    def with_raters(self, names: Mapping[str, str]) -> Self:
        """With only the raters that `names` gives as values, each under its key."""
        if self.structures:
            drawn = {new: self.structures[old] for new, old in names.items()}
            return self.with_structures(drawn, self.structure_names)
        return replace(self, masks={new: self.masks[old] for new, old in names.items()})

    def merged(self) -> Self:
        """With all of a rater's named structures as one binary mask."""
        if not self.structures:
            return self
        masks = {rater: np.zeros(self.image.shape[1:], np.uint8) for rater in self.structures}
        for rater, own in self.structures.items():
            for region in own.values():
                masks[rater][region.box] |= region.inside
        return replace(self, masks=masks, structures={}, structure_names=())

    def regions(self, name: str) -> dict[str, Region]:
        """One structure, by each rater who drew it."""
        return {rater: own[name] for rater, own in self.structures.items() if name in own}

    def by_structure(self, labels: Sequence[int] = ()) -> dict[str, dict[str, Region]]:
        """Each structure by each rater who drew it, whether the files hold names or labels.

        Args:
            labels: The data set's, from 0. Without named structures, each other one is a structure
                called `label_name(label)`, which every rater of the case drew, if only as nothing.
        """
        if self.structures:
            return {name: self.regions(name) for name in self.structure_names}
        boxes = {rater: bounding_box(mask) for rater, mask in self.masks.items()}
        return {
            label_name(label): {
                rater: Region.of(self.masks[rater][box] == label, box)
                for rater, box in boxes.items()
            }
            for label in labels[1:]
        }

    def real(self) -> Self:
        """The case without its model-made masks, which may leave none."""
        kept = {rater: rater for rater in self.raters if rater not in self.model_made}
        return replace(self.with_raters(kept), model_made=frozenset())

    def stack(self, raters: Sequence[str], labels: Sequence[int]) -> np.ndarray:
        """(M, *S) int8 positions in `labels`, with MISSING for a rater who has no mask."""
        stacked = np.full((len(raters), *self.image.shape[1:]), MISSING, dtype=np.int8)
        for classes, rater in zip(stacked, raters, strict=True):
            if rater not in self.masks:
                continue
            mask = self.masks[rater]
            for index, label in enumerate(labels):
                classes[mask == label] = index
            if classes.min() == MISSING:
                raise DiffosegError(
                    f"the mask of {rater} holds the label {mask[classes == MISSING][0]}, "
                    f"but the labels in use are {list(labels)}.",
                    "Relabel the mask, or use a model trained with that label.",
                    self.path,
                )
        return stacked


@dataclass(frozen=True)
class CaseFiles:
    """A case that has been found but not read.

    Attributes:
        id: Unique in its data set, and safe as one folder name.
        split: "train", "val" or "test".
        attributes: Extra columns of the user's table, such as site or sex.
        files: What it reads, where the layout is one of loose files.
        drawn: The named structures that each rater drew.
        series: The UIDs of its DICOM scan, and of those that its raters' outlines refer to.
    """

    id: str
    patient: str
    split: str
    load: Callable[[], Case]
    attributes: Mapping[str, str] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    drawn: Mapping[str, Collection[str]] = field(default_factory=dict)
    series: frozenset[str] = frozenset()

    def real(self) -> Self:
        """An entry that loads as `Case.real`, with the same raters' names."""
        return replace(self, load=partial(_load_real, self.load))


def _load_real(load: Callable[[], Case]) -> Case:
    return load().real()


def files_of(entries: Iterable[CaseFiles]) -> Iterator[Path]:
    return (file for entry in entries for file in entry.files)
