"""LIDC-IDRI as downloaded: DICOM series and XML readings, as a case per nodule."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from diffoseg.console import progress
from diffoseg.data.assembling import Source, assemble
from diffoseg.data.case import Case
from diffoseg.data.formats import dicom, file_kind
from diffoseg.data.formats.raster import Raster
from diffoseg.data.geometry import Grid
from diffoseg.data.layouts.found import Found, Item, case_id
from diffoseg.data.layouts.lidc_nodules import Placed, group_annotations
from diffoseg.data.layouts.lidc_xml import Annotation, Reading, read_reading
from diffoseg.data.listing import Listing
from diffoseg.data.options import DataOptions
from diffoseg.data.problems import collect, some
from diffoseg.errors import DiffosegError

_CROP = 128
_MARGIN_SLICES = 2
_USUAL_SESSIONS = 4


@dataclass(frozen=True)
class _Nodule:
    """A block of a scan: its files, its first (slice, row, column) in the scan, and its grid."""

    files: tuple[Path, ...]
    plane: tuple[int, ...]
    start: tuple[int, ...]
    grid: Grid
    xml: Path
    sessions: int
    members: tuple[Placed, ...]


def find(root: Path, listing: Listing, xml_files: list[Path]) -> Found:
    found = Found("LIDC DICOM and XML", root, [], [], lidc=True, labels=(0, 1))
    readings: dict[str, list[Reading]] = {}
    for path in progress(xml_files, "Reading outlines"):
        with collect(found.problems):
            reading = read_reading(path)
            readings.setdefault(reading.series, []).append(reading)
    scans: Counter[str] = Counter()
    matched: set[str] = set()
    unread: list[str] = []
    sessions = 0
    for parts, names in progress(listing.items(), "Reading scans", len(listing)):
        folder = root.joinpath(*parts)
        with collect(found.problems):
            files = [folder / name for name in names if file_kind(folder / name) == "DICOM"]
            series: dict[str, list[dicom.Slice]] = {}
            for header in dicom.read_slice_headers(files):
                series.setdefault(header.series, []).append(header)
            for uid, slices in series.items():
                if uid not in readings:
                    unread.append(slices[0].patient or uid)
                    continue
                if uid in matched:
                    raise DiffosegError("is a duplicate of another series.", "Remove it.", folder)
                matched.add(uid)
                reading = _choose_reading(readings[uid], folder, found)
                patient = next(
                    (p for p in parts if p.startswith("LIDC-IDRI-") and p[10:].isdigit()), uid
                )
                patient = slices[0].patient or patient
                scans[patient] += 1
                scan = patient if scans[patient] == 1 else f"{patient}_scan-{scans[patient]}"
                _add_nodules(found, scan, patient, reading, slices)
                sessions = max(sessions, reading.sessions)
    found.raters = [_session(index) for index in range(sessions)]
    if not matched and not found.problems:
        raise DiffosegError(
            "holds LIDC XML files, but not the DICOM series that they describe.",
            "Give a folder that holds both the scans and their XML files.",
            root,
        )
    if unread:
        found.notes.append(f"Left out, having no CT reading in XML: series of {some(unread)}.")
    if len(readings) > len(matched):
        found.notes.append(f"{len(readings) - len(matched)} readings have no scan here.")
    if matched and not found.items and not found.problems:
        raise DiffosegError("no nodule in it is outlined.", "Add scans with nodules.", root)
    return found


def _session(index: int) -> str:
    return f"session{index}"


def _choose_reading(readings: list[Reading], folder: Path, found: Found) -> Reading:
    chosen = max(readings, key=lambda r: (r.path.parent == folder, len(r.annotations), str(r.path)))
    if len({reading.path.read_bytes() for reading in readings}) > 1:
        found.notes.append(
            f"{some([r.path for r in readings])} describe one series, and {chosen.path} is used. "
            "Move it away to use another."
        )
    return chosen


def _add_nodules(
    found: Found, scan: str, patient: str, reading: Reading, slices: list[dicom.Slice]
) -> None:
    if not reading.annotations:
        return
    ordered = dicom.order_slices(slices, drop_repeats=True)
    grid = dicom.series_grid(ordered)
    placed = [_place(annotation, ordered, grid, reading.path) for annotation in reading.annotations]
    tolerance = ordered[0].thickness or float(grid.spacing[2])
    groups = group_annotations(placed, tolerance, max(_USUAL_SESSIONS, reading.sessions))
    for number, group in enumerate(groups):
        name = case_id(scan, f"nodule-{number}")
        counts = Counter(each.annotation.session for each in group)
        if len(counts) < len(group):
            found.notes.append(
                f"{name}: {len(group)} annotations by {len(counts)} sessions could not be "
                "separated into nodules, so each session's are merged into one mask."
            )
        details = {
            "series": reading.series,
            "annotations": [
                {
                    "rater": _session(each.annotation.session),
                    "nodule_id": each.annotation.nodule_id,
                    "characteristics": each.annotation.characteristics,
                }
                for each in group
            ],
        }
        nodule = _block(group, ordered, grid, reading)
        found.items.append(Item(name, patient, partial(_read, nodule), details=details))


def _place(annotation: Annotation, ordered: list[dicom.Slice], grid: Grid, xml: Path) -> Placed:
    by_uid = {each.uid: index for index, each in enumerate(ordered)}
    heights = np.array([each.position[2] for each in ordered])
    indices = []
    for outline in annotation.outlines:
        index = by_uid.get(outline.uid)
        if index is None and outline.z is not None:
            nearest = int(np.abs(heights - outline.z).argmin())
            index = nearest if abs(heights[nearest] - outline.z) < grid.spacing[2] / 2 else None
        if index is None:
            raise DiffosegError(
                f"the slice at z = {outline.z} is missing, though {xml.name} outlines a nodule there.",
                "Download the series again.",
                ordered[0].path.parent,
            )
        if (outline.points >= grid.shape[1::-1]).any():
            raise DiffosegError(
                f"an outline of {annotation.nodule_id!r} lies outside the scan's "
                f"{grid.shape[0]} x {grid.shape[1]} pixels.",
                "Use the scan and the file as LIDC-IDRI publishes them.",
                xml,
            )
        indices.append(index)
    return Placed(annotation, tuple(indices))


def _block(
    group: list[Placed], ordered: list[dicom.Slice], scan: Grid, reading: Reading
) -> _Nodule:
    points = np.concatenate([each.points for each in group])
    low, high = points.min(axis=0), points.max(axis=0)
    sides = np.maximum(_CROP, high[1:] - low[1:] + 2)
    row, column = ((low[1:] + high[1:] + 1) // 2 - sides // 2).tolist()
    first = max(int(low[0]) - _MARGIN_SLICES, 0)
    files = tuple(each.path for each in ordered[first : high[0] + 1 + _MARGIN_SLICES])
    affine = scan.affine.copy()
    affine[:, 3] = scan.affine @ [column, row, first, 1]
    grid = Grid((int(sides[1]), int(sides[0]), len(files)), affine)
    start = (first, row, column)
    return _Nodule(files, scan.shape[:2], start, grid, reading.path, reading.sessions, tuple(group))


def _read(nodule: _Nodule, options: DataOptions, with_masks: bool) -> Case:
    masks = {
        _session(index): Source(nodule.xml, partial(_mask, nodule, index))
        for index in range(nodule.sessions if with_masks else 0)
    }
    image = Source(nodule.files[0].parent, partial(_image, nodule))
    return assemble([image], masks, options, with_masks)


def _image(nodule: _Nodule) -> Raster:
    slab = Grid((*nodule.plane, len(nodule.files)), nodule.grid.affine)
    values = dicom.read_slices(nodule.files, slab).values
    # Beyond the scan's edge its last pixel repeats, which keeps the nodule in the centre.
    columns, rows = (
        np.clip(np.arange(side) + first, 0, limit - 1)
        for side, first, limit in zip(
            nodule.grid.shape[:2], nodule.start[:0:-1], nodule.plane, strict=True
        )
    )
    return Raster(values[:, columns][:, :, rows], nodule.grid)


def _mask(nodule: _Nodule, session: int) -> Raster:
    mask = np.zeros(nodule.grid.shape[::-1], bool)
    for member in nodule.members:
        if member.annotation.session == session:
            mask |= member.draw(nodule.start, mask.shape)
    return Raster(mask.T[None], nodule.grid)
