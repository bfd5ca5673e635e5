"""Whether a structure set or a SEG belongs to a case: its patient, its space and its scan."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from diffoseg.data.case import Case, DrawnOn
from diffoseg.data.identifiers import may_be_same, patient_key
from diffoseg.data.options import DataOptions
from diffoseg.data.structures.contents import Contents
from diffoseg.io.dicom_identity import identify
from diffoseg.io.geometry import Geometry
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all, some

_IGNORE = "If an anonymiser broke the link and the positions hold, pass --set data.frame=ignore."


def scan_of(case: Case) -> DrawnOn | None:
    """None unless the image is DICOM."""
    if case.geometry.grid is None or case.geometry.grid.series is None:
        return None
    scan = identify(case.geometry.grid.series.files[0])
    return DrawnOn(scan.patient, frozenset([scan.series]), frozenset([scan.frame_of_reference]))


def drawn_on(case: Case, files: Iterable[tuple[Path, Contents]], options: DataOptions) -> DrawnOn:
    """What the raters' files say of the scan. They must fit it, or with no scan each other."""
    known = scan_of(case) or DrawnOn()
    problems: list[DiffosegError] = []
    for path, contents in files:
        with collect(problems):
            _check_space(path, contents, known, options)
        known = DrawnOn(
            known.patient if patient_key(known.patient) else identify(path).patient,
            known.series | {contents.series},
            known.frames - {""} or contents.frames_of_reference,
        )
    raise_all(problems)
    return known


def check_saved(path: Path, contents: Contents, case: Case, options: DataOptions) -> None:
    """A tool's outlines must be on the scan that the raters' are on."""
    known = case.drawn_on or scan_of(case) or DrawnOn()
    _check_space(path, contents, known, options)
    series = known.series - {""}
    if options.frame == "match" and contents.series and series and contents.series not in series:
        raise DiffosegError(
            f"refers to another series than the case {case.id}, such as another phase.",
            f"Give the outlines of the series {min(series)}. {_IGNORE}",
            path,
        )


def _check_space(path: Path, contents: Contents, known: DrawnOn, options: DataOptions) -> None:
    patient = identify(path).patient
    if not may_be_same(patient_key(patient), patient_key(known.patient)):
        raise DiffosegError(
            f"is of the patient {patient}, but its case is of {known.patient}.",
            "Move it to that patient's case.",
            path,
        )
    frames, own = known.frames - {""}, contents.frames_of_reference
    if options.frame == "match" and frames and own and frames.isdisjoint(own):
        raise DiffosegError(
            f"is in another frame of reference ({min(own)}) than its case ({min(frames)}), "
            f"with {some([repr(name) for name in contents.drawn], 3)}.",
            f"Give the series that it was drawn on. {_IGNORE}",
            path,
        )


def other_series(case: Case, files: Iterable[tuple[Path, Contents]]) -> list[DiffosegError]:
    """A warning for each rater's file that refers to another series than the image."""
    cause = "refers to another series than the one that it is read on, such as another phase."
    fix = (
        "Add that series, and leave out data.image and data.series. If this one is meant, "
        "pass --set data.frame=ignore."
    )
    scan = scan_of(case)
    return [
        DiffosegError(cause, fix, path)
        for path, contents in files
        if scan and contents.series and contents.series not in scan.series
    ]


def to_read_on(geometry: Geometry, options: DataOptions) -> Geometry:
    """The readers refuse a structure in another frame of reference than this one's."""
    grid = geometry.grid
    if options.frame == "match" or grid is None or grid.series is None:
        return geometry
    return replace(geometry, grid=replace(grid, series=replace(grid.series, frame_of_reference="")))
