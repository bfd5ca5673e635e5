"""Reading and writing files. An image's format is chosen by its suffix, among `formats`."""

import pkgutil
import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path

from diffoseg.io.geometry import Grid
from diffoseg.io.raster import Format, Raster, decoding
from diffoseg.utils.errors import DiffosegError

_NEVER_DICOM = (".xml", ".csv", ".tsv", ".json", ".txt", ".md", ".h5", ".raw", ".zraw")


@cache
def _formats() -> dict[str, Format]:
    """By suffix."""
    package = import_module(f"{__name__}.formats")
    modules = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    listed = (each for module in modules for each in import_module(module.name).FORMATS)
    return {suffix: each for each in listed for suffix in each.suffixes}


def _suffix(name: str) -> str:
    """The image suffix that `name` ends in, of two parts or else one. Empty if it has none."""
    parts = name.lower().rsplit(".", 2)
    both, last = (f".{'.'.join(parts[start:])}" for start in (1, -1))
    return both if both in _formats() else last if last in _formats() and parts[1:] else ""


def split_suffix(name: str) -> tuple[str, str | None]:
    """A file name without its image suffix, and the format that the suffix stands for."""
    suffix = _suffix(name)
    return (name[: -len(suffix)], _formats()[suffix].name) if suffix else (name, None)


def file_kind(path: Path) -> str | None:
    """The image format of a file, if any. Scanners often give DICOM files no suffix."""
    kind = split_suffix(path.name)[1]
    if kind is None and not path.name.lower().endswith(_NEVER_DICOM) and path.is_file():
        with decoding(path, "an image"), path.open("rb") as file:
            start = file.read(512)
        # Some planning systems write no preamble. The first tags then give the standard's UID.
        is_bare = start[:2] in (b"\2\0", b"\10\0") and b"1.2.840.10008." in start
        return "DICOM" if is_bare or start[128:132] == b"DICM" else None
    return kind


def dicom_files(path: Path) -> Iterator[Path]:
    """Those in a folder, or the file itself if it is one."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    visible = (file for file in files if file.name[:1] != "." and file.name != "DICOMDIR")
    return (file for file in visible if file_kind(file) == "DICOM")


def other_of_pair(path: Path, suffix: str) -> Path | None:
    """The ".hdr" or ".img" file that goes with `path`, if that is the other one."""
    match = re.fullmatch(r"(.*)\.(hdr|img)(\.gz)?", path.name, re.IGNORECASE)
    if not match or f".{match[2].lower()}" == suffix:
        return None
    names = (match[1] + each + end for each in (suffix, suffix.upper()) for end in ("", ".gz"))
    return next((file for file in map(path.with_name, names) if file.is_file()), None)


def read_grid(path: Path) -> Grid:
    """From the header alone, where the format allows it."""
    read = _format_of(other_of_pair(path, ".hdr") or path).read_grid
    return read(path) if read else read_raster(path).grid


def read_raster(path: Path, series: str | None = None, *, fill_gaps: bool = False) -> Raster:
    """Read an image file, or a folder that holds a DICOM series."""
    path = other_of_pair(path, ".hdr") or path
    format = _format_of(path)
    return format.read(path, series, fill_gaps) if format.name == "DICOM" else format.read(path)


def _format_of(path: Path) -> Format:
    suffix = "" if path.is_dir() else _suffix(path.name)
    if suffix or path.is_dir() or file_kind(path):
        return _formats()[suffix or ".dcm"]
    if not path.exists():
        raise DiffosegError("no such file or folder.", "Restore it, or correct its path.", path)
    raise DiffosegError(
        "is not in an image format that diffoseg reads.",
        "Save it as NIfTI, NRRD, MHA, PNG, TIFF or DICOM.",
        path,
    )
