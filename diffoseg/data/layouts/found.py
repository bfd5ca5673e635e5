"""What a layout reports about a data set before any pixels are read."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from diffoseg.data.case import Case
from diffoseg.data.listing import Listing
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.images import Image, SeriesFiles
from diffoseg.io.regions import Contents
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some

Reader = Callable[[DataOptions, bool], Case]


class MaskFile(NamedTuple):
    """A file of one rater's. `structure` is the name that its place or its row gives it."""

    rater: str
    path: Path
    model_made: bool = False
    structure: str | None = None
    contents: Contents | None = None


@dataclass(slots=True)
class Item:
    """One case.

    Attributes:
        read: Takes the options and whether to read the masks. It can be pickled, for workers.
        split: The split that the layout gives, if any.
        details: Facts that `prepare` keeps beside the case, such as LIDC's characteristics.
        masks: The rater of each mask file, and whether it is model-made. Only layouts that can
            hold model-made masks list them.
        files: The files and series' folders that it reads. Only layouts of loose files list them.
        images, mask_files: The same, told apart, from which named structures are found. `images`
            is empty where there are only masks, and None where the files are not known.
        own_patient: Nothing has named the patient yet, so the case stands for one.
        drawn: The named structures that each rater drew.
    """

    id: str
    patient: str
    read: Reader
    split: str | None = None
    attributes: Mapping[str, str] = field(default_factory=dict)
    details: Mapping[str, Any] | None = None
    masks: tuple[tuple[str, bool], ...] = ()
    files: tuple[Path, ...] = ()
    images: Sequence[Image] | None = None
    mask_files: Sequence[MaskFile] = ()
    drawn: Mapping[str, Collection[str]] = field(default_factory=dict)
    own_patient: bool = False

    @property
    def series(self) -> frozenset[str]:
        uids = {file.contents.series for file in self.mask_files if file.contents}
        uids |= {image.uid for image in self.images or () if isinstance(image, SeriesFiles)}
        return frozenset(uids - {""})

    @property
    def real(self) -> set[str]:
        return {rater for rater, model_made in self.masks if not model_made}

    @property
    def model_made(self) -> set[str]:
        return {rater for rater, model_made in self.masks if model_made}


@dataclass
class Found:
    """A recognised data set.

    Attributes:
        folder: Where a splits.csv would lie.
        labels: The label values, where the layout fixes them.
        notes: What was decided, to tell the user.
        warnings: What was decided and may be wrong.
        problems: What is wrong beyond any one case.
        unused: Finds the files that look like masks and that no case reads.
        structures: The named structures that are read, each with its spellings in the files.
        skipped: What the files hold beside them, such as points.
        nested: Cases lie in folders that may be patients'.
        names_raters: The user has named each file's rater, as in a table.
        legend: The label of each of the segments' names, where the settings give none.
        observers_fix, machines_fix: How to make raters of words in the structures' names, and of
            what a machine made.
    """

    layout: str
    folder: Path
    items: list[Item]
    raters: Sequence[str]
    lidc: bool = False
    ranked: bool = False
    labels: tuple[int, ...] | None = None
    notes: list[str] = field(default_factory=list)
    problems: list[DiffosegError] = field(default_factory=list)
    unused: Callable[[], list[Path]] = list
    warnings: list[str] = field(default_factory=list)
    structures: Mapping[str, Sequence[str]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    nested: bool = False
    names_raters: bool = False
    legend: Mapping[str, int] = field(default_factory=dict)
    observers_fix: str = ""
    machines_fix: str = ""


class Journal(Protocol):
    """Takes cases as soon as their scan is opened, where opening every scan takes minutes."""

    def recall(self, scan: str) -> Found | None:
        """The cases of a scan that an earlier run finished. They cannot be read again."""

    def keep(self, scan: str, part: Found) -> None: ...


@dataclass(frozen=True)
class Search:
    """What each layout is asked to look at.

    Attributes:
        listing: The files under `path`, if that is a folder.
        need_masks: False where only images are wanted, to predict on.
        whole_scans: Give DICOM scans whole, not as a block around each outlined lesion.
        need_images: False accepts cases that have only masks.
    """

    path: Path
    listing: Listing
    options: DataOptions
    need_masks: bool = True
    whole_scans: bool = False
    journal: Journal | None = None
    need_images: bool = True

    def files(self, suffixes: tuple[str, ...] = ("",)) -> list[Path]:
        """`path` itself or the files under it, if their names end in one of `suffixes`."""
        if self.path.is_file():
            return [self.path] if self.path.name.lower().endswith(suffixes) else []
        return [
            self.path.joinpath(*parts, name)
            for parts, names in self.listing.items()
            for name in names
            if name.lower().endswith(suffixes)
        ]


def refuse(error: DiffosegError, options: DataOptions, with_masks: bool) -> Case:
    """The reader of a case that is known to be broken, so that only that case fails."""
    raise error


def no_image(path: Path, masks: Sequence[Path]) -> DiffosegError:
    return DiffosegError(
        f"has no image, only {some([mask.name for mask in masks], 20)}.",
        "Add the image, or name it with --set data.image=NAME. Only check, raters and score "
        "work on masks alone.",
        path,
    )
