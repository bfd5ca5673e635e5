"""Reading DICOM structure sets. A voxel is inside where its centre is."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diffoseg.data.geometry import Geometry
from diffoseg.data.io.dicom_headers import numbers_of, parsing, read_whole, text_of
from diffoseg.data.structures import marks
from diffoseg.data.structures.contents import Contents
from diffoseg.data.structures.planes import Planes
from diffoseg.data.structures.regions import Region, union
from diffoseg.utils.errors import DiffosegError

# The last is not in the standard, but real exports have it.
_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR", "INTERPOLATED_PLANAR")
# So many of a structure's contours are searched for diffoseg's signature.
_SAMPLED = 9
# Positions come rounded, and that must not decide on which side of a contour a centre lies.
_DECIMALS = 3


class _Roi(NamedTuple):
    name: str
    header: Any
    colour: tuple[float, ...]
    closed: list[Any]
    others: set[str]

    @property
    def frame_of_reference(self) -> str:
        return text_of(self.header, "ReferencedFrameOfReferenceUID")


def _rois(content: Any) -> Iterator[_Roi]:
    contours: dict[int, list[Any]] = defaultdict(list)
    colours = {}
    for item in content.ROIContourSequence:
        contours[int(item.ReferencedROINumber)] += item.get("ContourSequence") or ()
        colours[int(item.ReferencedROINumber)] = numbers_of(item, "ROIDisplayColor")
    for roi in content.StructureSetROISequence:
        own = [(text_of(c, "ContourGeometricType"), c) for c in contours[int(roi.ROINumber)]]
        yield _Roi(
            text_of(roi, "ROIName") or f"ROI {roi.ROINumber}",
            roi,
            colours.get(int(roi.ROINumber), ()),
            [contour for kind, contour in own if kind in _CLOSED and _text(contour)],
            {kind for kind, _ in own if kind not in _CLOSED},
        )


def contents(path: Path) -> Contents:
    with parsing(path):
        content = read_whole(path)
        rois = list(_rois(content))
        referred = [
            each
            for frame in content.get("ReferencedFrameOfReferenceSequence") or ()
            for study in frame.get("RTReferencedStudySequence") or ()
            for each in study.get("RTReferencedSeriesSequence") or ()
        ]
        series = {text_of(each, "SeriesInstanceUID") for each in referred} - {""}
        images = {
            text_of(image, "ReferencedSOPInstanceUID")
            for each in (*referred, *(contour for roi in rois for contour in roi.closed[:1]))
            for image in each.get("ContourImageSequence") or ()
        }
        drawn, skipped, machine_made = [], [], set()
        for roi, by_machine in zip(rois, _by_machine(content, rois), strict=True):
            # A template's structure that nobody filled is missing. A tool's empty one is an answer.
            if roi.closed or (by_machine and not roi.others):
                drawn.append(roi.name)
                if by_machine:
                    machine_made.add(roi.name)
            elif not roi.others:
                skipped.append((roi.name, "no contours"))
            kinds = {"points" if kind == "POINT" else "open contours" for kind in roi.others}
            skipped += [(roi.name, kind) for kind in sorted(kinds)]
        return Contents(
            drawn,
            skipped,
            label=text_of(content, "StructureSetLabel"),
            series=series.pop() if len(series) == 1 else "",
            images=frozenset(images) - {""},
            operator=text_of(content, "OperatorsName"),
            frames_of_reference=frozenset(roi.frame_of_reference for roi in rois) - {""},
            machine_made=frozenset(machine_made),
        )


def _by_machine(content: Any, rois: Sequence[_Roi]) -> list[bool]:
    automatic = [text_of(roi.header, "ROIGenerationAlgorithm") == "AUTOMATIC" for roi in rois]
    return [any(pair) for pair in zip(automatic, _by_diffoseg(content, rois), strict=True)]


def _by_diffoseg(content: Any, rois: Sequence[_Roi]) -> list[bool]:
    """A person may add structures to diffoseg's set, so a structure's own marks come first."""
    own = [_has_mark(roi) for roi in rois]
    if any(own):
        alone = all(mark for mark, roi in zip(own, rois, strict=True) if roi.closed)
        return [mark or (alone and not roi.closed) for mark, roi in zip(own, rois, strict=True)]
    titles = ("StructureSetName", "StructureSetDescription", "SeriesDescription")
    if marks.names_maker([text_of(content, name) for name in titles]):
        return [True] * len(rois)
    labelled = text_of(content, "StructureSetLabel") == marks.LABEL
    return [labelled and roi.colour == marks.colour(index) for index, roi in enumerate(rois)]


def _has_mark(roi: _Roi) -> bool:
    texts = [text_of(roi.header, name) for name in ("ROIDescription", "ROIGenerationDescription")]
    if marks.names_maker(texts):
        return True
    sampled = roi.closed[:: len(roi.closed) // _SAMPLED + 1]
    return 2 * sum(marks.is_signed(_points(contour)) for contour in sampled) > len(sampled)


def read(
    path: Path, names: Collection[str], geometry: Geometry, warnings: list[DiffosegError]
) -> Iterator[tuple[str, Region]]:
    planes = Planes(geometry, path)
    with parsing(path):
        rois = [
            (roi, [_points(contour) for contour in roi.closed])
            for roi in _rois(read_whole(path))
            if roi.name in names
        ]
    for roi, contours in rois:
        planes.check_frame(roi.name, roi.frame_of_reference)
        polygons = [planes.index(points).round(_DECIMALS) for points in contours if len(points) > 2]
        region = union(_filled(roi.name, polygons, planes, warnings), len(geometry.spacing))
        if roi.closed and not region.inside.size:
            cause = f"the structure {roi.name!r} covers no voxel's centre, so its mask is empty."
            warnings.append(DiffosegError(cause, "Check that it was drawn on this image.", path))
        yield roi.name, region


def _text(contour: Any) -> bytes:
    # The bytes, because pydicom would make an object of each of a million numbers.
    element = contour.get_item("ContourData")
    return b"" if element is None else (element.value or b"").strip(b" \0")


def _points(contour: Any) -> np.ndarray:
    points = np.array(_text(contour).split(b"\\"), float).reshape(-1, 3)
    if not np.isfinite(points).all():
        raise ValueError("a contour's points are not numbers")
    return points


def _filled(
    name: str, polygons: Sequence[np.ndarray], planes: Planes, warnings: list[DiffosegError]
) -> Iterator[Region]:
    if not polygons:
        return
    # An image in another format may keep its slices along any axis.
    extents = sum(np.ptp(polygon, axis=0) for polygon in polygons)
    axis = 2 if planes.grid.series else int(np.argmin(extents))
    sizes = np.delete(planes.grid.shape, axis)
    by_slice = defaultdict(list)
    for polygon in polygons:
        for at in planes.slices(name, polygon, axis):
            by_slice[at].append(np.delete(polygon, axis, axis=1))
    for at, own in by_slice.items():
        points = np.concatenate(own)
        low, high = np.ceil(points.min(0)), np.ceil(points.max(0))
        if (low < 0).any() or (high > sizes).any():
            cause = f"the structure {name!r} reaches past the image, and is cut at its edge."
            warnings.append(DiffosegError(cause, "Its volume is of the part inside.", planes.path))
        start, stop = (np.clip(end, 0, sizes).astype(int) for end in (low, high))
        if (stop > start).all():
            plane = inside_polygons([polygon - start for polygon in own], stop - start)
            yield planes.region(plane, start, axis, at)


def inside_polygons(polygons: Sequence[np.ndarray], shape: np.ndarray) -> np.ndarray:
    """The pixels whose centres an odd number of (n, 2) polygons enclose, which makes holes.

    Each edge flips every pixel beyond it on each line that it crosses, so the time goes with the
    outline and the area, and not with their product as in scikit-image.
    """
    starts = np.concatenate(polygons)
    ends = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons])
    first, stop = np.ceil(np.sort([starts[:, 1], ends[:, 1]], axis=0)).clip(0, shape[1]).astype(int)
    edge = np.repeat(np.arange(len(starts)), stop - first)
    line = first[edge] + np.arange(len(edge)) - np.searchsorted(edge, edge)
    (x, y), (run, rise) = starts[edge].T, (ends - starts)[edge].T
    crossing = np.ceil(x + (line - y) * run / rise).clip(0, shape[0]).astype(int)
    flips = np.zeros((shape[1], shape[0] + 1), bool)
    np.logical_xor.at(flips, (line, crossing), True)
    return np.logical_xor.accumulate(flips, axis=1)[:, :-1].T
