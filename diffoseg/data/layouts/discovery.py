"""Telling which layout a path holds. A layout's libraries are imported only when it is met."""

from pathlib import Path

from diffoseg.data.io import file_kind
from diffoseg.data.layouts import folders, lidc_png, table
from diffoseg.data.layouts.found import Found, Journal
from diffoseg.data.layouts.lidc_xml import is_lidc_xml
from diffoseg.data.listing import Listing, existing, list_tree
from diffoseg.data.options import DataOptions
from diffoseg.data.tables import TABLE_SUFFIXES
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some

_PICKLES = (".pkl", ".pickle")
_HDF5 = (".h5", ".hdf5")
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_LAYOUTS = (
    "Give a folder with a folder per case (an image beside a mask per rater), a table with the "
    "columns case, image, rater and mask, or LIDC-IDRI or NPC-170 as downloaded."
)


def recognise(path: Path, options: DataOptions, journal: Journal | None = None) -> Found:
    listing = list_tree(path) if existing(path).is_dir() else {}
    found = find_named_layout(path, listing, options, journal=journal)
    found = found or folders.find(path, listing, options)
    if found is None:
        cause = "is one image, without masks." if file_kind(path) else "holds no multi-rater data."
        raise DiffosegError(cause, _LAYOUTS, path)
    return found


def find_named_layout(
    path: Path,
    listing: Listing,
    options: DataOptions,
    *,
    need_masks: bool = True,
    journal: Journal | None = None,
) -> Found | None:
    """Any layout but a folder per case, which is what remains when these do not fit."""
    if path.is_file():
        return _file_layout(path, options, need_masks)
    if listed := table.table_in(path, listing.get((), [])):
        return table.find(listed, need_masks=need_masks)
    xml_files = [file for file in _files(path, listing, (".xml",)) if is_lidc_xml(file)]
    packed = _files(path, listing, _PICKLES + _HDF5)
    if slices := lidc_png.find(path, listing):
        if xml_files or packed:
            slices.notes.append(f"{path} holds other data too. Only {slices.folder} is read.")
        return slices
    if xml_files:
        from diffoseg.data.layouts import lidc_dicom

        return lidc_dicom.find(path, listing, xml_files, journal)
    return _packed_layout(path, listing, packed, options) if packed else None


def _files(root: Path, listing: Listing, suffixes: tuple[str, ...]) -> list[Path]:
    return [
        root.joinpath(*parts, name)
        for parts, names in listing.items()
        for name in names
        if name.lower().endswith(suffixes)
    ]


def _packed_layout(
    root: Path, listing: Listing, packed: list[Path], options: DataOptions
) -> Found | None:
    from diffoseg.data.layouts import npc

    if volumes := [file for file in packed if file.suffix.lower() in _HDF5 and npc.is_npc(file)]:
        return npc.find(volumes)
    if any(file_kind(root.joinpath(*parts, n)) for parts, names in listing.items() for n in names):
        return None
    if len(packed) > 1:
        names = some([file.relative_to(root) for file in packed])
        raise DiffosegError(f"holds several data files: {names}.", "Give the path of one.", root)
    return _file_layout(packed[0], options, need_masks=True)


def _file_layout(path: Path, options: DataOptions, need_masks: bool) -> Found | None:
    name = path.name.lower()
    if name.endswith(TABLE_SUFFIXES):
        return table.find(path, need_masks=need_masks)
    if name.endswith(_ARCHIVES):
        raise DiffosegError("is an archive.", "Unpack it, and give the folder.", path)
    if name.endswith(_SPREADSHEETS):
        raise DiffosegError("is a spreadsheet.", "Save it as CSV, and give that file.", path)
    if not name.endswith(_PICKLES + _HDF5):
        return None
    from diffoseg.data.layouts import npc, papers

    if name.endswith(_PICKLES):
        return papers.find_pickle(path, options)
    return npc.find([path]) if npc.is_npc(path) else papers.find_hdf5(path, options)
