"""Reading named structures onto a case's grid, once they are known to belong to that case."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from diffoseg.data.case import Case, CaseFiles, DrawnOn, MaskFile
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.blank_image import blank_case, case_on, own_grid
from diffoseg.data.reading.images import read_files
from diffoseg.data.reading.masks import labels_in, labels_on, read_shown, refuse_cuts
from diffoseg.io import file_kind, slicer
from diffoseg.io.alignment import CutAtEdge
from diffoseg.io.regions import Contents, Region, union
from diffoseg.io.structures import contents_of, dicom_kind, identify_dicom, is_slicers
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import may_be_same, patient_key
from diffoseg.utils.problems import collect, raise_all, some
from diffoseg.utils.threads import in_threads

_IGNORE = "If an anonymiser broke the link and the positions hold, pass --set data.frame=ignore."


class Part(NamedTuple):
    """Where a structure is kept: under `written` in a file of several, or else in a whole file."""

    path: Path
    written: str | None = None


# By rater and structure.
Parts = Mapping[str, Mapping[str, Sequence[Part]]]


def read_structures(files: CaseFiles, names: tuple[str, ...], options: DataOptions) -> Case:
    """`names` are all the structures of the data set."""
    chosen = [each for each in files.used if not options.raters or each.rater in options.raters]
    wanted = _by_file(_parts(chosen or files.used))
    held = {each.path: each.contents for each in files.used if not is_slicers(each.path)}
    dicom = [(path, own, names) for path, names in wanted.items() if (own := held.get(path))]
    if files.images:  # The outlines' series decides where a folder holds several.
        series = options.series or next((each.series for _, each, _ in dicom if each.series), None)
        case = read_files(files.images, {}, options.model_copy(update={"series": series}), False)
    elif masks := [path for path in wanted if not held.get(path)]:
        case = blank_case(masks, options)
    else:
        case = case_on(own_grid(wanted), dicom[0][0])
    warnings = list(case.warnings)
    if dicom:
        case = replace(case, drawn_on=_drawn_on(case, dicom, options, warnings))
    drawn = _regions(_parts(chosen), case, options, warnings)
    distinct = tuple({str(warning): warning for warning in warnings}.values())
    return replace(case, warnings=distinct).with_structures(drawn, names)


def _parts(outlines: Iterable[MaskFile]) -> Parts:
    parts: dict[str, dict[str, list[Part]]] = defaultdict(lambda: defaultdict(list))
    for each in outlines:
        parts[each.rater][each.structure or ""].append(Part(each.path, each.written))
    return parts


def read_parts(
    parts: Parts, like: Case, options: DataOptions, warnings: list[DiffosegError]
) -> dict[str, dict[str, Region]]:
    """A tool's structures on the grid of `like`. They must be on the scan that its raters' are."""
    match = options.frame == "match"
    for path, names in _by_file(parts).items():
        if dicom_kind(path) and (contents := contents_of(path)):
            known = like.drawn_on or _scan_of(like) or DrawnOn()
            _check_space(path, contents, names, known, match)
            if match and (series := known.series - {""}) and contents.series not in {"", *series}:
                raise DiffosegError(
                    f"refers to another series than the case {like.id}, such as another phase.",
                    f"Give the outlines of the series {min(series)}. {_IGNORE}",
                    path,
                )
    return _regions(parts, like, options, warnings)


def _by_file(parts: Parts) -> dict[Path, set[str | None]]:
    wanted: dict[Path, set[str | None]] = defaultdict(set)
    for part in (part for own in parts.values() for each in own.values() for part in each):
        wanted[part.path].add(part.written)
    return wanted


def _regions(
    parts: Parts, like: Case, options: DataOptions, warnings: list[DiffosegError]
) -> dict[str, dict[str, Region]]:
    """Each file is opened once, however many raters and structures it holds."""
    found: dict[Part, list[Region]] = defaultdict(list)
    problems: list[DiffosegError] = []
    files = _by_file(parts)

    def read(path: Path) -> tuple[list[DiffosegError], list[DiffosegError]]:
        """Its warnings and its problems."""
        notes, faults = list[DiffosegError](), list[DiffosegError]()
        with collect(faults):
            names = [name for name in files[path] if name is not None]
            regions = list(_read(path, names, like, options, notes))
            is_cut = any(isinstance(each, CutAtEdge) for each in notes)
            for written, region in regions:
                if is_cut and not region.inside.size:  # Two of those would agree fully.
                    cause = f"no slice shows any of {written!r}, so it counts as missing."
                    notes.append(DiffosegError(cause, "Give the whole scan.", path))
                else:
                    found[Part(path, written)].append(region)
        return notes, faults

    # Reading DICOM is Python's own work, which threads cannot share.
    is_dicom = any(file_kind(path) in ("DICOM", None) for path in files)
    for notes, faults in map(read, files) if is_dicom else in_threads(read, list(files)):
        warnings += notes
        problems += faults
    raise_all(problems)
    refuse_cuts(like, warnings)
    dims = like.image.ndim - 1
    return {
        rater: {
            name: union(pieces, dims)
            for name, each in own.items()
            if (pieces := [region for part in each for region in found[part]])
        }
        for rater, own in parts.items()
    }


def _read(
    path: Path, names: list[str], like: Case, options: DataOptions, warnings: list[DiffosegError]
) -> Iterable[tuple[str | None, Region]]:
    """Without `names`, the whole file is one structure."""
    if not names:
        mask, _ = labels_on(like, read_shown(path, options), path, options, warnings)
        region = Region.of(mask)
        if region.inside.size and len(labels := labels_in(mask[region.box])) > 1:
            cause = f"stands for one structure, but holds the labels {some(labels)}."
            fix = "Save a file for each structure, or merge the labels with --set data.threshold=1."
            raise DiffosegError(cause, fix, path)
        return [(None, region)]
    if is_slicers(path):
        shape = like.image.shape[1:]
        return slicer.read(path, names, like.geometry, shape, options.align, warnings)
    from diffoseg.io import rtstruct, seg

    if dicom_kind(path) == "RTSTRUCT":
        return rtstruct.read(path, names, like.geometry, warnings)
    return seg.read(path, names, like.geometry, warnings, options.threshold)


def _scan_of(case: Case) -> DrawnOn | None:
    """None unless the image is DICOM."""
    if case.geometry.grid is None or case.geometry.grid.series is None:
        return None
    scan = identify_dicom(case.geometry.grid.series.files[0])
    return DrawnOn(scan.patient, frozenset([scan.series]), frozenset([scan.frame_of_reference]))


def _drawn_on(
    case: Case,
    files: Iterable[tuple[Path, Contents, Collection[str | None]]],
    options: DataOptions,
    warnings: list[DiffosegError],
) -> DrawnOn:
    """What the raters' files say of the scan. They must fit it, or with no scan each other."""
    scan, match = _scan_of(case), options.frame == "match"
    known = scan or DrawnOn()
    problems: list[DiffosegError] = []
    for path, contents, names in files:
        with collect(problems):
            _check_space(path, contents, names, known, match)
        if scan and match and contents.series not in {"", *scan.series}:
            cause = (
                "refers to another series than the one that it is read on, such as another phase."
            )
            fix = (
                "Add that series, and leave out data.image and data.series. If this one is meant, "
                "pass --set data.frame=ignore."
            )
            warnings.append(DiffosegError(cause, fix, path))
        known = DrawnOn(
            known.patient if patient_key(known.patient) else identify_dicom(path).patient,
            known.series | {contents.series},
            known.frames - {""} or contents.frames_of_reference,
        )
    raise_all(problems)
    return known


def _check_space(
    path: Path, contents: Contents, read: Collection[str | None], known: DrawnOn, match: bool
) -> None:
    """Unless frames of reference must `match`, only the patient is checked."""
    patient = identify_dicom(path).patient
    if not may_be_same(patient_key(patient), patient_key(known.patient)):
        raise DiffosegError(
            f"is of the patient {patient}, but its case is of {known.patient}.",
            "Move it to that patient's case.",
            path,
        )
    frames = known.frames - {""}
    astray = {n: frame for n, frame in contents.frames if n in read and frame not in {"", *frames}}
    if match and frames and astray:
        raise DiffosegError(
            f"is in another frame of reference ({min(astray.values())}) than its case "
            f"({min(frames)}), with {some([repr(name) for name in astray], 3)}.",
            f"Give the series that it was drawn on. {_IGNORE}",
            path,
        )
