"""LIDC-IDRI as downloaded: DICOM series, matched to their XML readings wherever those lie."""

import re
from collections import Counter
from pathlib import Path

from diffoseg.data.layouts.found import Found, Search
from diffoseg.data.layouts.lidc_scan import add_nodules
from diffoseg.data.layouts.lidc_xml import Reading, read_reading, series_of
from diffoseg.data.listing import full_path
from diffoseg.io import file_kind
from diffoseg.io.dicom import without_localisers
from diffoseg.io.dicom_headers import Slice, read_slice_headers
from diffoseg.utils.console import log, progress
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, some

_PATIENT = re.compile(r"LIDC-IDRI-\d+")

LAYOUT = "LIDC DICOM and XML"


def find(search: Search, xml_files: list[Path]) -> Found:
    root, listing, journal = search.path, search.listing, search.journal
    if not search.need_masks:
        log.info(
            "This is LIDC data with its XML, so each nodule that the readers outlined is a case. "
            "Nothing is searched for. For a point of your own, use `diffoseg predict --at`."
        )
    found = _nothing(root)
    scans = _Scans(xml_files, found.problems)
    for parts, names in progress(listing.items(), "Reading scans", len(listing)):
        key = "/".join(parts)
        part = journal.recall(key) if journal else None
        if part is not None:
            scans.count(part)
        else:
            part = scans.open(root.joinpath(*parts), names)
            if journal and part.items and not part.problems:
                journal.keep(key, part)
        found.items += part.items
        found.notes += part.notes
        found.problems += part.problems
        found.raters = max(found.raters, part.raters, key=len)
    if not found.items and not found.problems:
        if scans.opened:
            raise DiffosegError("no nodule in it is outlined.", "Add scans with nodules.", root)
        raise DiffosegError(
            "holds LIDC XML files, but not the DICOM series that they describe.",
            "Give a folder that holds both the scans and their XML files.",
            root,
        )
    if scans.unread:
        found.notes.append(f"Left out, having no CT reading in XML: {some(scans.unread)}.")
    return found


def _nothing(folder: Path) -> Found:
    return Found(LAYOUT, folder, [], [], lidc=True, labels=(0, 1))


class _Scans:
    """Opens one folder at a time, and numbers the scans of patients who have several."""

    def __init__(self, xml_files: list[Path], problems: list[DiffosegError]) -> None:
        self.opened: set[str] = set()
        self.unread: list[str] = []
        self._by_patient: Counter[str] = Counter()
        self._readings: dict[str, list[Path]] = {}
        for path in xml_files:
            with collect(problems):
                self._readings.setdefault(series_of(path), []).append(path)

    def count(self, part: Found) -> None:
        scans = {item.id.rpartition("_")[0]: item.patient for item in part.items}
        self._by_patient.update(scans.values())

    def open(self, folder: Path, names: list[str]) -> Found:
        part = _nothing(folder)
        series: dict[str, list[Slice]] = {}
        with collect(part.problems):
            files = [folder / name for name in names if file_kind(folder / name) == "DICOM"]
            for header in read_slice_headers(files):
                series.setdefault(header.series, []).append(header)
        for uid, slices in series.items():
            named = _PATIENT.search(str(full_path(folder)))
            patient = slices[0].patient or (named[0] if named else uid)
            if uid not in self._readings:
                self.unread.append(f"a series of {patient}")
                continue
            self._by_patient[patient] += 1
            number, before = self._by_patient[patient], len(part.items)
            with collect(part.problems):
                if uid in self.opened:
                    raise DiffosegError("is a duplicate of another series.", "Remove it.", folder)
                self.opened.add(uid)
                scan = patient if number == 1 else f"{patient}_scan-{number}"
                add_nodules(
                    part, scan, patient, self._reading(uid, part), without_localisers(slices)
                )
                if len(part.items) == before:
                    self._by_patient[patient] -= 1
        return part

    def _reading(self, uid: str, part: Found) -> Reading:
        """Of several, the one beside the scan, else the one with most outlined nodules."""
        paths = self._readings[uid]
        chosen = max(
            map(read_reading, paths),
            key=lambda each: (each.path.parent == part.folder, len(each.annotations), each.path),
        )
        if len({path.read_bytes() for path in paths}) > 1:
            part.notes.append(
                f"{some(paths)} describe one series, and {chosen.path} is used. "
                "Move it away to use another."
            )
        return chosen
