"""What a DICOM file holds, whose it is, and where each of its slices lies."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
from pydicom.filereader import read_partial
from pydicom.tag import BaseTag, Tag
from pydicom.uid import UID, ExplicitVRBigEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian

from diffoseg.io.formats.itk import read_itk_grid
from diffoseg.io.geometry import Grid
from diffoseg.io.raster import check_size, checked_affine, decoding
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all

# These have pixels, and yet are not what the scanner saw.
_DERIVED = ("SEG", "RTDOSE")
_SECONDARY_CAPTURE = "1.2.840.10008.5.1.4.1.1.7"
_UNDEFINED_LENGTH = 0xFFFFFFFF
# By whether value representations are implicit, and bytes little endian.
_SYNTAXES: dict[Any, UID] = {
    (True, True): ImplicitVRLittleEndian,
    (False, True): ExplicitVRLittleEndian,
    (False, False): ExplicitVRBigEndian,
}
_OUTLINES = {
    "1.2.840.10008.5.1.4.1.1.481.3": "RTSTRUCT",
    "1.2.840.10008.5.1.4.1.1.66.4": "SEG",
    "1.2.840.10008.5.1.4.1.1.66.7": "SEG",
}
_TEXTS = (
    *("PatientID", "StudyDate", "SeriesInstanceUID", "SeriesNumber"),
    *("FrameOfReferenceUID", "SOPInstanceUID", "SeriesDescription", "InstanceNumber"),
)
_TAGS: list[BaseTag | int] = [Tag(name) for name in ("SOPClassUID", "Modality", *_TEXTS)]
_LAST = int(max(_TAGS))


class DicomIdentity(NamedTuple):
    """Each field is empty where the file does not give it.

    Attributes:
        outlines: "RTSTRUCT" or "SEG", if it is one.
        patient, date: The PatientID and the StudyDate.
        series, instance: The SeriesInstanceUID and the SOPInstanceUID.
    """

    outlines: str = ""
    patient: str = ""
    date: str = ""
    series: str = ""
    series_number: str = ""
    frame_of_reference: str = ""
    instance: str = ""
    description: str = ""
    instance_number: str = ""

    def is_series(self, wanted: str | None) -> bool:
        """Whether `wanted` is its series' UID or number."""
        return wanted in (self.series, self.series_number)


@dataclass(frozen=True, slots=True)
class Slice:
    """One file, or one frame of an enhanced multi-frame file.

    Attributes:
        aside: It is a localiser, or has no position, as a screen capture has not.
        captured: It is a secondary capture, such as a dose report or a saved screen.
        tabled: A Modality LUT gives its values, which ITK would ignore.
        rescale: The slope and intercept, where ITK would not give the right values.
    """

    path: Path
    grid: Grid
    number: float
    thickness: float
    header: DicomIdentity
    aside: bool = False
    captured: bool = False
    tabled: bool = False
    frame: int = 0
    rescale: tuple[float, float] | None = None

    @property
    def position(self) -> np.ndarray:
        return self.grid.affine[:3, 3]


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    # pydicom warns of every departure from the standard, and archives are full of harmless ones.
    with decoding(path, "DICOM"), warnings.catch_warnings(action="ignore"):
        yield


def read_tags(path: Path) -> Any:
    return pydicom.dcmread(path, stop_before_pixels=True, force=True)


def read_whole(path: Path) -> Any:
    """pydicom takes a file that was cut short for one that holds less."""
    content = pydicom.dcmread(path, force=True)
    for element in content.elements():
        length = getattr(element, "length", _UNDEFINED_LENGTH)
        if length != _UNDEFINED_LENGTH and len(element.value or b"") < length:
            raise EOFError("it ends early")
    if not content.file_meta.get("TransferSyntaxUID"):  # XiO and Monaco write no file header.
        content.file_meta.TransferSyntaxUID = _SYNTAXES[content.original_encoding]
    return content


def is_scan(path: Path) -> bool:
    """False for a plan, a report or a localiser. A damaged file is reported when it is read."""
    with suppress(DiffosegError), parsing(path):
        header = read_tags(path)
        return _is_image(header) and "LOCALIZER" not in text_of(header, "ImageType")
    return True


def read_slice_headers(files: Sequence[Path]) -> list[Slice]:
    slices: list[Slice] = []
    problems: list[DiffosegError] = []
    for file in files:
        with collect(problems):
            slices += read_slice_header(file, only_scans=True)
    raise_all(problems)
    return slices


def read_slice_header(path: Path, *, only_scans: bool) -> list[Slice]:
    with parsing(path):
        header = read_tags(path)
        if not _is_image(header) and (only_scans or "Rows" not in header):
            return []
        if "Rows" not in header:
            raise ValueError("it has no image")
        frames = header.get("PerFrameFunctionalGroupsSequence") or [None]
        check_size((header.Columns, header.Rows, len(frames)), path)
        groups = [FrameGroups(header, frame) for frame in frames]
        grids = [each.grid(path) for each in groups]
        placed = [grid for grid in grids if grid is not None]
        whole = len(placed) == (_number(header, "NumberOfFrames") or 1)
        first = Slice(
            path,
            placed[0] if whole else _itk_grid(header, path),
            number=_number(header, "InstanceNumber"),
            thickness=_number(groups[0].of("PixelMeasures"), "SliceThickness"),
            header=DicomIdentity("", *(text_of(header, name) for name in _TEXTS)),
            aside=not whole or "LOCALIZER" in text_of(header, "ImageType"),
            captured=text_of(header, "SOPClassUID").startswith(_SECONDARY_CAPTURE)
            or "SCREEN SAVE" in text_of(header, "ImageType"),
            tabled=bool(header.get("ModalityLUTSequence")),
        )
        # ITK inverts MONOCHROME1, which ruins Hounsfield units, and rescales all frames alike.
        photometric = text_of(header, "PhotometricInterpretation")
        is_enhanced = frames[0] is not None and photometric.startswith("MONOCHROME")
        if not (whole and (is_enhanced or photometric == "MONOCHROME1")):
            return [first if len(grids) == 1 else replace(first, grid=_itk_grid(header, path))]
        if not is_enhanced:
            return [replace(first, rescale=groups[0].rescale())]
        return [
            replace(first, grid=grid, number=k, frame=k, rescale=g.rescale())
            for k, (grid, g) in enumerate(zip(placed, groups, strict=True))
        ]


class FrameGroups:
    """A frame's attributes: its own, those shared by all frames, or the file's."""

    def __init__(self, header: Any, frame: Any) -> None:
        self._header = header
        self._places = [frame or {}, *(header.get("SharedFunctionalGroupsSequence") or ())]

    def of(self, group: str) -> Any:
        found = (place.get(f"{group}Sequence") for place in self._places)
        return next((items[0] for items in found if items), self._header)

    def rescale(self) -> tuple[float, float]:
        values = self.of("PixelValueTransformation")
        return _number(values, "RescaleSlope") or 1, _number(values, "RescaleIntercept")

    def grid(self, path: Path) -> Grid | None:
        measures = self.of("PixelMeasures")
        position = numbers_of(self.of("PlanePosition"), "ImagePositionPatient")
        cosines = numbers_of(self.of("PlaneOrientation"), "ImageOrientationPatient")
        if len(position) != 3 or len(cosines) != 6 or not any(cosines):
            return None
        if not measures.get("PixelSpacing"):
            return None
        if (spacing := _pixel_spacing(measures, "PixelSpacing")) is None:
            cause = f"has no usable PixelSpacing ({measures.PixelSpacing}), so sizes are unknown."
            raise DiffosegError(cause, "Export it again with its geometry.", path)
        axes = np.reshape(cosines, (2, 3))
        axes = np.vstack([axes, np.cross(*axes)])
        lengths = np.linalg.norm(axes, axis=1, keepdims=True)
        step = abs(_number(measures, "SpacingBetweenSlices")) or 1
        affine = np.eye(4)
        affine[:3, :3] = (axes / lengths).T * [*spacing, step]
        affine[:3, 3] = position
        return Grid((self._header.Columns, self._header.Rows, 1), checked_affine(affine, path))


def _pixel_spacing(header: Any, name: str) -> tuple[float, ...] | None:
    """Along a row, then along a column."""
    spacing = numbers_of(header, name)
    return spacing[::-1] if len(spacing) == 2 and min(spacing) > 0 else None


def _is_image(header: Any) -> bool:
    if "Rows" in header:
        return text_of(header, "Modality") not in _DERIVED
    # A slice that was cut short has no rows either, and must not be passed over.
    kind = UID(header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID") or "")
    return not len(header) or not kind.is_valid or "Image" in kind.name


def _itk_grid(header: Any, path: Path) -> Grid:
    """Radiographs and their like keep their pixel size in tags of their own, which ITK knows."""
    spacings = (_pixel_spacing(header, name) for name in ("PixelSpacing", "ImagerPixelSpacing"))
    spacing = next(filter(None, spacings), None)
    with suppress(DiffosegError):
        if spacing or not header.get("PixelSpacing"):
            grid = read_itk_grid(path, "DICOM")
            return replace(grid, physical=grid.physical or bool(header.get("PixelSpacing")))
    # ITK refuses a spacing of 0. Whether the file is sound shows when its pixels are read.
    frames = int(_number(header, "NumberOfFrames")) or 1
    affine = np.diag([*(spacing or (1.0, 1.0)), 1.0, 1.0])
    return Grid((header.Columns, header.Rows, frames), affine, physical=spacing is not None)


def text_of(header: Any, name: str) -> str:
    value = header.get(name)
    return "" if value is None else str(value).strip(" \0")


def numbers_of(header: Any, name: str) -> tuple[float, ...]:
    """Nothing where the tag is absent, or an anonymiser has put a word in it."""
    try:
        values = np.array(header.get(name), float).ravel()
    except (TypeError, ValueError):
        return ()
    return tuple(values.tolist()) if np.isfinite(values).all() else ()


def _number(header: Any, name: str) -> float:
    return next(iter(numbers_of(header, name)), 0.0)


def identify(path: Path) -> DicomIdentity:
    """A damaged file has no identity, and is reported when it is read."""
    with suppress(DiffosegError), parsing(path), path.open("rb") as file:
        start = read_partial(
            file, lambda tag, *_: int(tag) > _LAST, force=True, specific_tags=_TAGS
        )
        kind = start.file_meta.get("MediaStorageSOPClassUID") or start.get("SOPClassUID")
        modality = text_of(start, "Modality")
        outlines = _OUTLINES.get(kind) or (modality if modality in _OUTLINES.values() else "")
        return DicomIdentity(outlines, *(text_of(start, name) for name in _TEXTS))
    return DicomIdentity()
