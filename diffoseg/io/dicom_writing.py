"""Structures as an RTSTRUCT or a SEG on their source series, marked as an algorithm's."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydicom.config import RAISE
from pydicom.datadict import dictionary_has_tag, dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.tag import BaseTag, Tag
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage, generate_uid
from pydicom.valuerep import DA, TM, validate_value

from diffoseg import __version__
from diffoseg.io.contours import trace
from diffoseg.io.dicom_headers import numbers_of, parsing, read_tags
from diffoseg.io.geometry import Geometry, Grid
from diffoseg.io.model_made import DESCRIPTION, LABEL, MAKER, TITLE, signed
from diffoseg.io.regions import Region, Structures, Style
from diffoseg.io.seg import LAB_ORIGIN, LAB_STEPS
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import atomic

Styles = Mapping[str, Style]

_LONGEST_NAME = 64
# The standard wants these present, if only empty, and anonymisers often remove them.
_PATIENT_AND_STUDY = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime"),
    *("StudyID", "AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
_IF_PRESENT = ("IssuerOfPatientID", "StudyDescription")
_SHARED_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


class DicomSource:
    """The headers of a case's series. Reading them once serves every file of the case."""

    def __init__(self, geometry: Geometry, shape: Sequence[int], path: Path) -> None:
        grid = geometry.grid
        if grid is None or grid.series is None:
            raise DiffosegError(
                "is not a DICOM series with positions, which a SEG or an RTSTRUCT must refer to.",
                "Give the DICOM series, or choose --format nifti or --format slicer.",
                path,
            )
        self._geometry, self._shape, self._grid, self._series = geometry, shape, grid, grid.series
        self._headers = {file: _header(file) for file in dict.fromkeys(grid.series.files)}
        first = self._headers[grid.series.files[0]]
        for header in self._headers.values():
            # Some anonymisers draw new ones for every file.
            header.update({first[name].tag: first[name] for name in _SHARED_UIDS})
            _mend_spacing(header, grid)
        shown = np.array(grid.series.shown or range(grid.shape[2]))
        offsets = grid.series.positions - grid.affine[:3, 3]
        heights = np.linalg.solve(grid.affine[:3, :3], offsets.T)[2]
        # For each real slice, the nearest of the grid's slices that show it.
        self._showing = {
            real: int(own[np.abs(own - height).argmin()])
            for real, height in enumerate(heights)
            if len(own := np.flatnonzero(shown == real))
        }

    def write(
        self, path: Path, format: str, structures: Structures, title: str, styles: Styles
    ) -> None:
        for name in structures:
            if len(name) > _LONGEST_NAME or "\\" in name:
                raise DiffosegError(
                    f"DICOM cannot hold the name {name!r}: it takes {_LONGEST_NAME} characters, "
                    "and no \\.",
                    "Shorten it with data.rename, or choose another --format.",
                )
        build = self._seg if format == "seg" else self._rtstruct
        with warnings.catch_warnings(action="ignore"):  # The source's own faults are copied.
            content = build(structures, f"{TITLE} {title}"[:_LONGEST_NAME], styles)
            with atomic(path) as scratch:
                content.save_as(scratch, enforce_file_format=True)

    def _seg(self, structures: Structures, title: str, styles: Styles) -> Dataset:
        import highdicom as hd
        from pydicom.sr.codedict import codes
        from pydicom.sr.coding import Code
        from skimage.color import rgb2lab

        series, marked = self._series, [dict(self._planes(each)) for each in structures.values()]
        if len(self._headers) < len(series.files):
            sources, places = list(self._headers.values()), dict(enumerate(series.frames))
        else:
            used = sorted({real for planes in marked for real in planes}) or [0]
            sources = [self._headers[series.files[real]] for real in used]
            places = {real: place for place, real in enumerate(used)}
        # Each segment's frames lie together in memory, so empty stretches take none.
        pixels = np.zeros((len(marked), len(places), *self._grid.shape[1::-1]), np.uint8)
        for segment, planes in zip(pixels, marked, strict=True):
            for real, (plane, (columns, rows)) in planes.items():
                segment[places[real], rows, columns] = plane.T
        algorithm = hd.AlgorithmIdentificationSequence(
            MAKER, codes.cid7162.ArtificialIntelligence, __version__
        )

        def described(number: int, name: str) -> hd.seg.SegmentDescription:
            category, kind = [Code(*own) for own in styles[name].codes] or [codes.SCT.Tissue] * 2
            segment = hd.seg.SegmentDescription(
                number, name, category, kind, "AUTOMATIC", algorithm
            )
            stored = (rgb2lab(np.divide(styles[name].colour, 255)) - LAB_ORIGIN) / LAB_STEPS
            segment.RecommendedDisplayCIELabValue = [round(part) for part in stored.tolist()]
            return segment

        try:
            _blank_invalid(sources[0])
            return hd.seg.Segmentation(
                sources,
                np.moveaxis(pixels, 0, -1),
                "BINARY",
                [described(number, name) for number, name in enumerate(structures, 1)],
                series_instance_uid=generate_uid(),
                series_number=900,
                sop_instance_uid=generate_uid(),
                instance_number=1,
                manufacturer=MAKER,
                manufacturer_model_name=MAKER,
                software_versions=__version__,
                device_serial_number="0",
                omit_empty_frames=bool(pixels.any()),
                content_label=LABEL,
                content_description=DESCRIPTION,
                series_description=title,
                specific_character_set="ISO_IR 192",
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause, file = f"cannot be the source of a SEG ({error}).", str(sources[0].filename)
            raise DiffosegError(cause, "Choose another --format.", file) from error

    def _rtstruct(self, structures: Structures, title: str, styles: Styles) -> Dataset:
        first, now = next(iter(self._headers.values())), datetime.now()
        _blank_invalid(first)
        images = [self._reference(real) for real in range(len(self._series.files))]
        series = _item(SeriesInstanceUID=first.SeriesInstanceUID, ContourImageSequence=images)
        study = _item(
            ReferencedSOPClassUID=_STUDY_CLASS,
            ReferencedSOPInstanceUID=first.StudyInstanceUID,
            RTReferencedSeriesSequence=[series],
        )
        frame = first.FrameOfReferenceUID
        copied = [name for name in (*_PATIENT_AND_STUDY, *_IF_PRESENT) if name in first]
        content = _item(
            SpecificCharacterSet="ISO_IR 192",
            **{name: str(first.get(name) or "") for name in copied},
            SOPClassUID=RTStructureSetStorage,
            SOPInstanceUID=generate_uid(),
            StudyInstanceUID=first.StudyInstanceUID,
            SeriesInstanceUID=generate_uid(),
            FrameOfReferenceUID=frame,
            Modality="RTSTRUCT",
            SeriesNumber=900,
            InstanceNumber=1,
            SeriesDescription=title,
            OperatorsName="",
            Manufacturer=MAKER,
            ManufacturerModelName=MAKER,
            SoftwareVersions=__version__,
            StructureSetLabel=LABEL,
            StructureSetName=title,
            StructureSetDescription=DESCRIPTION,
            StructureSetDate=f"{now:%Y%m%d}",
            StructureSetTime=f"{now:%H%M%S}",
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[
                _item(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])
            ],
            StructureSetROISequence=[],
            ROIContourSequence=[],
            RTROIObservationsSequence=[],
        )
        for number, (name, region) in enumerate(structures.items(), 1):
            content.StructureSetROISequence.append(
                _item(
                    ROINumber=number,
                    ReferencedFrameOfReferenceUID=frame,
                    ROIName=name,
                    ROIDescription=DESCRIPTION,
                    ROIGenerationAlgorithm="AUTOMATIC",
                    ROIGenerationDescription=DESCRIPTION,
                )
            )
            drawn = _item(ReferencedROINumber=number, ROIDisplayColor=list(styles[name].colour))
            if contours := list(self._contours(region)):
                drawn.ContourSequence = contours
            content.ROIContourSequence.append(drawn)
            content.RTROIObservationsSequence.append(
                _item(
                    ObservationNumber=number,
                    ReferencedROINumber=number,
                    RTROIInterpretedType=styles[name].kind,
                    ROIInterpreter="",
                )
            )
        content.file_meta = FileMetaDataset()
        # In the explicit syntax, a contour could hold only some 2,000 points.
        content.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
        return content

    def _planes(self, region: Region) -> Iterator[tuple[int, tuple[np.ndarray, Sequence[slice]]]]:
        """Each real slice that is marked, with its (column, row) pixels and their box."""
        values, (*box, depth) = region.to_file(self._geometry, self._shape)
        for real, at in self._showing.items() if values.size else ():
            if depth.start <= at < depth.stop and (plane := values[..., at - depth.start]).any():
                yield real, (plane, box)

    def _contours(self, region: Region) -> Iterator[Dataset]:
        axes = self._grid.affine[:3, :2].T
        normal, pixel = self._grid.normal, self._grid.spacing[:2].min()
        for real, (plane, box) in self._planes(region):
            for polygon in trace(plane):
                corners = polygon + np.array([side.start for side in box])
                placed = signed(corners @ axes + self._series.positions[real], normal, pixel)
                contour = _item(
                    ContourImageSequence=[self._reference(real)],
                    ContourGeometricType="CLOSED_PLANAR",
                    NumberOfContourPoints=len(placed),
                )
                text = "\\".join(f"{number:.8g}" for number in placed.round(6).ravel()).encode()
                text, tag = text + b" " * (len(text) % 2), Tag("ContourData")
                contour[tag] = RawDataElement(tag, "DS", len(text), text, 0, True, True)
                # Or pydicom would parse every number, only to print it again.
                contour.set_original_encoding(True, True, contour._character_set)
                yield contour

    def _reference(self, real: int) -> Dataset:
        header = self._headers[self._series.files[real]]
        item = _item(
            ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID
        )
        if "PerFrameFunctionalGroupsSequence" in header:
            item.ReferencedFrameNumber = self._series.frames[real] + 1
        return item


def _header(file: Path) -> Dataset:
    with parsing(file):
        header = read_tags(file)
        for name in _PATIENT_AND_STUDY:
            setattr(header, name, header.get(name) or "")
    for name in (*_SHARED_UIDS, "SOPInstanceUID", "SOPClassUID"):
        if not header.get(name):
            cause = f"has no {name}, so a SEG or an RTSTRUCT cannot refer to it."
            raise DiffosegError(cause, "Choose --format nifti or --format slicer.", file)
    return header


def _mend_spacing(header: Dataset, grid: Grid) -> None:
    """A SEG repeats these tags, and viewers size its voxels by them."""
    step = f"{grid.spacing[2]:.6g}"
    if min(numbers_of(header, "SliceThickness"), default=0) <= 0:
        header.add_new("SliceThickness", "DS", step)
    if grid.series and grid.series.shown:
        header.pop("SpacingBetweenSlices", None)
    elif grid.shape[2] > 1 or min(numbers_of(header, "SpacingBetweenSlices"), default=1) <= 0:
        header.add_new("SpacingBetweenSlices", "DS", step)


def _blank_invalid(header: Dataset) -> None:
    """Anonymisers leave words in dates and numbers. Names and identifiers stay as they are."""
    for tag in list(header.keys()):
        if dictionary_has_tag(tag) and not _is_valid(header, tag):
            header.add_new(tag, dictionary_VR(tag), None)


def _is_valid(header: Dataset, tag: BaseTag) -> bool:
    kind = dictionary_VR(tag)
    if kind not in ("DA", "TM", "AS", "DS", "IS") and tag != Tag("PatientSex"):
        return True
    try:
        element = header[tag]
        for value in [element.value] if element.VM == 1 else element.value or ():
            if kind == "CS":
                return value in ("M", "F", "O")
            if kind in ("DS", "IS"):
                float(value)
            else:
                validate_value(kind, str(value), RAISE)
                {"DA": DA, "TM": TM, "AS": str}[kind](str(value))
    except (TypeError, ValueError):
        return False
    return True


def _item(**values: Any) -> Dataset:
    item = Dataset()
    for keyword, value in values.items():
        setattr(item, keyword, value)
    return item
