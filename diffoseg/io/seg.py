"""Reading DICOM segmentations: binary, fractional and label maps."""

import math
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pydicom.encaps import generate_frames
from pydicom.pixels import iter_pixels
from pydicom.uid import RLELossless

from diffoseg.io.alignment import Planes, allowed_drift
from diffoseg.io.dicom_headers import FrameGroups, numbers_of, parsing, read_whole, text_of
from diffoseg.io.geometry import Geometry, Grid
from diffoseg.io.model_made import MAKER, names_maker
from diffoseg.io.raster import check_size
from diffoseg.io.regions import Contents, Region, Style, told_apart
from diffoseg.utils.boxes import bounding_box
from diffoseg.utils.errors import DiffosegError

_DEFLATED_FRAMES = "1.2.840.10008.1.2.8.1"
# How DICOM stores a CIELab colour in 16 bits.
LAB_STEPS, LAB_ORIGIN = np.array([100, 255, 255]) / 65535, np.array([0, -128, -128])


class _Frame(NamedTuple):
    """The marked pixels of a frame, turned to the image's axes.

    Attributes:
        axis: The image's axis that it lies across.
        start: Its first pixel, along the two other axes.
        corners: (4, 3) fractional indices.
    """

    plane: np.ndarray
    axis: int
    start: np.ndarray
    corners: np.ndarray


def _segments(content: Any) -> tuple[dict[int, str], set[int], set[int]]:
    """The segments' names by number, those that any machine made, and those that diffoseg did."""
    check_size((content.Columns, content.Rows))
    listed = {int(each.SegmentNumber): each for each in content.SegmentSequence}
    if content.SegmentationType == "LABELMAP":
        listed.pop(content.get("PixelPaddingValue") or 0, None)
        if 0 in listed and text_of(listed[0], "SegmentLabel").lower() == "background":
            del listed[0]
    titled = names_maker([text_of(content, n) for n in ("ContentDescription", "SeriesDescription")])
    own = {n for n in listed if titled or text_of(listed[n], "SegmentAlgorithmName") == MAKER}
    made = own | {n for n in listed if text_of(listed[n], "SegmentAlgorithmType") == "AUTOMATIC"}
    labels = [text_of(s, "SegmentLabel") or f"Segment {s.SegmentNumber}" for s in listed.values()]
    names = told_apart(labels, [n in made for n in listed])
    return dict(zip(listed, names, strict=True)), made, own


def _frames(content: Any) -> list[FrameGroups]:
    return [FrameGroups(content, frame) for frame in content.PerFrameFunctionalGroupsSequence]


def _numbers(content: Any, frame: FrameGroups, segments: Collection[int]) -> Collection[int]:
    """The segments that a frame can hold."""
    if content.SegmentationType == "LABELMAP":
        return segments
    number = int(frame.of("SegmentIdentification").ReferencedSegmentNumber)
    return [number] if number in segments else []


def contents(path: Path) -> Contents:
    with parsing(path):
        content = read_whole(path)
        names, by_machine, _ = _segments(content)
        # A tool's empty segment is an answer. One that nobody painted is missing.
        unpainted = _unpainted(content, set(names) - by_machine)
        drawn = [name for number, name in names.items() if number not in unpainted]
        series = content.get("ReferencedSeriesSequence") or []
        images = {
            text_of(image, "ReferencedSOPInstanceUID")
            for each in series
            for image in each.get("ReferencedInstanceSequence") or ()
        }
        creator = text_of(content, "ContentCreatorName")
        return Contents(
            drawn,
            [(name, "nothing drawn") for name in names.values() if name not in drawn],
            label=creator or text_of(content, "SeriesDescription"),
            series=text_of(series[0], "SeriesInstanceUID") if len(series) == 1 else "",
            images=frozenset(images) - {""},
            operator=text_of(content, "OperatorsName") or creator,
            frames=[(name, text_of(content, "FrameOfReferenceUID")) for name in names.values()],
            machine_made=frozenset(names[number] for number in by_machine),
            styles={
                names[int(each.SegmentNumber)]: _style(each)
                for each in content.SegmentSequence
                if int(each.SegmentNumber) in names
            },
        )


def _style(segment: Any) -> Style:
    items = (segment.get(f"SegmentedProperty{part}CodeSequence") for part in ("Category", "Type"))
    parts = ("CodeValue", "CodingSchemeDesignator", "CodeMeaning")
    codes = tuple(tuple(text_of(own[0], part) for part in parts) for own in items if own)
    codes = codes if len(codes) == 2 and all(map(all, codes)) else ()
    if len(stored := numbers_of(segment, "RecommendedDisplayCIELabValue")) != 3:
        return Style(codes=codes)
    from skimage.color import lab2rgb

    colour = lab2rgb(np.multiply(stored, LAB_STEPS) + LAB_ORIGIN)
    return Style(tuple(round(255 * part) for part in colour.tolist()), codes=codes)


def frame_grids(path: Path) -> list[Grid]:
    with parsing(path):
        return [grid for frame in _frames(read_whole(path)) if (grid := frame.grid(path))]


def _unpainted(content: Any, segments: set[int]) -> set[int]:
    """Some programs write frames of zeros, and a label map lists segments that it lacks."""
    left = set(segments)
    for frame, values in zip(_frames(content), _pixels(content), strict=True):
        if not left:
            break
        if content.SegmentationType == "LABELMAP":
            left -= set(np.unique(values).tolist())
        elif values.any():
            left -= set(_numbers(content, frame, left))
    return left


def read(
    path: Path,
    names: Collection[str],
    geometry: Geometry,
    warnings: list[DiffosegError],
    threshold: float | None = None,
) -> list[tuple[str, Region]]:
    """A fractional value is inside from the share `threshold` of the maximum, or else from 1/2."""
    planes, parts = Planes(geometry, path, warnings), defaultdict[int, list[_Frame]](list)
    with parsing(path):
        content = read_whole(path)
        segments, _, own = _segments(content)
        wanted = {number: name for number, name in segments.items() if name in names}
        for frame, values in zip(_frames(content), _pixels(content), strict=True):
            for number in _numbers(content, frame, wanted):
                if content.SegmentationType == "LABELMAP":
                    inside = values == number
                else:
                    inside = _cut(values, content, threshold, planes)
                if inside.any():
                    parts[number].append(_turned(wanted[number], inside.T, frame, planes))
    return planes.structures(
        (name, _placed(name, parts.pop(n, []), planes), n in own) for n, name in wanted.items()
    )


def _cut(values: np.ndarray, content: Any, threshold: float | None, planes: Planes) -> np.ndarray:
    if content.SegmentationType != "FRACTIONAL":
        return values > 0
    top = int(content.get("MaximumFractionalValue") or 255)
    if threshold is None and ((values > 0) & (values < top)).any():
        cause = "holds fractions, which count from one half."
        fix = "data.threshold sets another share."
        planes.warnings.append(DiffosegError(cause, fix, planes.path))
    share = 0.5 if threshold is None else threshold
    return values >= (share * top if share <= 1 else share)


def _pixels(content: Any) -> Iterator[np.ndarray]:
    """(rows, columns) for each frame. pydicom cannot give one-bit frames one at a time."""
    shape, count = (content.Rows, content.Columns), int(content.get("NumberOfFrames") or 1)
    syntax, size = content.file_meta.TransferSyntaxUID, math.prod(shape)
    one_bit = content.BitsAllocated == 1
    if syntax == _DEFLATED_FRAMES or (one_bit and syntax == RLELossless):
        octets = -(-size * content.BitsAllocated // 8)
        for frame in generate_frames(content.PixelData, number_of_frames=count):
            if syntax == RLELossless:
                # DICOM's run lengths are TIFF's PackBits, after a header of 64 bytes.
                plain = Image.frombytes("L", (octets, 1), frame[64:], "packbits", "L").tobytes()
            else:
                plain = zlib.decompressobj(-zlib.MAX_WBITS).decompress(frame, octets)
            if one_bit:
                yield _bits(plain, 0, size).reshape(shape)
            else:
                yield np.frombuffer(plain, f"<u{content.BitsAllocated // 8}").reshape(shape)
    elif one_bit and not syntax.is_compressed:
        # Frames follow each other with no padding, so most start within a byte.
        yield from (_bits(content.PixelData, n * size, size).reshape(shape) for n in range(count))
    else:
        yield from iter_pixels(content)


def _bits(octets: bytes, start: int, count: int) -> np.ndarray:
    span = np.frombuffer(octets, np.uint8)[start // 8 : (start + count + 7) // 8]
    return np.unpackbits(span, bitorder="little")[start % 8 :][:count]


def _turned(name: str, inside: np.ndarray, frame: FrameGroups, planes: Planes) -> _Frame:
    """A frame's (column, row) pixels on the image's grid. They are turned, never resampled."""
    grid = frame.grid(planes.path)
    if grid is None and planes.grid.shape == (*inside.shape, 1):
        grid = planes.grid  # The frames of a radiograph have no position.
    if grid is None:
        cause = f"the structure {name!r} has a frame with no position."
        raise DiffosegError(cause, "Export it again on the image's grid.", planes.path)
    box = bounding_box(inside)
    ends = [(side.start, side.stop - 1) for side in box]
    mapping = planes.to_index @ grid.affine
    corners = np.array([(i, j, 0, 1) for i in ends[0] for j in ends[1]]) @ mapping.T
    axis = int(np.abs(mapping[:, :2]).sum(1).argmin())
    steps, flat = np.rint(np.delete(mapping[:, :2], axis, 0)), np.delete(corners, axis, 1)
    start = np.rint(flat.min(0)).astype(int)
    plane = inside[box] if steps[0, 0] else inside[box].T
    stop = start + plane.shape
    drift = max(np.abs(flat - np.rint(flat)).max(), np.abs(flat.max(0) + 1 - stop).max())
    allowed = allowed_drift(mapping[:, :2], planes.grid)
    if drift > allowed or not np.array_equal(steps @ steps.T, np.eye(2)):
        raise DiffosegError(
            f"the structure {name!r} is not on the image's grid: its pixels of "
            f"{grid.spacing[0]:g} x {grid.spacing[1]:g} mm do not fall on the image's.",
            "Export it on the image's grid.",
            planes.path,
        )
    plane = plane[*(slice(None, None, int(sign)) for sign in steps.sum(1))]
    return _Frame(plane.copy(), axis, start, corners)


def _placed(name: str, frames: list[_Frame], planes: Planes) -> Iterator[Region]:
    for axis in {frame.axis for frame in frames}:
        own = [frame for frame in frames if frame.axis == axis]
        for at, indices in planes.by_slice(name, [frame.corners for frame in own], axis).items():
            yield from (planes.region(name, own[n].plane, own[n].start, axis, at) for n in indices)
