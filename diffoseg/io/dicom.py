"""A DICOM series as a volume: chosen among a folder's files, stacked by position, and decoded."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mode
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pydicom.pixels import apply_modality_lut

from diffoseg.io import dicom_files, dicom_headers
from diffoseg.io.dicom_headers import FrameGroups, Slice, parsing, read_whole
from diffoseg.io.formats.itk import read_itk
from diffoseg.io.geometry import Grid, Series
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
_SAME_POSITION_MM = 1e-3
# Positions come rounded, at worst to a tenth of a millimetre.
_ROUNDING_MM = 0.11
# Directions come rounded too, and not always alike in every slice.
_SAME_DIRECTION = 2e-3
# A volume has at least this many slices for each stray picture that is passed over.
_SLICES_PER_STRAY, _MOST_STRAYS = 3, 3
# A stray picture is turned by over 30 degrees.
_LEAST_COSINE = 0.87
# Uneven slices are laid on at most this many times as many even ones, or on so many in all.
_MOST_REPEATS, _FEW_SLICES = 8, 256


@dataclass(frozen=True)
class Stack:
    """Slices in order, and an evenly spaced grid for them.

    Attributes:
        nearest: Where they are unevenly spaced, the slice that each slice of the grid shows.
    """

    slices: Sequence[Slice]
    grid: Grid
    nearest: tuple[int, ...] | None = None

    def warnings(self) -> tuple[DiffosegError, ...]:
        if self.nearest is None:
            return ()
        cause = "has unevenly spaced slices, so the nearest one fills each slice of an even grid."
        fix = "Sizes and positions are those of that grid, which results are written on."
        return (DiffosegError(cause, fix, self.slices[0].path.parent),)


def read_dicom(source: Path | Sequence[Path], series: str | None, fill_gaps: bool) -> Raster:
    """One file, a series' folder, or a series' files."""
    return read_stack(open_stack(source, series, fill_gaps))


def open_stack(source: Path | Sequence[Path], series: str | None, fill_gaps: bool) -> Stack:
    """Reads only the headers. Given a sequence of files, it opens no others."""
    if not isinstance(source, Path):
        path, slices = source[0], dicom_headers.read_slice_headers(source)
    elif (path := source).is_dir():
        if not (files := list(dicom_files(path))):
            fix = "Name an image file or a series' folder."
            raise DiffosegError("is a folder with no DICOM files.", fix, path)
        slices = dicom_headers.read_slice_headers(files)
    else:
        slices = dicom_headers.read_slice_header(path, only_scans=False)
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
            ordered[0].header.frame_of_reference,
            volume.nearest,
        )
        volume = replace(volume, grid=replace(volume.grid, series=behind))
    return volume


def without_localisers(slices: Sequence[Slice]) -> list[Slice]:
    """And without secondary captures, unless there is nothing else."""
    placed = [each for each in slices if not each.aside] or list(slices)
    return [each for each in placed if not each.captured] or placed


def choose_series(slices: Sequence[Slice], wanted: str | None) -> list[Slice]:
    named = [each for each in slices if each.header.is_series(wanted)]
    slices = without_localisers(named or slices)
    examples = {each.header.series: each.header for each in slices}
    if len(examples) == 1 or _has_uid_per_slice(slices):
        return list(slices)
    chosen = [uid for uid, each in examples.items() if each.is_series(wanted)]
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
    return [each for each in slices if each.header.series == chosen[0]]


def _has_uid_per_slice(slices: Sequence[Slice]) -> bool:
    """Some anonymisers draw a new SeriesInstanceUID for every file."""
    headers = [each.header for each in slices]
    names = {(each.patient, each.series_number, each.description) for each in headers}
    uids, places = {each.series for each in headers}, {tuple(each.position) for each in slices}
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


def without_strays(slices: Sequence[Slice]) -> list[Slice]:
    """Scanners put a picture of where the slices lie into their series, not always marked as one.

    It has another size, or looks along another direction. Should it be a slice after all, the gap
    that it leaves is refused.
    """
    normals = np.array([each.grid.normal for each in slices])
    # Not the mean, which the strays would turn. A normal's sign says nothing.
    typical = normals[np.abs(np.abs(normals) - np.median(np.abs(normals), axis=0)).sum(1).argmin()]
    shape = mode(each.grid.shape for each in slices)
    kept = [
        each
        for each, normal in zip(slices, normals, strict=True)
        if each.grid.shape == shape and abs(normal @ typical) > _LEAST_COSINE
    ]
    strays = len(slices) - len(kept)
    return kept if strays <= min(len(kept) // _SLICES_PER_STRAY, _MOST_STRAYS) else list(slices)


def order_slices(slices: Sequence[Slice], *, drop_repeats: bool = False) -> list[Slice]:
    """Sort one series along its normal.

    Args:
        drop_repeats: Of two slices at one position keep the lower InstanceNumber, as LIDC needs.
            Otherwise only second copies of one slice are dropped.
    """
    first = slices[0].grid
    rounding = max(_SAME_DIRECTION * first.spacing[:2].max(), 1e-3)
    for each in slices[1:]:
        same_plane = np.allclose(each.grid.affine[:3, :2], first.affine[:3, :2], atol=rounding)
        if each.grid.shape != first.shape or first.shape[2] > 1 or not same_plane:
            raise DiffosegError(
                f"does not stack on {slices[0].path.name}: size, spacing or direction differ.",
                "Move other volumes out of the series' folder.",
                each.path,
            )
    normal = first.normal
    ordered: list[Slice] = []
    for each in sorted(slices, key=lambda s: (round(s.position @ normal, 3), s.number)):
        if not ordered or (each.position - ordered[-1].position) @ normal > _SAME_POSITION_MM:
            ordered.append(each)
            continue
        # An anonymiser may give all files one UID, or none.
        uid, last = each.header.instance, ordered[-1]
        is_copy = uid and (uid, each.number) == (last.header.instance, last.number)
        if not (drop_repeats or is_copy):
            raise DiffosegError(
                f"lies at the same position as {last.path.name}.",
                "Keep one phase, echo or time point in the folder.",
                each.path,
            )
    return ordered


def stack(ordered: Sequence[Slice]) -> Stack:
    first, count = ordered[0].grid, len(ordered)
    if count == 1:
        return Stack(ordered, first)
    heights, span = _heights(ordered), ordered[-1].position - ordered[0].position
    _refuse_jumps(ordered, np.outer(heights / heights[-1], span))
    steps, nearest = np.diff(heights), None
    if np.abs(heights - np.linspace(0, heights[-1], count)).max() > _tolerance(steps.mean()):
        finest = heights[-1] / max(_MOST_REPEATS * len(steps), _FEW_SLICES)
        fine = max(np.quantile(steps, 0.1, method="lower"), finest)
        even = np.linspace(0, heights[-1], max(round(heights[-1] / fine) + 1, count))
        # The nudge settles a slice that is half-way in the same way, however it was rounded.
        nearest = tuple(np.searchsorted(heights[:-1] + steps / 2, even - fine / 100).tolist())

    def along(step: np.ndarray, slices: int = count) -> Grid:
        affine = first.affine.copy()
        affine[:3, 2] = step
        return Grid((*first.shape[:2], slices), affine)

    # ITK ignores tilt and uneven steps, and its versions differ in which step they take.
    lengths = (np.linalg.norm(span) / (count - 1), steps.mean(), steps[0])
    others = [span / (count - 1), *(first.normal * length for length in lengths)]
    readings = tuple(replace(along(step), slices=nearest) for step in others)
    slices = len(nearest or ordered)
    return Stack(ordered, replace(along(span / (slices - 1), slices), readings=readings), nearest)


def refuse_gaps(ordered: Sequence[Slice]) -> None:
    """A lone step of several usual ones is a lost file, unless the slices' numbers run on."""
    steps = np.diff(_heights(ordered))
    if len(steps) < 2:
        return
    usual = np.sort(steps)[(len(steps) - 1) // 2]
    multiples = np.rint(steps / usual)
    is_gap = (multiples > 1) & (np.abs(steps - multiples * usual) <= 2 * _tolerance(usual))
    counts = np.diff([each.number for each in ordered])
    # Numbers in another order than the positions say nothing.
    counts = np.abs(counts) * ((counts > 0).all() or (counts < 0).all())
    for index in np.flatnonzero(is_gap).tolist():
        below, above = ordered[index : index + 2]
        numbered = counts[index]
        is_lone = is_gap[max(index - 1, 0) : index + 2].sum() == 1
        if numbered == multiples[index] or (is_lone and numbered != 1):
            raise DiffosegError(
                f"slices are missing: the usual step is {usual:g} mm, but it is {steps[index]:g} "
                f"mm from {below.path.name} to {above.path.name}.",
                "Copy the missing slices. If there are none, pass --set data.fill_gaps=true.",
                below.path.parent,
            )


def _refuse_jumps(ordered: Sequence[Slice], expected: np.ndarray) -> None:
    offsets = np.array([each.position - ordered[0].position for each in ordered]) - expected
    allowed = max(0.5 * ordered[0].grid.spacing[:2].min(), _ROUNDING_MM * 2)
    if np.linalg.norm(offsets, axis=1).max() > allowed:
        jumps = np.linalg.norm(np.diff(offsets, axis=0), axis=1)
        below, above = ordered[jumps.argmax()], ordered[jumps.argmax() + 1]
        raise DiffosegError(
            f"is shifted in its plane by about {jumps.max():.1f} mm against {below.path.name}, "
            "so the slices do not form one volume.",
            "Keep one acquisition in the folder, or resample the series and save it as NIfTI.",
            above.path,
        )


def _tolerance(step: float) -> float:
    return min(0.25 * step, max(0.1 * step, _ROUNDING_MM))


def _heights(ordered: Sequence[Slice]) -> np.ndarray:
    positions = np.array([each.position for each in ordered])
    return (positions - positions[0]) @ ordered[0].grid.normal
