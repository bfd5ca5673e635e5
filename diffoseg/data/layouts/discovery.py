"""What a layout is asked to look at, which one a path holds, and which masks it leaves unread."""

import os
import pkgutil
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Protocol

from diffoseg.data import layouts
from diffoseg.data.case import CaseFiles, files_of
from diffoseg.data.dataset import SPLITS, Dataset, split_named
from diffoseg.data.listing import Listing, existing, full_path, list_tree
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.priors import prefix_of, with_priors
from diffoseg.io import file_kind, other_of_pair
from diffoseg.io.structures import dicom_kind
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath
from diffoseg.utils.names import case_id

# Formats that diffoseg does not read: those made for outlines, and those that may hold anything.
_OUTLINES = (".roi", "roiset.zip", ".geojson", ".mrb", ".voi", ".stl", ".vtk", ".vtp", ".am")
_PIXELS = (
    *(".webp", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".jfif", ".tga", ".psd", ".xcf", ".svg"),
    *(".avif", ".heic", ".exr", ".npy", ".npz", ".mat", ".mgz", ".mgh", ".mnc", ".gipl", ".vti"),
    *(".img", ".img.gz", ".nii.bz2", ".nii.zip", ".nii.zst", ".ppm.gz", ".nrrd.gz", ".h5", ".hdf5"),
)
_MASK_NAME = re.compile(r"seg|mask|label|annot|rater|reader|expert|observer|contour|^gt")
_ONLY_BY_NAME = (".json", ".xml", ".zip", ".gz", ".bak")
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")

FindCases = Callable[[Path], Iterable[CaseFiles] | None]
_Layout = Callable[["Search"], Dataset | None]
# The user's own, which are asked first.
LAYOUTS: list[FindCases] = []


class Journal(Protocol):
    """Takes cases as soon as their scan is opened, where opening every scan takes minutes."""

    def recall(self, scan: str) -> Dataset | None:
        """The cases of a scan that an earlier run finished. They cannot be read again."""

    def keep(self, scan: str, part: Dataset) -> None: ...


@dataclass(frozen=True)
class Search:
    """A path that may hold a layout's data.

    Attributes:
        need_masks: False where only images are wanted, to predict on.
        leave_out, need_images, whole_scans: As `open_data` and `open_inputs` take them.
    """

    path: Path
    options: DataOptions
    journal: Journal | None = None
    leave_out: StrPath | None = None
    need_masks: bool = True
    need_images: bool = True
    whole_scans: bool = False

    @cached_property
    def listing(self) -> Listing:
        """The files under `path`, if that is a folder."""
        listing = list_tree(self.path) if existing(self.path).is_dir() else {}
        if prior := self.options.prior:
            for names in listing.values():
                names[:] = [name for name in names if prefix_of(name, prior) is None]
        root, left = full_path(self.path), full_path(Path(self.leave_out or self.path))
        if root not in left.parents:
            return listing
        inner = left.relative_to(root).parts
        return {place: names for place, names in listing.items() if place[: len(inner)] != inner}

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


def has_mask_name(name: str) -> bool:
    return bool(_MASK_NAME.search(name.lower()))


def unused_masks(
    search: Search, cases: Sequence[CaseFiles], all_read: tuple[str, ...] = ()
) -> list[Path]:
    """`all_read` are the suffixes of which every file is read, though no case lists it."""
    taken = set(map(full_path, files_of(cases)))
    in_use = {path.parent for path in taken}
    root = search.path if search.path.is_dir() else search.path.parent
    folders = {root.joinpath(*parts): names for parts, names in search.listing.items()}
    # A table's own folder may hold anything, so only those that it points into count.
    for folder in () if search.path.is_dir() else sorted(in_use):
        with suppress(DiffosegError):
            folders[folder] = list_tree(folder, deep=False)[()]
    unused = []
    for folder, names in folders.items():
        read = {name for name in names if name.lower().endswith(all_read)}
        if len(read) == len(names):
            continue
        place, names = full_path(folder), [name for name in names if name not in read]
        is_mask_folder = any(map(has_mask_name, Path(os.path.relpath(place, root)).parts))
        for path in (folder / name for name in names if place / name not in taken):
            with suppress(DiffosegError):
                if _looks_like_mask(path, bool(read) or place in in_use, is_mask_folder):
                    unused.append(path)
    return unused


def _looks_like_mask(path: Path, beside_used: bool, in_mask_folder: bool) -> bool:
    name, kind = path.name.lower(), file_kind(path)
    if kind == "DICOM":
        return bool(dicom_kind(path))
    if other_of_pair(path, ".hdr"):
        return False
    if kind is not None or name.endswith(_PIXELS):
        return beside_used or in_mask_folder or has_mask_name(name)
    return name.endswith(_OUTLINES) or (
        name.endswith(_ONLY_BY_NAME) and beside_used and has_mask_name(name)
    )


def register_layout(find: FindCases) -> FindCases:
    """A decorator. `find(path)` gives the cases under a path, or none if the layout is another.

    It is asked before diffoseg's own layouts are. Its files are read and checked as theirs are.

    Example:
        >>> from pathlib import Path
        >>> from diffoseg.data import CaseFiles, register_layout
        >>> @register_layout
        ... def listed_folders(path):
        ...     for folder in map(Path, path.read_text().split() if path.suffix == ".list" else ()):
        ...         masks = {"ana": folder / "tight.nii.gz", "bo": folder / "generous.nii.gz"}
        ...         yield CaseFiles(folder.name, folder / "image.nii.gz", masks)
        >>> _ = Path("study.list").write_text("diffoseg-demo/phantoms/phantom0000")
        >>> diffoseg.data.MultiRaterDataset("study.list").raters
        ('ana', 'bo')
    """
    LAYOUTS.insert(0, find)
    return find


def discover(search: Search) -> Dataset:
    """What the first layout that finds anything reports."""
    path = existing(search.path)
    own: list[_Layout] = [partial(_registered, each) for each in LAYOUTS]
    for find in own + _built_in():
        if (dataset := find(search)) is not None:
            dataset.path, dataset.options = path, search.options
            if search.options.lidc is not None:
                dataset.lidc = search.options.lidc
            if search.options.prior and search.need_images:
                dataset.entries = with_priors(dataset.entries, search.options.prior, dataset.folder)
            if dataset.unused is None:
                dataset.unused = partial(unused_masks, search, [*dataset.entries])
            return dataset
    name = path.name.lower() if path.is_file() else ""
    if name.endswith(_ARCHIVES):
        raise DiffosegError("is an archive.", "Unpack it, and give the folder.", path)
    if name.endswith(_SPREADSHEETS):
        raise DiffosegError("is a spreadsheet.", "Save it as CSV, and give that file.", path)
    if not search.need_masks:
        fix = "Give a NIfTI, NRRD, MHA, PNG or TIFF file, a DICOM series, or a folder of them."
        raise DiffosegError("holds no images that diffoseg reads.", fix, path)
    raise DiffosegError(
        "is one image, without masks." if file_kind(path) else "holds no multi-rater data.",
        "Give a folder with a folder per case (an image beside a mask per rater), a table with the "
        "columns case, image, rater and mask, or LIDC-IDRI or NPC-170 as downloaded.",
        path,
    )


@cache
def _built_in() -> list[_Layout]:
    names = (each.name for each in pkgutil.iter_modules(layouts.__path__, f"{layouts.__name__}."))
    modules = [module for module in map(import_module, names) if hasattr(module, "ORDER")]
    return [module.find for module in sorted(modules, key=attrgetter("ORDER"))]


def _registered(find: FindCases, search: Search) -> Dataset | None:
    cases = []
    for case in find(search.path) or ():
        if not (split := split_named(case.split or "")) and case.split:
            cause = f"the case {case.id} has the split {case.split!r}."
            raise DiffosegError(cause, suggest(case.split, SPLITS))
        cases.append(replace(case, id=case_id(case.id), split=split))
    name = getattr(find, "__name__", "registered")
    folder = search.path if search.path.is_dir() else search.path.parent
    # The function may have its reasons for passing over a mask.
    return Dataset(name, folder, cases, names_raters=True, unused=list) if cases else None
