"""A folder tree's DICOM files, sorted by their headers into scans and files of outlines."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from diffoseg.data.listing import Place
from diffoseg.io.regions import Contents
from diffoseg.io.structures import contents_of, identify_dicom
from diffoseg.utils.names import may_be_same, patient_key
from diffoseg.utils.problems import collect

if TYPE_CHECKING:
    from diffoseg.io.dicom_headers import DicomIdentity


@dataclass(eq=False)
class Scan:
    """One copy of a series, with its first `header`, and its files by InstanceNumber."""

    place: Place
    header: "DicomIdentity"
    files: list[Path]
    instance_uids: set[str] = field(default_factory=set)
    by_number: dict[str, Path] = field(default_factory=dict)

    @property
    def patient(self) -> str:
        return patient_key(self.header.patient)

    def middle_slice(self) -> tuple[str, int] | None:
        """Its position and a hash of its pixels. UIDs do not tell copies: systems renew them."""
        from diffoseg.io.dicom_headers import parsing, read_whole, text_of

        path = self.by_number[sorted(self.by_number)[len(self.by_number) // 2]]
        with collect([]), parsing(path):
            content = read_whole(path)
            return text_of(content, "ImagePositionPatient"), hash(content.PixelData)
        return None


@dataclass(eq=False)
class Outlines:
    """An RTSTRUCT or a SEG. `contents` is empty if it is damaged, which is reported later."""

    place: Place
    path: Path
    header: "DicomIdentity"
    contents: Contents = field(default_factory=Contents)

    @property
    def patient(self) -> str:
        return patient_key(self.header.patient)


def sort_files(files: Mapping[Place, Sequence[Path]]) -> tuple[list[Scan], list[Outlines]]:
    """Plans, doses, reports and localisers are neither."""
    scans: list[Scan] = []
    outlines: list[Outlines] = []
    for place, paths in files.items():
        headers = {path: identify_dicom(path) for path in paths}
        scans += _scans_in(place, {p: h for p, h in headers.items() if not h.outlines})
        outlines += [Outlines(place, p, h) for p, h in headers.items() if h.outlines]
    if outlines and not all(scan.place for scan in scans):
        from diffoseg.io.dicom_headers import is_scan

        # Beside outlines, a plan or a dose is in its place.
        scans = [scan for scan in scans if scan.place or any(map(is_scan, scan.files))]
    for each in outlines:
        with collect([]):
            each.contents = contents_of(each.path) or each.contents
    return _joined(scans), outlines


def _scans_in(place: Place, headers: Mapping[Path, "DicomIdentity"]) -> list[Scan]:
    from diffoseg.io.dicom_headers import is_scan

    series: dict[tuple[str, str], Scan] = {}
    for path, header in headers.items():
        scan = series.setdefault((header.series, header.patient), Scan(place, header, []))
        scan.files.append(path)
        scan.instance_uids.add(header.instance)
        scan.by_number[header.instance_number] = path
    scans = [scan for scan in series.values() if any(map(is_scan, scan.files))]
    whole = [scan for scan in scans if scan.header.series]
    if not whole:
        # At the top, a plan or a dose alone must get the reader's message.
        return scans if place or scans else list(series.values())
    # A damaged file may be a slice of any of them, and must be reported.
    for damaged in (scan for scan in scans if not scan.header.series):
        for scan in whole:
            scan.files += damaged.files if may_be_same(scan.patient, damaged.patient) else ()
    return whole


def _joined(scans: Iterable[Scan]) -> list[Scan]:
    """Some exports deal one series out over several folders."""
    series: dict[tuple[str, str], list[Scan]] = defaultdict(list)
    joined = []
    for scan in scans:
        earlier = series[scan.header.series, scan.header.patient]
        if (
            scan.header.series
            and earlier
            and earlier[-1].by_number.keys().isdisjoint(scan.by_number)
        ):
            earlier[-1].files += scan.files
            earlier[-1].instance_uids |= scan.instance_uids
            earlier[-1].by_number |= scan.by_number
        else:
            earlier.append(scan)
            joined.append(scan)
    return joined


def shared_place(places: Sequence[Place]) -> Place:
    """The deepest folder that holds them all."""
    shared = places[0]
    for place in places:
        while place[: len(shared)] != shared:
            shared = shared[:-1]
    return shared
