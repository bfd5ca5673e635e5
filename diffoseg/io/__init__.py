"""Image file formats, chosen by suffix. Each library is imported only when a file needs it."""

import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from diffoseg.io.geometry import Grid
from diffoseg.io.raster import Raster, decoding
from diffoseg.utils.errors import DiffosegError


class Format(NamedTuple):
    """`reader` is "module.function" in this package. It takes a path and gives a `Raster`."""

    suffixes: tuple[str, ...]
    reader: str


FORMATS = {
    "picture": Format((".png", ".jpg", ".jpeg", ".bmp", ".gif"), "pictures.read_picture"),
    "NIfTI": Format((".nii.gz", ".nii"), "nifti.read_nifti"),
    "Analyze": Format((".hdr", ".hdr.gz"), "nifti.read_nifti"),
    "NRRD": Format((".seg.nrrd", ".nrrd", ".nhdr"), "itk.read_nrrd"),
    "MetaImage": Format((".mha", ".mhd"), "itk.read_metaimage"),
    "TIFF": Format((".tif", ".tiff"), "pictures.read_tiff"),
    "DICOM": Format((".dcm", ".dicom", ".ima"), "dicom.read_dicom"),
}
_KINDS = {suffix: kind for kind, format in FORMATS.items() for suffix in format.suffixes}
_NEVER_DICOM = (".xml", ".csv", ".tsv", ".json", ".txt", ".md", ".h5", ".raw", ".zraw")


def split_suffix(name: str) -> tuple[str, str | None]:
    """A file name without its image suffix, and the format that the suffix stands for."""
    lower = name.lower()
    for suffix, kind in _KINDS.items():
        if lower.endswith(suffix):
            return name[: -len(suffix)], kind
    return name, None


def file_kind(path: Path) -> str | None:
    """The image format of a file, if any. Scanners often give DICOM files no suffix."""
    kind = split_suffix(path.name)[1]
    if kind is None and not path.name.lower().endswith(_NEVER_DICOM) and path.is_file():
        with decoding(path, "an image"), path.open("rb") as file:
            return "DICOM" if _is_dicom(file.read(512)) else None
    return kind


def _is_dicom(start: bytes) -> bool:
    """Some planning systems write no preamble. The first tags then give the standard's UID."""
    is_bare = start[:2] in (b"\2\0", b"\10\0") and b"1.2.840.10008." in start
    return is_bare or start[128:132] == b"DICM"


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
    kind = file_kind(path)
    if kind in ("NRRD", "MetaImage"):
        from diffoseg.io.itk import header_grid, read_header

        return header_grid(read_header(path, kind), path)
    if kind == "NIfTI":
        from diffoseg.io.nifti import nifti_grid

        return nifti_grid(path)
    return read_raster(path).grid


def read_raster(path: Path, series: str | None = None, *, fill_gaps: bool = False) -> Raster:
    """Read an image file, or a folder that holds a DICOM series."""
    path = other_of_pair(path, ".hdr") or path
    kind = "DICOM" if path.is_dir() else file_kind(path)
    if kind is not None:
        module, function = FORMATS[kind].reader.split(".")
        read = getattr(import_module(f"{__name__}.{module}"), function)
        return read(path, series, fill_gaps) if kind == "DICOM" else read(path)
    if not path.exists():
        raise DiffosegError("no such file or folder.", "Restore it, or correct its path.", path)
    raise DiffosegError(
        "is not in an image format that diffoseg reads.",
        "Save it as NIfTI, NRRD, MHA, PNG, TIFF or DICOM.",
        path,
    )
