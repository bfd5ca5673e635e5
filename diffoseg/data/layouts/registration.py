"""Layouts of the user's own: a function that lists each case's files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path

from diffoseg.data.layouts.discovery import LAYOUTS
from diffoseg.data.layouts.found import Found, Item, MaskFile, Search
from diffoseg.data.reading.images import read_files
from diffoseg.data.splits import SPLITS, split_named
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath
from diffoseg.utils.names import case_id, natural


@dataclass(frozen=True)
class CaseFiles:
    """One case of a registered layout. Its files are read and checked as any layout's are.

    Attributes:
        image: A file or a DICOM series' folder, or one for each channel.
        masks: Each rater's file, by name.
        patient: By default the DICOM PatientID, and else the case itself.
        split: "train", "val" or "test", if the data set has splits of its own.
    """

    id: str
    image: StrPath | Sequence[StrPath]
    masks: Mapping[str, StrPath]
    patient: str | None = None
    split: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.masks, Mapping) and all(isinstance(n, str) for n in self.masks)):
            raise DiffosegError(
                f"the masks of the case {self.id} are not named by rater.",
                'Give a dict with names as text, such as {"ana": path}.',
            )


FindCases = Callable[[Path], Iterable[CaseFiles] | None]


def register_layout(find: FindCases) -> FindCases:
    """A decorator. `find(path)` gives the cases under a path, or none if the layout is another.

    It is asked before diffoseg's own layouts are.
    """
    LAYOUTS.insert(0, partial(_found, find))
    return find


def _found(find: FindCases, search: Search) -> Found | None:
    cases = list(find(search.path) or ())
    if not cases:
        return None
    raters = sorted({rater for case in cases for rater in case.masks}, key=natural)
    folder = search.path if search.path.is_dir() else search.path.parent
    name = getattr(find, "__name__", "registered")
    return Found(name, folder, [*map(_item, cases)], raters, names_raters=True)


def _item(case: CaseFiles) -> Item:
    images = [case.image] if isinstance(case.image, str | PathLike) else case.image
    masks = {rater: Path(file) for rater, file in case.masks.items()}
    split = None if case.split is None else split_named(case.split)
    if case.split is not None and split is None:
        cause = f"the case {case.id} has the split {case.split!r}."
        raise DiffosegError(cause, suggest(case.split, SPLITS))
    read = partial(read_files, [Path(file) for file in images], masks)
    listed = tuple((rater, False) for rater in masks)
    item = Item(case_id(case.id), case.patient or case.id, read, split, masks=listed)
    item.own_patient = not case.patient
    item.images = [Path(file) for file in images]
    item.mask_files = [MaskFile(rater, file) for rater, file in masks.items()]
    return item
