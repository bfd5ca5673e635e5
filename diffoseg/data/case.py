"""What every reader yields, so that nothing after it knows the layout."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from diffoseg.data.geometry import Geometry
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.labels import MISSING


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

    def real(self) -> Self:
        """The case without its model-made masks, which may leave none."""
        masks = {rater: mask for rater, mask in self.masks.items() if rater not in self.model_made}
        return replace(self, masks=masks, model_made=frozenset())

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
class Entry:
    """A case that has been found but not read.

    Attributes:
        id: Unique in its data set, and safe as one folder name.
        split: "train", "val" or "test".
        attributes: Extra columns of the user's table, such as site or sex.
        files: What it reads, where the layout is one of loose files.
    """

    id: str
    patient: str
    split: str
    load: Callable[[], Case]
    attributes: Mapping[str, str] = field(default_factory=dict)
    files: tuple[Path, ...] = ()

    def real(self) -> Self:
        """An entry that loads as `Case.real`, with the same raters' names."""
        return replace(self, load=partial(_load_real, self.load))


def _load_real(load: Callable[[], Case]) -> Case:
    return load().real()


def files_of(entries: Iterable[Entry]) -> Iterator[Path]:
    return (file for entry in entries for file in entry.files)
