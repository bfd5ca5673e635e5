"""LIDC-IDRI as downloaded: DICOM series, and their readers' outlines in XML."""

from pathlib import Path

from diffoseg.data.dataset import Dataset
from diffoseg.data.layouts.discovery import Search
from diffoseg.data.layouts.lidc_dicom.readings import is_lidc_xml
from diffoseg.io import file_kind

ORDER = 30


def find(search: Search) -> Dataset | None:
    if not (files := xml_files(search)):
        return None
    from diffoseg.data.layouts.lidc_dicom.scans import open_scans

    return open_scans(search, files)


def xml_files(search: Search) -> list[Path]:
    """None where scans are wanted whole, as a series' own folder is to predict on."""
    top = (search.path / name for name in search.listing.get((), ()))
    is_series = not search.need_masks and any(file_kind(file) == "DICOM" for file in top)
    if search.whole_scans or is_series or search.path.is_file():
        return []
    return [file for file in search.files((".xml",)) if is_lidc_xml(file)]
