"""Reading a DICOM series: choosing it among a folder's files, and decoding its pixels."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pydicom.pixels import apply_modality_lut

from diffoseg.io import file_kind
from diffoseg.io.dicom_headers import (
    FrameGroups,
    Slice,
    parsing,
    read_slice_header,
    read_slice_headers,
    read_whole,
)
from diffoseg.io.dicom_stacks import Stack, order_slices, refuse_gaps, stack, without_strays
from diffoseg.io.geometry import Series
from diffoseg.io.itk import read_itk
from diffoseg.io.raster import Raster, check_size
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all

# What ITK would apply to the stored values, or refuse a file for.
_NOT_FOR_ITK = (
    *("RescaleSlope", "RescaleIntercept", "ModalityLUTSequence"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
    *("PixelSpacing", "ImagerPixelSpacing", "SpacingBetweenSlices", "SliceThickness"),
    *("ImagePositionPatient", "ImageOrientationPatient"),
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
    ordered = order_slices(without_strays(choose_series(slices, series)))
    if not fill_gaps:
        refuse_gaps(ordered)
    volume = stack(ordered)
    # A file of several frames without positions is one entry here, and cannot be referred to.
    if not ordered[0].aside:
        behind = Series(
            tuple(each.path for each in ordered),
            tuple(each.frame for each in ordered),
            np.array([each.position for each in ordered]),
            ordered[0].frame_of_reference,
            volume.nearest,
        )
        volume = replace(volume, grid=replace(volume.grid, series=behind))
    return volume


def without_localisers(slices: Sequence[Slice]) -> list[Slice]:
    """And without secondary captures, unless there is nothing else."""
    placed = [each for each in slices if not each.aside] or list(slices)
    return [each for each in placed if not each.captured] or placed


def choose_series(slices: Sequence[Slice], wanted: str | None) -> list[Slice]:
    named = [each for each in slices if wanted in (each.series, each.series_number)]
    slices = without_localisers(named or slices)
    examples = {each.series: each for each in slices}
    if len(examples) == 1 or _has_uid_per_slice(slices):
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


def _has_uid_per_slice(slices: Sequence[Slice]) -> bool:
    """Some anonymisers draw a new SeriesInstanceUID for every file."""
    names = {(each.patient, each.series_number, each.description) for each in slices}
    uids, places = {each.series for each in slices}, {tuple(each.position) for each in slices}
    is_one = len(names) == 1 and not slices[0].aside
    return is_one and len(uids) == len(places) == len(slices) > 2


def read_stack(volume: Stack) -> Raster:
    check_size(volume.grid.shape, volume.slices[0].path.parent)
    planes: list[np.ndarray] = []
    problems: list[DiffosegError] = []
    stored: dict[Path, np.ndarray] = {}
    for each in volume.slices:
        with collect(problems):
            if each.rescale is None or each.tabled:
                values = _file_values(each)
            else:
                if each.path not in stored:
                    with parsing(each.path):
                        stored[each.path] = _stored_values(read_whole(each.path))
                values = _rescaled(stored[each.path][each.frame], *each.rescale)[None, None]
            # Only rescaling 16-bit values gives doubles.
            planes.append(values.astype(np.float32) if values.dtype == np.float64 else values)
    raise_all(problems)
    whole = np.concatenate([planes[k] for k in volume.nearest or range(len(planes))], axis=1)
    return Raster(
        whole.transpose(0, 3, 2, 1), volume.grid, colour=len(whole) == 3, warnings=volume.warnings()
    )


def _file_values(source: Slice) -> np.ndarray:
    """(C, frames, rows, columns)."""
    if source.tabled:
        return _grey_values(source)[None]
    try:
        return read_itk(source.path, "DICOM").values.transpose(0, 3, 2, 1)
    except DiffosegError:
        # ITK also refuses sound pixels for a tag that is not used here, such as a spacing of 0.
        with collect([]):
            return _grey_values(source)[None]
        raise


def _grey_values(source: Slice) -> np.ndarray:
    """(frames, rows, columns). As in ITK, MONOCHROME1 is inverted, but only in a radiograph."""
    with parsing(source.path):
        content = read_whole(source.path)
        if not content.PhotometricInterpretation.startswith("MONOCHROME"):
            raise ValueError("it is not grey")
        is_inverted = content.PhotometricInterpretation == "MONOCHROME1" and source.rescale is None
        values = _stored_values(content)
        if source.tabled:
            top = 2 ** content.ModalityLUTSequence[0].LUTDescriptor[2] - 1
            values = apply_modality_lut(values.astype(np.int32), content)
            return top - values if is_inverted else values
        values = 2**content.BitsStored - 1 - values if is_inverted else values
        return _rescaled(values, *FrameGroups(content, None).rescale())


def _stored_values(content: Any) -> np.ndarray:
    """(frames, rows, columns), neither inverted nor rescaled."""
    shape = (-1, content.Rows, content.Columns)
    if not content.file_meta.TransferSyntaxUID.is_compressed:
        return content.pixel_array.reshape(shape)
    # Only ITK has the decoders, so it gets a copy with nothing to invert or rescale.
    plain = deepcopy(content)
    plain.PhotometricInterpretation = "MONOCHROME2"
    for name in _NOT_FOR_ITK:
        plain.pop(name, None)
    with TemporaryDirectory() as folder:
        plain.save_as(copy := Path(folder, "plain.dcm"))
        try:
            return read_itk(copy, "DICOM").values[0].T.reshape(shape)
        except DiffosegError as error:
            raise ValueError("its compressed pixels cannot be decoded") from error


def _rescaled(values: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    scaled = values * np.float64(slope) + intercept
    whole = scaled.astype(np.int16)
    return whole if np.array_equal(whole, scaled) else scaled
