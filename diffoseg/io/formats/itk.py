"""NRRD, MetaImage and single DICOM files, through SimpleITK."""

import math
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip

from diffoseg.io.geometry import Grid
from diffoseg.io.raster import Format, Raster, check_size, checked_affine, decoding, read_into
from diffoseg.utils.errors import DiffosegError

_READERS = {"NRRD": "NrrdImageIO", "MetaImage": "MetaImageIO", "DICOM": "GDCMImageIO"}


def read_header(path: Path, kind: str) -> Any:
    """A reader that has read the header of `path`, and found its size within the limit."""
    import SimpleITK as sitk

    if str(path).encode(errors="replace").decode() != str(path):  # SimpleITK would abort.
        raise DiffosegError("has a name that is not UTF-8.", "Rename the file or folder.", path)
    with decoding(path, kind):
        path.open("rb").close()  # ITK words a missing file as it does a damaged one.
        reader = sitk.ImageFileReader()
        reader.SetImageIO(_READERS[kind])
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
    check_size((*reader.GetSize(), reader.GetNumberOfComponents()), path)
    return reader


def _header_grid(reader: Any, path: Path) -> Grid:
    dimension = reader.GetDimension()
    if not 2 <= dimension <= 4:
        raise DiffosegError(f"has {dimension} axes.", "Save a 2-D or 3-D image.", path)
    ndim = min(dimension, 3)
    steps = np.reshape(reader.GetDirection(), (dimension, dimension)) * reader.GetSpacing()
    affine = np.eye(4)
    affine[:ndim, :ndim] = steps[:ndim, :ndim]
    affine[:ndim, 3] = reader.GetOrigin()[:ndim]
    physical = not np.allclose(affine, np.eye(4))
    return Grid((*reader.GetSize(), 1)[:3], checked_affine(affine, path), ndim, physical)


def read_itk(path: Path, kind: str) -> Raster:
    import SimpleITK as sitk

    reader = read_header(path, kind)
    grid = _header_grid(reader, path)
    with decoding(path, kind):
        is_bytes = kind == "NRRD" and reader.GetPixelID() == sitk.sitkUInt8
        if not is_bytes or (array := _inflated(path, reader.GetSize())) is None:
            array = sitk.GetArrayFromImage(reader.Execute())
    components = reader.GetNumberOfComponents()
    blocks = array.reshape(-1, *grid.shape[::-1], components)
    values = blocks.transpose(0, 4, 3, 2, 1).reshape(-1, *grid.shape)
    return Raster(values, grid, colour=kind == "DICOM" and components == 3, tags=tags_of(reader))


def _inflated(path: Path, size: tuple[int, ...]) -> np.ndarray | None:
    """The bytes of an NRRD that has them gzipped after its header, as masks do, and else None.

    A study reads a thousand of those, and ITK takes nearly twice as long.
    """
    with path.open("rb") as file:
        fields = dict(line.partition(b":")[::2] for line in takewhile(bytes.strip, file))
        is_plain = not any(name.lower().endswith((b"skip", b"file")) for name in fields)
        if not (is_plain and fields.get(b"encoding", b"").strip() in (b"gzip", b"gz")):
            return None
        read_into(array := np.empty(math.prod(size), np.uint8), igzip.GzipFile(fileobj=file))
    return array


def tags_of(reader: Any) -> dict[str, str]:
    return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}


def read_itk_grid(path: Path, kind: str) -> Grid:
    return _header_grid(read_header(path, kind), path)


FORMATS = [
    Format(kind, suffixes, partial(read_itk, kind=kind), partial(read_itk_grid, kind=kind))
    for kind, suffixes in (
        ("NRRD", (".seg.nrrd", ".nrrd", ".nhdr")),
        ("MetaImage", (".mha", ".mhd")),
    )
]
