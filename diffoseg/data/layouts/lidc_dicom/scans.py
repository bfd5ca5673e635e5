"""A series and its reading as cases: annotations joined into nodules, each in a block of scan."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import combinations, compress
from pathlib import Path

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from diffoseg.data.case import CaseFiles, Source, Sources
from diffoseg.data.dataset import Dataset
from diffoseg.data.layouts.discovery import Search
from diffoseg.data.layouts.lidc_dicom.readings import Annotation, Reading, read_reading, series_of
from diffoseg.data.listing import full_path
from diffoseg.io import dicom, file_kind
from diffoseg.io.contours import centres_on, inside_polygons
from diffoseg.io.dicom import Stack
from diffoseg.io.dicom_headers import Slice, read_slice_headers
from diffoseg.io.geometry import Grid
from diffoseg.io.raster import Raster
from diffoseg.utils.console import log, progress
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import case_id
from diffoseg.utils.problems import collect, some

_SHRINK = 0.9
_SMALLEST_TOLERANCE = 0.1
_PATIENT = re.compile(r"LIDC-IDRI-\d+")
_CROP = 128
_MARGIN_SLICES = 2
_USUAL_SESSIONS = 4


class _Placed:
    """An annotation on its scan. `points` are (n, 3) slices, rows and columns."""

    def __init__(self, annotation: Annotation, scan: Stack, xml: Path) -> None:
        self.annotation = annotation
        self._outlines = []
        by_uid = {each.header.instance: index for index, each in enumerate(scan.slices)}
        heights, grid = np.array([each.position[2] for each in scan.slices]), scan.grid
        for outline in annotation.outlines:
            index = by_uid.get(outline.uid)
            if index is None and outline.z is not None:
                nearest = int(np.abs(heights - outline.z).argmin())
                index = nearest if abs(heights[nearest] - outline.z) < grid.spacing[2] / 2 else None
            if index is None:
                raise DiffosegError(
                    f"the slice at z = {outline.z} is missing, "
                    f"but {xml.name} has an outline on it.",
                    "Download the series again.",
                    scan.slices[0].path.parent,
                )
            if (outline.points >= grid.shape[1::-1]).any():
                raise DiffosegError(
                    f"an outline of {annotation.nodule_id!r} lies outside the scan's "
                    f"{grid.shape[0]} x {grid.shape[1]} pixels.",
                    "Use the scan and the file as LIDC-IDRI publishes them.",
                    xml,
                )
            self._outlines.append((index, outline))
        points = [np.insert(o.points.astype(int), 0, k, axis=1) for k, o in self._outlines]
        self.points = np.concatenate(points)

    def draw(self, start: Sequence[int], shape: Sequence[int]) -> np.ndarray:
        """The mask in the block of `shape` whose first voxel is `start`."""
        mask = np.zeros(shape, bool)
        for index, outline in sorted(self._outlines, key=lambda pair: not pair[1].inclusion):
            plane = mask[index - start[0]]
            points = outline.points.astype(int) - start[1:]
            plane[inside_polygons([points], np.array(plane.shape))] = outline.inclusion
            plane[*centres_on(points).T] = False  # An outline lies just outside what it marks.
        return mask


def open_scans(search: Search, xml_files: list[Path]) -> Dataset:
    root, listing, journal = search.path, search.listing, search.journal
    if not search.need_masks:
        log.info(
            "This is LIDC data with its XML, so each nodule that the readers outlined is a case. "
            "Nothing is searched for. For a point of your own, use `diffoseg predict --at`."
        )
    dataset = _nothing(root)
    scans = _Scans(xml_files, dataset.problems)
    for parts, names in progress(listing.items(), "Reading scans", len(listing)):
        key = "/".join(parts)
        part = journal.recall(key) if journal else None
        if part is not None:
            patients = {case.id.rpartition("_")[0]: case.patient for case in part.entries}
            scans.by_patient.update(patients.values())
        else:
            part = scans.open(root.joinpath(*parts), names)
            if journal and part.entries and not part.problems:
                journal.keep(key, part)
        dataset.entries += part.entries
        dataset.notes += part.notes
        dataset.problems += part.problems
        dataset.raters = max(dataset.raters, part.raters, key=len)
    if not dataset.entries and not dataset.problems:
        if scans.opened:
            raise DiffosegError("no nodule in it is outlined.", "Add scans with nodules.", root)
        raise DiffosegError(
            "holds LIDC XML files, but not the DICOM series that they describe.",
            "Give a folder that holds both the scans and their XML files.",
            root,
        )
    if scans.unread:
        dataset.notes.append(f"Left out, having no CT reading in XML: {some(scans.unread)}.")
    return dataset


def _nothing(folder: Path) -> Dataset:
    return Dataset("LIDC DICOM and XML", folder, [], lidc=True, labels=(0, 1))


class _Scans:
    """Opens one folder at a time, and numbers the scans of patients who have several."""

    def __init__(self, xml_files: list[Path], problems: list[DiffosegError]) -> None:
        self.opened: set[str] = set()
        self.unread: list[str] = []
        self.by_patient: Counter[str] = Counter()
        self._readings: dict[str, list[Path]] = {}
        for path in xml_files:
            with collect(problems):
                self._readings.setdefault(series_of(path), []).append(path)

    def open(self, folder: Path, names: list[str]) -> Dataset:
        part = _nothing(folder)
        series: dict[str, list[Slice]] = {}
        with collect(part.problems):
            files = [folder / name for name in names if file_kind(folder / name) == "DICOM"]
            for each in read_slice_headers(files):
                series.setdefault(each.header.series, []).append(each)
        for uid, slices in series.items():
            named = _PATIENT.search(str(full_path(folder)))
            patient = slices[0].header.patient or (named[0] if named else uid)
            if uid not in self._readings:
                self.unread.append(f"a series of {patient}")
                continue
            self.by_patient[patient] += 1
            number, before = self.by_patient[patient], len(part.entries)
            with collect(part.problems):
                if uid in self.opened:
                    raise DiffosegError("is a duplicate of another series.", "Remove it.", folder)
                self.opened.add(uid)
                scan = patient if number == 1 else f"{patient}_scan-{number}"
                _add_nodules(part, scan, patient, self._reading(uid, part), slices)
                if len(part.entries) == before:
                    self.by_patient[patient] -= 1
        return part

    def _reading(self, uid: str, part: Dataset) -> Reading:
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


class _Nodule:
    """A block of a scan: its slices, its first (slice, row, column) in the scan, and its grid."""

    def __init__(self, members: list[_Placed], scan: Stack, reading: Reading) -> None:
        self.members, self.xml, self.sessions = members, reading.path, reading.sessions
        points = np.concatenate([each.points for each in members])
        low, high = points.min(axis=0), points.max(axis=0)
        centre = np.rint(points[:, 1:].mean(axis=0)).astype(int)
        sides = np.maximum(_CROP, 2 * np.maximum(centre - low[1:], high[1:] + 1 - centre))
        row, column = (centre - sides // 2).tolist()
        first = max(int(low[0]) - _MARGIN_SLICES, 0)
        slices = scan.slices[first : high[0] + 1 + _MARGIN_SLICES]
        if scan.nearest is None:
            # The whole scan's step is less rounded than that of a few slices.
            affine = scan.grid.affine.copy()
            affine[:, 3] = affine @ [0, 0, first, 1]
            self.slab = Stack(slices, Grid((*scan.grid.shape[:2], len(slices)), affine))
        else:
            self.slab = dicom.stack(slices)
        affine = self.slab.grid.affine.copy()
        affine[:, 3] = affine @ [column, row, 0, 1]
        self.start = (first, row, column)
        self.grid = Grid((int(sides[1]), int(sides[0]), self.slab.grid.shape[2]), affine)

    def sources(self, with_masks: bool) -> Sources:
        sessions = range(self.sessions if with_masks else 0)
        masks = {f"session{n}": Source(self.xml, partial(self._mask, n)) for n in sessions}
        return [Source(self.slab.slices[0].path.parent, self._image)], masks

    def _image(self) -> Raster:
        slab = dicom.read_stack(self.slab)
        # Beyond the scan's edge its last pixel repeats, which keeps the nodule in the centre.
        axes = zip(self.grid.shape[:2], self.start[:0:-1], slab.grid.shape[:2], strict=True)
        columns, rows = (np.clip(first + np.arange(n), 0, limit - 1) for n, first, limit in axes)
        return Raster(slab.values[:, columns][:, :, rows], self.grid, warnings=slab.warnings)

    def _mask(self, session: int) -> Raster:
        mask = np.zeros((len(self.slab.slices), *self.grid.shape[1::-1]), bool)
        for member in self.members:
            if member.annotation.session == session:
                mask |= member.draw(self.start, mask.shape)
        nearest = self.slab.nearest
        return Raster((mask[list(nearest)] if nearest else mask).T[None], self.grid)


def _add_nodules(
    dataset: Dataset, scan: str, patient: str, reading: Reading, slices: list[Slice]
) -> None:
    """Add a case named `scan`_nodule-N to `dataset` for each outlined nodule."""
    if not reading.annotations:
        return
    if reading.sessions > len(dataset.raters):
        dataset.raters = tuple(f"session{index}" for index in range(reading.sessions))
    ordered = dicom.order_slices(dicom.without_localisers(slices), drop_repeats=True)
    try:
        dicom.refuse_gaps(ordered)
    except DiffosegError as gap:
        # A slice that is lost matters only within a nodule, where an outline shows that it is.
        dataset.notes.append(
            f"{scan}: {gap.cause} Its nodules are read from the slices that it has."
        )
    volume = dicom.stack(ordered)
    placed = [_Placed(annotation, volume, reading.path) for annotation in reading.annotations]
    tolerance = ordered[0].thickness or float(volume.grid.spacing[2])
    groups = _group_annotations(placed, tolerance, max(_USUAL_SESSIONS, reading.sessions))
    for number, group in enumerate(groups):
        name = case_id(scan, f"nodule-{number}")
        counts = Counter(each.annotation.session for each in group)
        if len(counts) < len(group):
            dataset.notes.append(
                f"{name}: {len(group)} annotations by {len(counts)} sessions outline one "
                "nodule or could not be separated, so each session's are merged into one mask."
            )
        details = {
            "series": reading.series,
            "annotations": [
                {
                    "rater": dataset.raters[each.annotation.session],
                    "nodule_id": each.annotation.nodule_id,
                    "characteristics": each.annotation.characteristics,
                }
                for each in group
            ],
        }
        sources = _Nodule(group, volume, reading).sources
        dataset.entries.append(CaseFiles(name, patient=patient, details=details, sources=sources))


def _group_annotations(
    placed: Sequence[_Placed], tolerance: float, most: int
) -> list[list[_Placed]]:
    """Join annotations whose outlines come within `tolerance` voxels of each other.

    The tolerance shrinks while a group has more than `most` members. Groups that never part are
    returned as they are, and masks that mostly overlap are always joined.
    They come in order of their lowest slice.
    """
    gaps = np.zeros((len(placed), len(placed)))
    for first, own in enumerate(placed):
        tree = KDTree(own.points)
        for second, other in enumerate(placed[:first]):
            gaps[first, second] = gaps[second, first] = tree.query(other.points)[0].min()
    while True:
        count, members = connected_components(gaps <= tolerance, directed=False)
        if np.bincount(members).max() <= most or tolerance < _SMALLEST_TOLERANCE:
            break
        tolerance *= _SHRINK
    # A part that lies inside another reader's outline may come nowhere near that outline.
    joined = members[:, None] == members
    for first, second in combinations(range(len(placed)), 2):
        joined[first, second] = joined[first, second] or _is_part(placed[first], placed[second])
    count, members = connected_components(joined, directed=False)
    groups = [list(compress(placed, members == group)) for group in range(count)]
    return sorted(groups, key=lambda group: min(each.points[:, 0].min() for each in group))


def _is_part(one: _Placed, other: _Placed) -> bool:
    """Whether most of the smaller of two masks lies in the larger."""
    lows, highs = ([end(each.points, axis=0) for each in (one, other)] for end in (np.min, np.max))
    if (np.maximum(*lows) > np.minimum(*highs)).any():
        return False
    start = np.minimum(*lows)
    first, second = (each.draw(start, np.maximum(*highs) + 1 - start) for each in (one, other))
    return bool((first & second).sum() > min(first.sum(), second.sum()) / 2)
