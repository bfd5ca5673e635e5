"""DICOM series, ordered by position along the slice normal and never by name or number."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from diffoseg.data.geometry import Grid
from diffoseg.data.io import file_kind
from diffoseg.data.io.itk import header_grid, read_header, read_itk
from diffoseg.data.io.raster import Raster, check_size
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all

_SAME_POSITION_MM = 1e-3
# Positions are stored as rounded text, so steps differ a little even in a perfect series.
_STEP_TOLERANCE = 0.05
_TAGS = {
    "series": "0020|000e",
    "series_number": "0020|0011",
    "description": "0008|103e",
    "patient": "0010|0020",
    "uid": "0008|0018",
}


@dataclass(frozen=True, slots=True)
class Slice:
    """One DICOM file's header."""

    path: Path
    grid: Grid
    number: float
    thickness: float
    series: str
    series_number: str
    description: str
    patient: str
    uid: str

    @property
    def position(self) -> np.ndarray:
        return self.grid.affine[:3, 3]


def read_slice_header(path: Path) -> Slice:
    reader = read_header(path, "DICOM")

    def text(tag: str) -> str:
        return reader.GetMetaData(tag).strip(" \0") if reader.HasMetaDataKey(tag) else ""

    def number(tag: str) -> float:
        try:
            return float(text(tag))
        except ValueError:
            return 0.0

    grid = header_grid(reader, path)
    return Slice(
        path,
        replace(grid, physical=grid.physical or bool(text("0028|0030"))),
        number=number("0020|0013"),
        thickness=number("0018|0050"),
        **{name: text(tag) for name, tag in _TAGS.items()},
    )


def read_slice_headers(files: Sequence[Path]) -> list[Slice]:
    slices: list[Slice] = []
    problems: list[DiffosegError] = []
    for file in files:
        with collect(problems):
            slices.append(read_slice_header(file))
    raise_all(problems)
    return slices


def choose_series(slices: Sequence[Slice], wanted: str | None) -> list[Slice]:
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


def order_slices(slices: Sequence[Slice], *, drop_repeats: bool = False) -> list[Slice]:
    """Sort one series along its normal, and check that it is one evenly spaced volume.

    Args:
        drop_repeats: Of two slices at one position keep the lower InstanceNumber, as LIDC needs.
            Otherwise only second copies of one slice are dropped.
    """
    first, folder = slices[0].grid, slices[0].path.parent
    for each in slices[1:]:
        same_plane = np.allclose(each.grid.affine[:3, :2], first.affine[:3, :2], atol=1e-3)
        if each.grid.shape != first.shape or first.shape[2] > 1 or not same_plane:
            raise DiffosegError(
                f"does not stack on {slices[0].path.name}: size, spacing or direction differ.",
                "Move localisers and other volumes out of the series' folder.",
                each.path,
            )
    normal = np.cross(first.affine[:3, 0], first.affine[:3, 1])
    normal /= np.linalg.norm(normal)
    ordered: list[Slice] = []
    for each in sorted(slices, key=lambda s: (round(s.position @ normal, 3), s.number)):
        if not ordered or (each.position - ordered[-1].position) @ normal > _SAME_POSITION_MM:
            ordered.append(each)
        elif not drop_repeats and each.uid != ordered[-1].uid:
            raise DiffosegError(
                f"lies at the same position as {ordered[-1].path.name}.",
                "Keep one phase, echo or time point in the folder.",
                each.path,
            )
    _check_steps(ordered, normal, folder)
    return ordered


def _check_steps(ordered: Sequence[Slice], normal: np.ndarray, folder: Path) -> None:
    steps = np.diff([each.position @ normal for each in ordered])
    if len(steps) < 2:
        return
    usual = np.sort(steps)[(len(steps) - 1) // 2]
    odd = [
        f"{step:g} mm from {below.path.name} to {above.path.name}"
        for step, (below, above) in zip(steps, pairwise(ordered), strict=True)
        if abs(step - usual) > _STEP_TOLERANCE * usual
    ]
    if odd:
        raise DiffosegError(
            f"slices are missing or unevenly spaced: the usual step is {usual:g} mm, but it is "
            f"{odd[0]}" + (f", and {len(odd) - 1} more steps differ." if odd[1:] else "."),
            "Copy the missing slices, or resample the series and save it as NIfTI.",
            folder,
        )


def series_grid(ordered: Sequence[Slice]) -> Grid:
    first = ordered[0].grid
    if len(ordered) == 1:
        return first
    affine = first.affine.copy()
    affine[:3, 2] = (ordered[-1].position - ordered[0].position) / (len(ordered) - 1)
    return Grid((*first.shape[:2], len(ordered)), affine)


def read_slices(files: Sequence[Path], grid: Grid) -> Raster:
    """Stack `files`, which are in order and fill `grid`."""
    check_size(grid.shape, files[0].parent)
    rasters: list[Raster] = []
    problems: list[DiffosegError] = []
    for file in files:
        with collect(problems):
            raster = read_itk(file, "DICOM")
            if raster.values.dtype == np.float64:  # Only from rescaling 16-bit values.
                raster = replace(raster, values=raster.values.astype(np.float32))
            rasters.append(raster)
    raise_all(problems)
    volume = np.concatenate([raster.values.transpose(0, 3, 2, 1) for raster in rasters], axis=1)
    return Raster(volume.transpose(0, 3, 2, 1), grid, colour=rasters[0].colour)


def read_dicom(path: Path, series: str | None) -> Raster:
    """One file, or a series' folder."""
    if not path.is_dir():
        return read_series([path], series)
    visible = (p for p in sorted(path.iterdir()) if p.name[0] != "." and p.name != "DICOMDIR")
    if not (files := [file for file in visible if file_kind(file) == "DICOM"]):
        fix = "Name an image file or a series' folder."
        raise DiffosegError("is a folder with no DICOM files.", fix, path)
    return read_series(files, series)


def read_series(files: Sequence[Path], wanted: str | None = None) -> Raster:
    ordered = order_slices(choose_series(read_slice_headers(files), wanted))
    return read_slices([each.path for each in ordered], series_grid(ordered))
