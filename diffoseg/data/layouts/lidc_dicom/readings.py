"""The readers' outlines in a LIDC-IDRI XML file."""

import re
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import DefusedXmlException, ElementTree

from diffoseg.io.raster import decoding
from diffoseg.utils.errors import DiffosegError

MAX_XML_BYTES = 2**26
_ROOT = "LidcReadMessage"
_SERIES = re.compile(r"<SeriesInstanceUid>\s*([\d.]+)\s*<")
_HEAD_BYTES = 2**14
_MAX_COORDINATE = 2**15


class Outline:
    """`points` are (n, 2) rows and columns just outside the nodule. A hole has no `inclusion`."""

    def __init__(self, roi: Element) -> None:
        edges = roi.findall("{*}edgeMap")
        points = np.array([(int(_text(e, "{*}yCoord")), int(_text(e, "{*}xCoord"))) for e in edges])
        if points.min() < 0 or points.max() >= _MAX_COORDINATE:
            raise ValueError("an outline lies outside any image")
        inclusion = _text(roi, "{*}inclusion").upper() or "TRUE"
        if inclusion not in ("TRUE", "FALSE"):
            raise ValueError(f"inclusion is {inclusion!r}")
        self.points, self.inclusion = points.astype(np.int16), inclusion == "TRUE"
        z = _text(roi, "{*}imageZposition")
        self.uid, self.z = _text(roi, "{*}imageSOP_UID"), float(z) if z else None


class Annotation:
    """One session's outlines of one nodule."""

    def __init__(self, nodule: Element, session: int) -> None:
        self.session, self.nodule_id = session, _text(nodule, "{*}noduleID")
        self.characteristics = {
            rating.tag.rpartition("}")[2]: int(float(rating.text))
            for rating in nodule.findall("{*}characteristics/*")
            if rating.text and rating.text.strip()
        }
        rois = nodule.findall("{*}roi")
        self.outlines = [Outline(roi) for roi in rois if roi.find("{*}edgeMap") is not None]


@dataclass(frozen=True)
class Reading:
    path: Path
    series: str
    sessions: int
    annotations: tuple[Annotation, ...]


def is_lidc_xml(path: Path) -> bool:
    """Whether the root is a CT reading's. X-ray readings quote the same series under another."""
    return _ROOT in _head(path).partition("IdriReadMessage")[0]


def series_of(path: Path) -> str:
    """The series that a reading describes, if possible without parsing all its outlines."""
    head = _head(path)
    match = None if "<!" in head else _SERIES.search(head)
    return match[1] if match else read_reading(path).series


def _head(path: Path) -> str:
    with decoding(path, "XML"), path.open("rb") as file:
        # Without its zero bytes, UTF-16 shows the same ASCII names.
        return file.read(_HEAD_BYTES).replace(b"\0", b"").decode("latin-1")


def read_reading(path: Path) -> Reading:
    with decoding(path, "LIDC XML"):
        if path.stat().st_size > MAX_XML_BYTES:
            raise DiffosegError(
                f"is too large: the limit for XML is {MAX_XML_BYTES:,} bytes.",
                "Download it again. LIDC's own files are far smaller.",
            )
        try:
            root = ElementTree.parse(path).getroot()
        except DefusedXmlException:
            raise DiffosegError(
                "declares XML entities, which are not expanded.",
                "Use the file as LIDC-IDRI publishes it.",
            ) from None
        series = _text(root, "{*}ResponseHeader/{*}SeriesInstanceUid")
        if not series:
            raise ValueError("it names no SeriesInstanceUid")
        sessions = root.findall("{*}readingSession")
        annotations = [
            Annotation(nodule, index)
            for index, session in enumerate(sessions)
            for nodule in session.findall("{*}unblindedReadNodule")
        ]
    # A mark of single points is a nodule under 3 mm, which has no outline.
    outlined = (a for a in annotations if any(len(outline.points) > 1 for outline in a.outlines))
    return Reading(path, series, len(sessions), tuple(outlined))


def _text(element: Element, query: str) -> str:
    return (element.findtext(query) or "").strip()
