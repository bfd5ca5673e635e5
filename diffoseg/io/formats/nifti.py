"""NIfTI and Analyze, through nibabel, which keeps NaN where SimpleITK reads 0."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from numpy.typing import DTypeLike

from diffoseg.io import other_of_pair, split_suffix
from diffoseg.io.geometry import LPS_TO_RAS, Grid
from diffoseg.io.raster import (
    ANALYZE,
    Format,
    Raster,
    check_size,
    checked_affine,
    decoding,
    read_into,
)
from diffoseg.utils.errors import DiffosegError

_MILLIMETRES = {1: 1000.0, 2: 1.0, 3: 0.001}
_PLACEMENT_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)


@contextmanager
def _unpacked(path: Path) -> Iterator[BufferedIOBase]:
    # By content, because browsers unpack .gz files and keep the name.
    with decoding(path, "NIfTI"), path.open("rb") as file:
        yield igzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, BufferedIOBase]]:
    """The header, and the stream at the first pixel. A .hdr file has its pixels in a .img file."""
    import nibabel as nib

    with _unpacked(path) as stream:
        start = stream.read(nib.Nifti2Header.sizeof_hdr)
        kind: Any = nib.Nifti2Header if start[4:7] in (b"n+2", b"ni2") else nib.Nifti1Header
        header = kind(start[: kind.sizeof_hdr], check=False)
        is_single = header["magic"].item()[:2] == b"n+"
        is_pair = split_suffix(path.name)[1] == "Analyze"
        if not (is_single or (is_pair and header["sizeof_hdr"] == kind.sizeof_hdr)):
            raise ValueError("no NIfTI header")
        check_size(header.get_data_shape(), path)
        if is_single:
            stream.seek(max(header.get_data_offset(), header.single_vox_offset))
            yield header, stream
            return
    if _is_analyze(header):  # It keeps other things where NIfTI has these.
        header["sform_code"] = header["qform_code"] = header["xyzt_units"] = header["scl_inter"] = 0
    if (pixels := other_of_pair(path, ".img")) is None:
        raise DiffosegError("has no .img file beside it.", "Copy the two files together.", path)
    with _unpacked(pixels) as stream:
        stream.seek(header.get_data_offset())
        yield header, stream


def _is_analyze(header: Any) -> bool:
    return header["magic"].item()[:2] not in (b"n+", b"ni")


def _read_grid(path: Path) -> Grid:
    with _opened(path) as (header, _):
        return _grid(header, path)


def _read(path: Path) -> Raster:
    with _opened(path) as (header, stream):
        grid = _grid(header, path)
        if sum(side > 1 for side in header.get_data_shape()[3:]) > 1:
            raise DiffosegError(
                "has more than one axis beyond the three of space.",
                "Save one time point per case.",
                path,
            )
        stored = np.empty(np.prod(header.get_data_shape()), header.get_data_dtype())
        read_into(stored, stream)
        slope, intercept = header.get_slope_inter()
    if stored.dtype.names:  # A byte for each of red, green, blue and perhaps alpha.
        colours = stored.view(np.uint8).reshape(*grid.shape[::-1], -1)
        return Raster(colours.transpose(3, 2, 1, 0), grid, colour=True)
    if slope is not None and (slope, intercept) != (1, 0):
        stored = stored.astype(np.float32)
        stored *= slope
        stored += intercept
    values = stored.reshape(-1, *grid.shape[::-1]).transpose(0, 3, 2, 1)
    return Raster(values, grid, tags={ANALYZE: ""} if _is_analyze(header) else {})


def _grid(header: Any, path: Path) -> Grid:
    shape = header.get_data_shape()
    placed = bool(header["sform_code"] or header["qform_code"])
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    header["pixdim"][1:4] = [abs(step) or 1 for step in header["pixdim"][1:4]]
    if placed:
        affine = LPS_TO_RAS @ header.get_best_affine()
    else:
        affine = np.diag([*header["pixdim"][1:4], 1.0])
    if not affine[:3, 2].any():
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / (np.linalg.norm(normal) or 1)
    unit = _MILLIMETRES.get(int(header["xyzt_units"]) % 8)
    affine[:3] *= unit or 1
    default = np.allclose(np.abs(affine), np.eye(4))
    grid = Grid(
        shape=(*shape, 1, 1)[:3],
        affine=checked_affine(affine, path),
        ndim=2 if len(shape) < 3 else 3,
        physical=unit is not None or not default,
        placed=placed,
        header=header,
    )
    # ITK often prefers the qform, and takes the sform's spacing from pixdim.
    others = []
    if header["sform_code"]:
        scales = header["pixdim"][1:4] * (unit or 1) / np.linalg.norm(affine[:3, :3], axis=0)
        others.append(affine * [*scales, 1])
    if header["sform_code"] and header["qform_code"]:
        with suppress(ValueError):
            others.append(np.diag([*[unit or 1] * 3, 1]) @ LPS_TO_RAS @ header.get_qform())
    readings = (replace(grid, affine=other) for other in others if np.isfinite(other).all())
    return replace(grid, readings=tuple(readings))


def write_nifti(
    path: Path, values: np.ndarray, grid: Grid, dtype: DTypeLike, description: str = ""
) -> None:
    """Write (C, i, j, k) slice by slice, so that a turned view is never copied whole."""
    import nibabel as nib

    header: Any = nib.Nifti1Header() if max(values.shape) < 2**15 else nib.Nifti2Header()
    header.set_data_dtype(dtype)
    header.set_data_shape(
        (*grid.shape, len(values)) if len(values) > 1 else grid.shape[: grid.ndim]
    )
    if grid.header is None:
        header.set_qform(LPS_TO_RAS @ grid.affine, code="scanner")
        header.set_sform(LPS_TO_RAS @ grid.affine, code="scanner")
        header.set_xyzt_units("mm" if grid.physical else "unknown")
    else:
        for name in _PLACEMENT_FIELDS:
            header[name] = grid.header[name]
        header["pixdim"][:4] = grid.header["pixdim"][:4]
    header.set_slope_inter(1, 0)
    header["descrip"] = description
    # A mask of a whole scan is mostly zeros, which ISA-L packs many times faster than zlib.
    with path.open("wb") as file, igzip.IGzipFile("", "wb", 1, file, mtime=0) as stream:
        header.write_to(stream)
        for channel in values:
            for plane in channel.T:
                stream.write(np.ascontiguousarray(plane, dtype).data)


FORMATS = [
    Format("NIfTI", (".nii.gz", ".nii"), _read, _read_grid),
    Format("Analyze", (".hdr", ".hdr.gz"), _read),
]
