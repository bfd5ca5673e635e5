"""Reading DICOM structure sets. A voxel is inside where its centre is."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diffoseg.io.alignment import Planes
from diffoseg.io.contours import fill, on_centres
from diffoseg.io.dicom_headers import numbers_of, parsing, read_whole, text_of
from diffoseg.io.geometry import Geometry, Grid
from diffoseg.io.model_made import LABEL, colour, is_signed, names_maker
from diffoseg.io.regions import Contents, Contours, Plane, Region, Style, told_apart
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some

# The last is not in the standard, but real exports have it.
_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR", "INTERPOLATED_PLANAR")
# So many of a structure's contours are searched for diffoseg's signature.
_SAMPLED = 9
# Positions come rounded, and that must not decide on which side of a contour a centre lies.
_DECIMALS = 3
_FARTHEST_MM = 1e5


class _Roi(NamedTuple):
    name: str
    header: Any
    colour: tuple[float, ...]
    closed: list[Any]
    others: set[str]
    unclosed: list[Any]
    by_diffoseg: bool = False

    @property
    def by_machine(self) -> bool:
        return self.by_diffoseg or text_of(self.header, "ROIGenerationAlgorithm") == "AUTOMATIC"


def _rois(content: Any) -> list[_Roi]:
    rois = list(_as_written(content))
    marks = _by_diffoseg(content, rois)
    rois = [roi._replace(by_diffoseg=mark) for roi, mark in zip(rois, marks, strict=True)]
    names = told_apart([r.name for r in rois], [r.by_machine or not r.closed for r in rois])
    return [roi._replace(name=n) if roi.closed else roi for roi, n in zip(rois, names, strict=True)]


def _as_written(content: Any) -> Iterator[_Roi]:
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
            [contour for kind, contour in own if kind == "OPEN_PLANAR" and _text(contour)],
        )


def contents(path: Path) -> Contents:
    with parsing(path):
        content = read_whole(path)
        rois = _rois(content)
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
        kinds_of_roi = {
            numbers_of(each, "ReferencedROINumber"): text_of(each, "RTROIInterpretedType")
            for each in content.get("RTROIObservationsSequence") or ()
        }
        drawn, skipped = [], []
        for roi in rois:
            # A template's structure that nobody filled is missing. A tool's empty one is an answer.
            if roi.closed or (roi.by_machine and not roi.others):
                drawn.append(roi)
            elif not roi.others:
                skipped.append((roi.name, "no contours"))
            kinds = {"points" if kind == "POINT" else "open contours" for kind in roi.others}
            skipped += [(roi.name, kind) for kind in sorted(kinds)]
        return Contents(
            [roi.name for roi in drawn],
            skipped,
            label=text_of(content, "StructureSetLabel"),
            series=series.pop() if len(series) == 1 else "",
            images=frozenset(images) - {""},
            operator=text_of(content, "OperatorsName"),
            frames=[(r.name, text_of(r.header, "ReferencedFrameOfReferenceUID")) for r in rois],
            machine_made=frozenset(roi.name for roi in drawn if roi.by_machine),
            styles={
                roi.name: Style(
                    tuple(min(max(round(part), 0), 255) for part in roi.colour if roi.colour[2:3]),
                    kinds_of_roi.get(numbers_of(roi.header, "ROINumber"), ""),
                )
                for roi in drawn
            },
        )


def _by_diffoseg(content: Any, rois: Sequence[_Roi]) -> list[bool]:
    """A person may add structures to diffoseg's set, so a structure's own marks come first."""
    own = [_has_mark(roi) for roi in rois]
    if any(own):
        alone = all(mark for mark, roi in zip(own, rois, strict=True) if roi.closed)
        return [mark or (alone and not roi.closed) for mark, roi in zip(own, rois, strict=True)]
    titles = ("StructureSetName", "StructureSetDescription", "SeriesDescription")
    if names_maker([text_of(content, name) for name in titles]):
        return [True] * len(rois)
    labelled = text_of(content, "StructureSetLabel") == LABEL
    return [labelled and roi.colour == colour(index) for index, roi in enumerate(rois)]


def _has_mark(roi: _Roi) -> bool:
    texts = [text_of(roi.header, name) for name in ("ROIDescription", "ROIGenerationDescription")]
    if names_maker(texts):
        return True
    sampled = roi.closed[:: len(roi.closed) // _SAMPLED + 1]
    return 2 * sum(is_signed(_points(contour)) for contour in sampled) > len(sampled)


def read(
    path: Path, names: Collection[str], geometry: Geometry, warnings: list[DiffosegError]
) -> list[tuple[str, Region]]:
    planes = Planes(geometry, path, warnings)
    with parsing(path):
        rois = [roi for roi in _rois(read_whole(path)) if roi.name in names]
        wanted = [(roi.name, [*map(_points, roi.closed)], roi.by_diffoseg) for roi in rois]
        # It would be scored as less than was drawn. A slip of the mouse is shorter.
        partly_open = [
            r.name for r in rois if r.closed and any(len(_points(c)) > 2 for c in r.unclosed)
        ]
    if partly_open:
        raise DiffosegError(
            f"some outlines of {some([*map(repr, partly_open)])} are not closed.",
            "Close them in the planning system, or leave the structure out with data.structures.",
            path,
        )
    filled = [(name, *_filled(name, own, planes), mark) for name, own, mark in wanted]
    found = planes.structures((name, parts, mark) for name, parts, _, mark in filled)
    # Where skipped slices have been filled, the contours are not all of it.
    return [
        (
            name,
            replace(region, contours=own) if region.size <= sum(p.size for p in parts) else region,
        )
        for (name, region), (_, parts, own, _) in zip(found, filled, strict=True)
    ]


def named_contours(path: Path) -> list[tuple[str, list[np.ndarray]]]:
    """Each structure's closed contours, as (n, 3) LPS positions."""
    with parsing(path):
        return [(roi.name, [*map(_points, roi.closed)]) for roi in _rois(read_whole(path))]


def _text(contour: Any) -> bytes:
    # The bytes, because pydicom would make an object of each of a million numbers.
    element = contour.get_item("ContourData")
    return b"" if element is None else (element.value or b"").strip(b" \0")


def _points(contour: Any) -> np.ndarray:
    points = np.array(_text(contour).split(b"\\"), float).reshape(-1, 3)
    if not (np.abs(points) < _FARTHEST_MM).all():
        raise ValueError("a contour's points are not positions")
    return points


def _filled(
    name: str, contours: Sequence[np.ndarray], planes: Planes
) -> tuple[list[Region], Contours | None]:
    """A region for each slice, and the contours on those, unless they trace a mask's pixels."""
    if not (polygons := [planes.index(points).round(_DECIMALS) for points in contours]):
        return [], None
    # An image in another format may keep its slices along any axis.
    extents = sum(np.ptp(polygon, axis=0) for polygon in polygons)
    axis = 2 if planes.grid.series else 2 - int(np.argmin(np.flip(extents)))
    # One or two points enclose nothing, unless they trace a mask's pixels.
    polygons = [p for p in polygons if len(p) > 2 or on_centres(np.delete(p, axis, 1))] or polygons
    flat = [np.delete(polygon, axis, axis=1) for polygon in polygons]
    sizes = np.delete(planes.grid.shape, axis)
    by_slice, regions = planes.by_slice(name, polygons, axis), []
    for at, indices in by_slice.items():
        points = np.concatenate([flat[index] for index in indices])
        low, high = points.min(0), points.max(0)
        if (low <= -1).any() or (high >= sizes).any():
            planes.cut(name)
        start, stop = (np.clip(end, 0, sizes).astype(int) for end in (low, np.ceil(high) + 1))
        if (stop > start).all():
            plane = fill([flat[index] - start for index in indices], stop - start)
            regions.append(planes.region(name, plane, start, axis, at))
    is_traced = 2 * sum(map(on_centres, flat)) > len(flat)
    drawn = None if is_traced or not by_slice else _in_space(polygons, by_slice, axis, planes.grid)
    if any(region.inside.size for region in regions):
        return regions, drawn
    # What is smaller than a voxel was drawn all the same, and must not count as an empty outline.
    return [
        planes.region(
            name, np.ones((1, 1), bool), np.rint(flat[index].mean(0)).astype(int), axis, at
        )
        for at, indices in by_slice.items()
        for index in indices
    ], drawn


def _in_space(
    polygons: Sequence[np.ndarray], by_slice: Mapping[int, list[int]], axis: int, grid: Grid
) -> Contours:
    steps, origin = grid.affine[:3, :3], grid.affine[:3, 3]
    rise = np.linalg.inv(steps)[axis]
    normal, planes = rise / np.linalg.norm(rise), []
    edges = origin @ normal + grid.slice_edges(axis) / np.linalg.norm(rise)
    # The even grid of an uneven series shows a thick slice several times.
    for indices, repeats in groupby(sorted(by_slice), by_slice.__getitem__):
        shown, contours = list(repeats), [polygons[index] @ steps.T + origin for index in indices]
        planes.append(Plane(contours, edges[shown[0]], edges[shown[-1] + 1]))
    return Contours(planes, normal)
