"""The files of a data set that look like masks and that no case reads."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from diffoseg.data.layouts.case_folder import has_mask_name
from diffoseg.data.layouts.found import Search
from diffoseg.data.listing import full_path, list_tree
from diffoseg.io import file_kind, other_of_pair
from diffoseg.io.structures import dicom_kind
from diffoseg.utils.errors import DiffosegError

# Formats that diffoseg does not read: those made for outlines, and those that may hold anything.
_OUTLINES = (".roi", "roiset.zip", ".geojson", ".mrb", ".voi", ".stl", ".vtk", ".vtp", ".am")
_PIXELS = (
    *(".webp", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".jfif", ".tga", ".psd", ".xcf", ".svg"),
    *(".avif", ".heic", ".exr", ".npy", ".npz", ".mat", ".mgz", ".mgh", ".mnc", ".gipl", ".vti"),
    *(".img", ".img.gz", ".nii.bz2", ".nii.zip", ".nii.zst", ".ppm.gz", ".nrrd.gz", ".h5", ".hdf5"),
)
_ONLY_BY_NAME = (".json", ".xml", ".zip", ".gz", ".bak")


def unused_masks(
    search: Search, used: Iterable[Path], all_read: tuple[str, ...] = ()
) -> list[Path]:
    """Args:
    used: The files and series' folders that the cases read.
    all_read: The suffixes of which every file is read.
    """
    taken = set(map(full_path, used))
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
        return dicom_kind(path) is not None
    if other_of_pair(path, ".hdr"):
        return False
    if kind is not None or name.endswith(_PIXELS):
        return beside_used or in_mask_folder or has_mask_name(name)
    return name.endswith(_OUTLINES) or (
        name.endswith(_ONLY_BY_NAME) and beside_used and has_mask_name(name)
    )
