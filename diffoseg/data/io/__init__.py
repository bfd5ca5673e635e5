"""Image file formats, chosen by suffix. Each library is imported only when a file needs it."""

from pathlib import Path

from diffoseg.data.io.pictures import read_picture, read_tiff
from diffoseg.data.io.raster import Raster, decoding
from diffoseg.utils.errors import DiffosegError

_KINDS = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp"), "picture"),
    **dict.fromkeys((".nii.gz", ".nii"), "NIfTI"),
    **dict.fromkeys((".seg.nrrd", ".nrrd", ".nhdr"), "NRRD"),
    **dict.fromkeys((".mha", ".mhd"), "MetaImage"),
    **dict.fromkeys((".tif", ".tiff"), "TIFF"),
    **dict.fromkeys((".dcm", ".dicom", ".ima"), "DICOM"),
}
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
            return "DICOM" if file.read(132)[128:] == b"DICM" else None
    return kind


def read_raster(path: Path, series: str | None = None) -> Raster:
    """Read an image file, or a folder that holds a DICOM series."""
    kind = file_kind(path)
    if kind == "picture":
        return read_picture(path)
    if kind == "TIFF":
        return read_tiff(path)
    if kind == "NIfTI":
        from diffoseg.data.io.nifti import read_nifti

        return read_nifti(path)
    if kind == "DICOM" or path.is_dir():
        from diffoseg.data.io.dicom import read_series

        return read_series(_dicom_files(path) if path.is_dir() else [path], series)
    if kind is not None:
        from diffoseg.data.io.itk import read_itk

        return read_itk(path, kind)
    if not path.exists():
        raise DiffosegError("no such file or folder.", "Restore it, or correct its path.", path)
    raise DiffosegError(
        "is not in an image format that diffoseg reads.",
        "Save it as NIfTI, NRRD, MHA, PNG, TIFF or DICOM.",
        path,
    )


def _dicom_files(folder: Path) -> list[Path]:
    visible = (p for p in sorted(folder.iterdir()) if p.name[0] != "." and p.name != "DICOMDIR")
    files = [path for path in visible if file_kind(path) == "DICOM"]
    if not files:
        raise DiffosegError(
            "is a folder with no DICOM files.", "Name an image file or a series' folder.", folder
        )
    return files
