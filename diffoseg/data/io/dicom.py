"""Reading a DICOM series: choosing it among a folder's files, and decoding its pixels."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from diffoseg.data.geometry import Series
from diffoseg.data.io import file_kind
from diffoseg.data.io.dicom_headers import (
    Slice,
    parsing,
    read_slice_header,
    read_slice_headers,
    read_whole,
)
from diffoseg.data.io.dicom_stacks import Stack, order_slices, refuse_gaps, stack
from diffoseg.data.io.itk import read_itk
from diffoseg.data.io.raster import Raster, check_size
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all

_RESCALING = (
    *("RescaleSlope", "RescaleIntercept"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
)


def read_dicom(source: Path | Sequence[Path], series: str | None, fill_gaps: bool) -> Raster:
    """One file, a series' folder, or a series' files."""
    return read_stack(open_stack(source, series, fill_gaps))


def open_stack(source: Path | Sequence[Path], series: str | None, fill_gaps: bool) -> Stack:
    """Reads only the headers. Given a sequence of files, it opens no others."""
    if not isinstance(source, Path):
        path, slices = source[0], read_slice_headers(source)
    elif (path := source).is_dir():
        visible = (p for p in sorted(path.iterdir()) if p.name[0] != "." and p.name != "DICOMDIR")
        if not (files := [file for file in visible if file_kind(file) == "DICOM"]):
            fix = "Name an image file or a series' folder."
            raise DiffosegError("is a folder with no DICOM files.", fix, path)
        slices = read_slice_headers(files)
    else:
        slices = read_slice_header(path, only_scans=False)
    if not slices:
        cause = "holds DICOM that is not an image, such as a plan, a report or a structure set."
        raise DiffosegError(cause, "Give the series of images that it belongs to.", path)
    ordered = order_slices(choose_series(slices, series))
    if not fill_gaps:
        refuse_gaps(ordered)
    volume = stack(ordered)
    # A file of several frames without positions is one entry here, and cannot be referred to.
    if not ordered[0].aside:
        source = Series(
            tuple(each.path for each in ordered),
            tuple(each.frame for each in ordered),
            np.array([each.position for each in ordered]),
            ordered[0].frame_of_reference,
            volume.nearest,
        )
        volume = replace(volume, grid=replace(volume.grid, series=source))
    return volume


def without_localisers(slices: Sequence[Slice]) -> list[Slice]:
    return [each for each in slices if not each.aside] or list(slices)


def choose_series(slices: Sequence[Slice], wanted: str | None) -> list[Slice]:
    named = [each for each in slices if wanted in (each.series, each.series_number)]
    slices = without_localisers(named or slices)
    examples = {each.series: each for each in slices}
    if len(examples) == 1:
        return list(slices)
    chosen = [uid for uid, each in examples.items() if wanted in (uid, each.series_number)]
    if len(chosen) != 1:
        choices = "; ".join(
            f"{uid} (number {each.series_number or 'none'}, {each.description or 'no description'})"
            for uid, each in examples.items()
        )
        raise DiffosegError(
            f"holds {len(examples)} DICOM series: {choices}.",
            "Choose one with --set data.series=UID or NUMBER, or give each its own folder.",
            slices[0].path.parent,
        )
    return [each for each in slices if each.series == chosen[0]]


def read_stack(volume: Stack) -> Raster:
    check_size(volume.grid.shape, volume.slices[0].path.parent)
    planes: list[np.ndarray] = []
    problems: list[DiffosegError] = []
    stored: dict[Path, np.ndarray] = {}
    for each in volume.slices:
        with collect(problems):
            if each.rescale is None:
                values = read_itk(each.path, "DICOM").values.transpose(0, 3, 2, 1)
            else:
                if each.path not in stored:
                    stored[each.path] = _stored_values(each.path)
                values = _rescaled(stored[each.path][each.frame], *each.rescale)[None, None]
            # Only rescaling 16-bit values gives doubles.
            planes.append(values.astype(np.float32) if values.dtype == np.float64 else values)
    raise_all(problems)
    whole = np.concatenate([planes[k] for k in volume.nearest or range(len(planes))], axis=1)
    return Raster(
        whole.transpose(0, 3, 2, 1), volume.grid, colour=len(whole) == 3, warnings=volume.warnings()
    )


def _stored_values(path: Path) -> np.ndarray:
    """(frames, rows, columns), neither inverted nor rescaled."""
    with parsing(path):
        content = read_whole(path)
        shape = (-1, content.Rows, content.Columns)
        if not content.file_meta.TransferSyntaxUID.is_compressed:
            return content.pixel_array.reshape(shape)
        # Only ITK has the decoders, so it gets a copy with nothing to invert or rescale.
        content.PhotometricInterpretation = "MONOCHROME2"
        for name in _RESCALING:
            content.pop(name, None)
        with TemporaryDirectory() as folder:
            content.save_as(plain := Path(folder, path.name))
            return read_itk(plain, "DICOM").values[0].T.reshape(shape)


def _rescaled(values: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    scaled = values * np.float64(slope) + intercept
    whole = scaled.astype(np.int16)
    return whole if np.array_equal(whole, scaled) else scaled
