"""Telling which layout a path holds."""

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path

from diffoseg.data import layouts
from diffoseg.data.case import CaseFiles
from diffoseg.data.dataset import SPLITS, Dataset, split_named
from diffoseg.data.layouts.search import Search, unused_masks
from diffoseg.data.listing import existing
from diffoseg.io import file_kind
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.names import case_id

_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")

FindCases = Callable[[Path], Iterable[CaseFiles] | None]
_Layout = Callable[[Search], Dataset | None]
# The user's own, which are asked first.
LAYOUTS: list[FindCases] = []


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
    existing(search.path)
    own: list[_Layout] = [partial(_registered, each) for each in LAYOUTS]
    for find in own + _built_in():
        if (dataset := find(search)) is not None:
            dataset.path, dataset.options = search.path, search.options
            if search.options.lidc is not None:
                dataset.lidc = search.options.lidc
            if dataset.unused is None:
                dataset.unused = partial(unused_masks, search, [*dataset.entries])
            return dataset
    raise _nothing_found(search.path, search.need_masks)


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


def _nothing_found(path: Path, need_masks: bool) -> DiffosegError:
    name = path.name.lower() if path.is_file() else ""
    if name.endswith(_ARCHIVES):
        return DiffosegError("is an archive.", "Unpack it, and give the folder.", path)
    if name.endswith(_SPREADSHEETS):
        return DiffosegError("is a spreadsheet.", "Save it as CSV, and give that file.", path)
    if not need_masks:
        return DiffosegError(
            "holds no images that diffoseg reads.",
            "Give a NIfTI, NRRD, MHA, PNG or TIFF file, a DICOM series, or a folder of them.",
            path,
        )
    return DiffosegError(
        "is one image, without masks." if file_kind(path) else "holds no multi-rater data.",
        "Give a folder with a folder per case (an image beside a mask per rater), a table with the "
        "columns case, image, rater and mask, or LIDC-IDRI or NPC-170 as downloaded.",
        path,
    )
