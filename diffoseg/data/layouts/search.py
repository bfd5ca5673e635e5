"""What a layout is asked to look at, and which of those files look like masks and go unread."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from diffoseg.data.case import CaseFiles, files_of
from diffoseg.data.dataset import Dataset
from diffoseg.data.listing import Listing, existing, full_path, list_tree
from diffoseg.data.options import DataOptions
from diffoseg.io import file_kind, other_of_pair
from diffoseg.io.structures import dicom_kind
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath

# Formats that diffoseg does not read: those made for outlines, and those that may hold anything.
_OUTLINES = (".roi", "roiset.zip", ".geojson", ".mrb", ".voi", ".stl", ".vtk", ".vtp", ".am")
_PIXELS = (
    *(".webp", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".jfif", ".tga", ".psd", ".xcf", ".svg"),
    *(".avif", ".heic", ".exr", ".npy", ".npz", ".mat", ".mgz", ".mgh", ".mnc", ".gipl", ".vti"),
    *(".img", ".img.gz", ".nii.bz2", ".nii.zip", ".nii.zst", ".ppm.gz", ".nrrd.gz", ".h5", ".hdf5"),
)
_MASK_NAME = re.compile(r"seg|mask|label|annot|rater|reader|expert|observer|contour|^gt")
_ONLY_BY_NAME = (".json", ".xml", ".zip", ".gz", ".bak")


class Journal(Protocol):
    """Takes cases as soon as their scan is opened, where opening every scan takes minutes."""

    def recall(self, scan: str) -> Dataset | None:
        """The cases of a scan that an earlier run finished. They cannot be read again."""

    def keep(self, scan: str, part: Dataset) -> None: ...


@dataclass(frozen=True)
class Search:
    """A path that may hold a layout's data.

    Attributes:
        leave_out: A folder that holds no rater's masks, even if it lies in `path`.
        need_masks: False where only images are wanted, to predict on.
        need_images: False accepts cases that have only masks.
        whole_scans: Give DICOM scans whole, not as a block around each outlined lesion.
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
    unused = []
    for folder, names in _folders(search, in_use):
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


def _folders(search: Search, in_use: set[Path]) -> Iterator[tuple[Path, list[str]]]:
    if search.path.is_dir():
        yield from (
            (search.path.joinpath(*parts), names) for parts, names in search.listing.items()
        )
        return
    # A table's own folder may hold anything, so only those that it points into count.
    for folder in sorted(in_use):
        with suppress(DiffosegError):
            yield folder, list_tree(folder, deep=False)[()]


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
