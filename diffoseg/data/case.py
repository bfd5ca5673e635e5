"""A case before it is read, as `CaseFiles`, and after, as a `Case`, whatever its layout."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from diffoseg.io.geometry import Geometry
from diffoseg.io.raster import Raster
from diffoseg.io.regions import Combinations, Contents, Region, Structures, nothing
from diffoseg.utils.boxes import Box, bounding_box
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath
from diffoseg.utils.labels import MISSING

# The one structure of masks that name none.
LABEL_MAP = ""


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
        undrawn: By rater, the structures that `completed` has put in, as bits of a label.
        prior: (P, *S), another model's probabilities.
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
    undrawn: Mapping[str, int] = field(default_factory=dict)
    prior: np.ndarray | None = None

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

    def completed(self) -> Self:
        """With another rater's outline, or else an empty one, for each that a rater lacks."""
        if not self.structures:
            return self
        names = self.structure_names
        stand_ins = dict.fromkeys(names, nothing(self.image.ndim - 1))
        # They take turns by case, so that no rater counts twice throughout.
        for rater in sorted(
            self.structures, key=lambda name: sha256(f"{self.id, name}".encode()).digest()
        ):
            stand_ins |= self.structures[rater]
        whole = {rater: {**stand_ins, **own} for rater, own in self.structures.items()}
        undrawn = {
            rater: sum(1 << bit for bit, name in enumerate(names) if name not in own)
            for rater, own in self.structures.items()
        }
        return replace(self.with_structures(whole, names), undrawn=undrawn)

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
        """One structure, by each rater who drew it. The regions of LABEL_MAP hold its labels."""
        if self.structures:
            return {rater: own[name] for rater, own in self.structures.items() if name in own}
        boxes = {rater: bounding_box(mask) for rater, mask in self.masks.items()}
        return {rater: Region(box, self.masks[rater][box]) for rater, box in boxes.items()}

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


class MaskFile(NamedTuple):
    """A file of one rater's, or one of the structures in it.

    Attributes:
        structure: What it shows, as its folder, its row of a table or its content says.
        contents: What a file of named structures holds.
        written: The name under which such a file keeps `structure`.
    """

    rater: str
    path: Path
    model_made: bool = False
    structure: str | None = None
    contents: Contents | None = None
    written: str | None = None


class SeriesFiles(NamedTuple):
    """The files of a DICOM series, which may share `folder` with others.

    `uid` is empty if they are of several series, among which the settings must choose.
    """

    folder: Path
    files: tuple[Path, ...]
    uid: str = ""


class Source(NamedTuple):
    """Pixels not yet read, and the name that errors give them."""

    path: Path
    read: Callable[[], Raster]


Image = Path | SeriesFiles
# An image's channels, and each rater's mask.
Sources = tuple[Sequence[Source], Mapping[str, Source]]


def _not_opened() -> Case:
    raise RuntimeError("only the cases of an opened data set can be loaded")


@dataclass(slots=True)
class CaseFiles:
    """A case that has been found but not read. A layout gives the first five fields.

    Attributes:
        id: Unique in its data set.
        image: A file or a DICOM series' folder, or one for each channel.
        masks: Each rater's file, by name.
        patient: By default the DICOM PatientID, and else the case itself.
        split: "train", "val" or "test", if the data set has splits of its own.
        attributes: From the user's tables, such as site or sex.
        source: Of a synthetic case, the real one that it was made from.
        details: Facts that `prepare` keeps beside the case, such as LIDC's characteristics.
        files: The files and series' folders that it takes up, where they are loose files.
        mask_files: `masks`, for a layout that knows more of them.
        sources: Stands for `image` and `masks` where their pixels have no files of their own. It is
            told whether the masks are wanted, and can be pickled, for workers.
        prior: The file that `data.prior` names.
        own_patient: Nothing has named the patient yet, so the case stands for one.
        problems: What is known to be wrong. Loading raises it, so that only this case fails.
        outlines: What is read of `mask_files`, once it is settled who drew what.
        load: Reads and checks it, once its data set is open.

    Example:
        >>> from diffoseg.data import CaseFiles
        >>> CaseFiles("p1_visit2", "ct.nii.gz", {"ana": "ana.nii.gz"}, patient="p1").patient
        'p1'
    """

    id: str
    image: StrPath | Sequence[StrPath | SeriesFiles] = ()
    masks: Mapping[str, StrPath] = field(default_factory=dict)
    patient: str = ""
    split: str = ""
    _: KW_ONLY
    attributes: Mapping[str, str] = field(default_factory=dict)
    source: str = ""
    details: Mapping[str, Any] | None = None
    files: tuple[Path, ...] = ()
    mask_files: Sequence[MaskFile] = ()
    sources: Callable[[bool], Sources] | None = None
    prior: Path | None = None
    own_patient: bool = False
    problems: tuple[DiffosegError, ...] = ()
    outlines: Sequence[MaskFile] = ()
    load: Callable[[], Case] = _not_opened

    def __post_init__(self) -> None:
        if not (isinstance(self.masks, Mapping) and all(isinstance(n, str) for n in self.masks)):
            raise DiffosegError(
                f"the masks of the case {self.id} are not named by rater.",
                'Give a dict with names as text, such as {"ana": path}.',
            )
        if self.masks and not self.mask_files:
            self.mask_files = [MaskFile(rater, Path(path)) for rater, path in self.masks.items()]
        if self.image and not self.files:
            self.files = (*map(folder_of, self.images), *(file.path for file in self.mask_files))
        if not self.patient:
            self.patient, self.own_patient = self.id, True

    @property
    def images(self) -> list[Image]:
        """The channels. There are none where the case has only masks."""
        given = [self.image] if isinstance(self.image, str | PathLike) else self.image
        return [each if isinstance(each, SeriesFiles) else Path(each) for each in given]

    @property
    def series(self) -> frozenset[str]:
        """The UIDs of its DICOM scan, and of those that its raters' outlines refer to."""
        uids = {file.contents.series for file in self.mask_files if file.contents}
        uids |= {image.uid for image in self.images if isinstance(image, SeriesFiles)}
        return frozenset(uids - {""})

    @property
    def drawn(self) -> dict[str, tuple[str, ...]]:
        """The named structures that each rater drew."""
        drawn: dict[str, tuple[str, ...]] = {}
        for rater, name in dict.fromkeys((e.rater, e.structure) for e in self.used if e.structure):
            drawn[rater] = (*drawn.get(rater, ()), name)
        return drawn

    @property
    def used(self) -> list[MaskFile]:
        """A rater's real outlines take the place of those that a model drew for them."""
        real = self.raters(model_made=False)
        return [each for each in self.outlines if not (each.model_made and each.rater in real)]

    def raters(self, *, model_made: bool) -> set[str]:
        return {each.rater for each in self.outlines if each.model_made == model_made}

    def real(self) -> Self:
        """One that loads without its model-made masks, which may leave none. No rank changes."""
        return replace(self, load=partial(_load_real, self.load))


def _load_real(load: Callable[[], Case]) -> Case:
    case = load()
    kept = {rater: rater for rater in case.raters if rater not in case.model_made}
    return replace(case.with_raters(kept), model_made=frozenset())


def folder_of(image: Image) -> Path:
    return image.folder if isinstance(image, SeriesFiles) else image


def files_of(entries: Iterable[CaseFiles]) -> Iterator[Path]:
    return (file for entry in entries for file in entry.files)
