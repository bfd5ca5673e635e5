"""One LIDC scan and its reading, cut into a block around each nodule."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from diffoseg.data.case import Case
from diffoseg.data.layouts.found import Found, Item
from diffoseg.data.layouts.lidc_nodules import Placed, group_annotations
from diffoseg.data.layouts.lidc_xml import Annotation, Reading
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.images import Source, assemble
from diffoseg.io.dicom import Stack, order_slices, read_stack, refuse_gaps, stack
from diffoseg.io.dicom_headers import Slice
from diffoseg.io.geometry import Grid
from diffoseg.io.raster import Raster
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import case_id

_CROP = 128
_MARGIN_SLICES = 2
_USUAL_SESSIONS = 4


@dataclass(frozen=True)
class _Nodule:
    """A block of a scan: its slices, its first (slice, row, column) in the scan, and its grid."""

    slab: Stack
    start: tuple[int, ...]
    grid: Grid
    xml: Path
    sessions: int
    members: tuple[Placed, ...]


def _session(index: int) -> str:
    return f"session{index}"


def add_nodules(
    found: Found, scan: str, patient: str, reading: Reading, slices: list[Slice]
) -> None:
    """Add a case named `scan`_nodule-N to `found` for each outlined nodule."""
    if not reading.annotations:
        return
    if reading.sessions > len(found.raters):
        found.raters = [_session(index) for index in range(reading.sessions)]
    ordered = order_slices(slices, drop_repeats=True)
    try:
        refuse_gaps(ordered)
    except DiffosegError as gap:
        # A slice that is lost matters only within a nodule, where an outline shows that it is.
        found.notes.append(f"{scan}: {gap.cause} Its nodules are read from the slices that it has.")
    volume = stack(ordered)
    grid = volume.grid
    placed = [_place(annotation, ordered, grid, reading.path) for annotation in reading.annotations]
    tolerance = ordered[0].thickness or float(grid.spacing[2])
    groups = group_annotations(placed, tolerance, max(_USUAL_SESSIONS, reading.sessions))
    for number, group in enumerate(groups):
        name = case_id(scan, f"nodule-{number}")
        counts = Counter(each.annotation.session for each in group)
        if len(counts) < len(group):
            found.notes.append(
                f"{name}: {len(group)} annotations by {len(counts)} sessions outline one "
                "nodule or could not be separated, so each session's are merged into one mask."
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
        nodule = _block(group, volume, reading)
        found.items.append(Item(name, patient, partial(_read, nodule), details=details))


def _place(annotation: Annotation, ordered: list[Slice], grid: Grid, xml: Path) -> Placed:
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
                f"the slice at z = {outline.z} is missing, but {xml.name} has an outline on it.",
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


def _block(group: list[Placed], scan: Stack, reading: Reading) -> _Nodule:
    points = np.concatenate([each.points for each in group])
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
        slab = Stack(slices, Grid((*scan.grid.shape[:2], len(slices)), affine))
    else:
        slab = stack(slices)
    affine = slab.grid.affine.copy()
    affine[:, 3] = affine @ [column, row, 0, 1]
    grid = Grid((int(sides[1]), int(sides[0]), slab.grid.shape[2]), affine)
    return _Nodule(slab, (first, row, column), grid, reading.path, reading.sessions, tuple(group))


def _read(nodule: _Nodule, options: DataOptions, with_masks: bool) -> Case:
    masks = {
        _session(index): Source(nodule.xml, partial(_mask, nodule, index))
        for index in range(nodule.sessions if with_masks else 0)
    }
    image = Source(nodule.slab.slices[0].path.parent, partial(_image, nodule))
    return assemble([image], masks, options, with_masks)


def _image(nodule: _Nodule) -> Raster:
    slab = read_stack(nodule.slab)
    # Beyond the scan's edge its last pixel repeats, which keeps the nodule in the centre.
    columns, rows = (
        np.clip(np.arange(side) + first, 0, limit - 1)
        for side, first, limit in zip(
            nodule.grid.shape[:2], nodule.start[:0:-1], slab.grid.shape[:2], strict=True
        )
    )
    return Raster(slab.values[:, columns][:, :, rows], nodule.grid, warnings=slab.warnings)


def _mask(nodule: _Nodule, session: int) -> Raster:
    mask = np.zeros((len(nodule.slab.slices), *nodule.grid.shape[1::-1]), bool)
    for member in nodule.members:
        if member.annotation.session == session:
            mask |= member.draw(nodule.start, mask.shape)
    nearest = nodule.slab.nearest
    return Raster((mask[list(nearest)] if nearest else mask).T[None], nodule.grid)
