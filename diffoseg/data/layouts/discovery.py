"""Telling which layout a path holds. A layout's libraries are imported only when it is met."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from diffoseg.data.layouts import folders, images, lidc_png, table
from diffoseg.data.layouts.found import Found, Item, Journal, Search
from diffoseg.data.layouts.lidc_xml import is_lidc_xml
from diffoseg.data.layouts.machines import leave_out_machines
from diffoseg.data.layouts.named_structures import name_structures
from diffoseg.data.layouts.unused import unused_masks
from diffoseg.data.listing import existing, full_path, list_tree
from diffoseg.data.options import DataOptions
from diffoseg.data.tables import TABLE_SUFFIXES
from diffoseg.io import file_kind
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some

_PICKLES = (".pkl", ".pickle")
_HDF5 = (".h5", ".hdf5")
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


def _table(search: Search) -> Found | None:
    files = search.files(TABLE_SUFFIXES) if search.path.is_file() else []
    names, need_images = search.listing.get((), []), search.need_images
    listed = files[0] if files else table.table_in(search.path, names, need_images=need_images)
    if listed is None:
        return None
    return table.find(listed, need_masks=search.need_masks, need_images=need_images)


def _lidc_png(search: Search) -> Found | None:
    found = lidc_png.find(search.path, search.listing)
    if found and (_lidc_xml(search) or search.files(_PICKLES + _HDF5)):
        found.notes.append(f"{search.path} holds other data too. Only {found.folder} is read.")
    return found


def _lidc_dicom(search: Search) -> Found | None:
    if not (xml_files := _lidc_xml(search)):
        return None
    from diffoseg.data.layouts import lidc_dicom

    return lidc_dicom.find(search, xml_files)


def _lidc_xml(search: Search) -> list[Path]:
    if search.whole_scans or search.path.is_file():
        return []
    return [file for file in search.files((".xml",)) if is_lidc_xml(file)]


def _npc(search: Search) -> Found | None:
    if not (files := search.files(_HDF5)):
        return None
    from diffoseg.data.layouts import npc

    volumes = [file for file in files if npc.is_npc(file)]
    return npc.find(volumes) if volumes else None


def _papers(search: Search) -> Found | None:
    files, root = search.files(_PICKLES + _HDF5), search.path
    if not files or any(file_kind(file) for file in search.files()):
        return None
    if len(files) > 1:
        names = some([file.relative_to(root) for file in files])
        raise DiffosegError(f"holds several data files: {names}.", "Give the path of one.", root)
    from diffoseg.data.layouts import papers

    find = papers.find_pickle if files[0].name.lower().endswith(_PICKLES) else papers.find_hdf5
    found = find(files[0], search.options)
    for item in found.items:
        item.files = (files[0],)
    return found


# The first that finds anything is the layout.
LAYOUTS: list[Callable[[Search], Found | None]] = [
    _table,
    _lidc_png,
    _lidc_dicom,
    _npc,
    _papers,
    folders.find,
    images.find,
]
_BUILT_IN = tuple(LAYOUTS)


def discover(
    path: Path,
    options: DataOptions,
    *,
    need_masks: bool = True,
    whole_scans: bool = False,
    journal: Journal | None = None,
    need_images: bool = True,
    candidate: str | None = None,
    leave_out: Path | None = None,
) -> Found:
    listing = list_tree(path) if existing(path).is_dir() else {}
    if leave_out is not None and full_path(path) in full_path(leave_out).parents:
        inner = full_path(leave_out).relative_to(full_path(path)).parts
        listing = {place: names for place, names in listing.items() if place[: len(inner)] != inner}
    if not need_masks and any(file_kind(path / name) == "DICOM" for name in listing.get((), ())):
        whole_scans = True
    search = Search(path, listing, options, need_masks, whole_scans, journal, need_images)
    for layout in LAYOUTS:
        if (found := layout(search)) is not None:
            if need_masks:
                if candidate and options.observers:
                    options = options.model_copy(
                        update={"observers": (*options.observers, candidate)}
                    )
                leave_out_machines(found, options, candidate)
                name_structures(found, options, candidate)
            if layout in _BUILT_IN:  # A user's layout does not say which files it reads.
                found.unused = partial(_unused, search, [*found.items], layout is _lidc_png)
            return found
    raise _nothing_found(path, need_masks)


def _unused(search: Search, items: list[Item], reads_every_png: bool) -> list[Path]:
    used = [file for item in items for file in item.files]
    return unused_masks(search, used, (".png",) if reads_every_png else ())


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
