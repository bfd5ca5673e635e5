"""The scan that a row of a table names: found in folders such as LUNA16's and TCIA's, and read."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.digests import case_digest, files_digest
from diffoseg.data.listing import Listing, list_tree
from diffoseg.data.opening import open_scan
from diffoseg.data.options import DataOptions
from diffoseg.io import file_kind, split_suffix
from diffoseg.io.dicom_headers import identify, parsing, read_tags, text_of
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import identity, is_placeholder
from diffoseg.utils.problems import some

_UID = re.compile(r"\d+(\.\d+){3,}")
# LUNA16's seg-lungs-LUNA16 has a mask of the lungs under the name of each scan.
_OF_MASKS = re.compile(r"(?<![a-z])(segs?|segmentations?|masks?|labels?)(?![a-z])", re.IGNORECASE)
# A radiograph, a localiser, a report or a segmentation has fewer files than any scan.
_FEWEST_SLICES = 5
_PERSON = ("PatientID", "PatientName", "PatientSex", "PatientBirthDate")
_TAGS = (*_PERSON, "StudyDate", "SliceThickness")
_THICKEST = 10.0


class ScanPlace(NamedTuple):
    """A file or a folder, and the SeriesInstanceUID if that is what the row gave."""

    path: Path
    series: str | None = None

    def open(self, options: DataOptions) -> CaseFiles:
        series = self.series or options.series
        path = self.path if series or options.image else _only_volume(self.path)
        return open_scan(path, options.model_copy(update={"series": series}))


class ScanFinder:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._by_series = cache(self._folders_by_series)

    def find(self, name: str) -> ScanPlace:
        """`name` is a path, a file's or a folder's name at any depth, or a SeriesInstanceUID."""
        if not name:
            raise DiffosegError("names no scan.", "Give its file or its DICOM folder.")
        root = self._root if self._root.is_dir() else self._root.parent
        with suppress(OSError):
            for path in (root / name, root / name.replace("\\", "/")):
                if path.exists():
                    return ScanPlace(path)
        found = [ScanPlace(path) for path in self._named(name)]
        if not found and _UID.fullmatch(name):
            folders = self._by_series(every_file=False).get(name)
            folders = folders or self._by_series(every_file=True).get(name, [])
            found = [ScanPlace(folder, name) for folder in folders]
        if not found:
            cause = f"there is no scan {name} under {root.absolute()}."
            raise DiffosegError(cause, "Correct the path, or name the scans' folder with --scans.")
        if len(found) > 1:
            paths = some([place.path.relative_to(root) for place in found], 3)
            cause = f"there are several scans {name} under {root.absolute()}: {paths}."
            raise DiffosegError(cause, "Give one of these paths, or its folder as --scans.")
        return found[0]

    def _named(self, name: str) -> list[Path]:
        paths = self.by_name.get(name, [])
        paths = [path for path in paths if not any(path in other.parents for other in paths)]
        scans = [p for p in paths if not _OF_MASKS.search(str(p.parent.relative_to(self._root)))]
        return scans or paths

    @cached_property
    def _listing(self) -> Listing:
        return list_tree(self._root) if self._root.is_dir() else {}

    @cached_property
    def by_name(self) -> dict[str, list[Path]]:
        """Files without their suffix, and folders."""
        found = defaultdict(list)
        for parts, names in self._listing.items():
            folder = self._root.joinpath(*parts)
            if parts:
                found[folder.name].append(folder)
            for name in names:
                stem, kind = split_suffix(name)
                if kind not in (None, "DICOM", "picture"):
                    found[stem].append(folder / name)
        return dict(found)

    def _folders_by_series(self, every_file: bool) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = defaultdict(list)
        for parts, names in self._listing.items():
            folder = self._root.joinpath(*parts)
            for file in _dicom_files(folder, names):
                if folder not in (own := found[identify(file).series])[-1:]:
                    own.append(folder)
                if not every_file:
                    break
        return dict(found)


def _only_volume(path: Path) -> Path:
    """For a patient's folder, that of its one DICOM scan, if the others are such as radiographs."""
    listing = list_tree(path) if path.is_dir() else {}
    if len(listing) < 2:
        return path
    volumes = []
    for parts, names in listing.items():
        if any(split_suffix(name)[1] not in (None, "DICOM", "picture") for name in names):
            return path
        folder = path.joinpath(*parts)
        files = list(_dicom_files(folder, names))
        if len(files) >= _FEWEST_SLICES and not all(identify(file).outlines for file in files):
            volumes.append(folder)
    return volumes[0] if len(volumes) == 1 else path


def _dicom_files(folder: Path, names: list[str]) -> Iterator[Path]:
    return (file for file in map(folder.joinpath, names) if file_kind(file) == "DICOM")


class ScanHeader(NamedTuple):
    """What DICOM says of a scan. A text is empty where it is missing, or a placeholder."""

    patient: str = ""
    name: str = ""
    sex: str = ""
    birth: str = ""
    day: date | None = None
    thickness: float | None = None


def header_of(scan: Case) -> ScanHeader | None:
    """None for a scan that is not DICOM."""
    series = scan.geometry.grid and scan.geometry.grid.series
    if not series:
        return None
    with parsing(series.files[0]):
        tags = read_tags(series.files[0])
        *person, day, thickness = (text_of(tags, name) for name in _TAGS)
    patient, name, sex, birth = ("" if is_placeholder(text) else text for text in person)
    header = ScanHeader(patient, identity(name), sex if sex in ("F", "M") else "", birth)
    with suppress(ValueError):
        # Old scanners write 2020.03.04.
        header = header._replace(day=date.fromisoformat(re.sub(r"[-/.]", "", day)))
    with suppress(ValueError):
        # A case's slices need not be those of its files.
        if scan.geometry.axes[0] == 2 and 0 < float(thickness) <= _THICKEST:
            return header._replace(thickness=float(thickness))
    return header


def scan_digest(scan: Case) -> str:
    """A DICOM series' bytes are quicker to read than its pixels are to decode."""
    series = scan.geometry.grid and scan.geometry.grid.series
    return files_digest(dict.fromkeys(series.files)) if series else case_digest(scan)
