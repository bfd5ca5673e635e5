"""Whose a DICOM file is and which series it belongs to, from the start of its header."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydicom.filereader import read_partial
from pydicom.tag import BaseTag, Tag

from diffoseg.io.dicom_headers import parsing, text_of
from diffoseg.utils.errors import DiffosegError

_OUTLINES = {
    "1.2.840.10008.5.1.4.1.1.481.3": "RTSTRUCT",
    "1.2.840.10008.5.1.4.1.1.66.4": "SEG",
    "1.2.840.10008.5.1.4.1.1.66.7": "SEG",
}
_TEXTS = (
    *("PatientID", "PatientName", "StudyDate", "SeriesInstanceUID", "SeriesNumber"),
    *("FrameOfReferenceUID", "SOPInstanceUID", "SeriesDescription", "InstanceNumber"),
)
_TAGS: list[BaseTag | int] = [Tag(name) for name in ("SOPClassUID", "Modality", *_TEXTS)]
_LAST = int(max(_TAGS))


class DicomIdentity(NamedTuple):
    """Each field is empty where the file does not give it.

    Attributes:
        outlines: "RTSTRUCT" or "SEG", if it is one.
        patient, patient_name, date: The PatientID, PatientName and StudyDate.
        series, instance: The SeriesInstanceUID and the SOPInstanceUID.
    """

    outlines: str = ""
    patient: str = ""
    patient_name: str = ""
    date: str = ""
    series: str = ""
    series_number: str = ""
    frame_of_reference: str = ""
    instance: str = ""
    description: str = ""
    instance_number: str = ""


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
