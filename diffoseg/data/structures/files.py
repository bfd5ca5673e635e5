"""Reading named structures from any kind of file, onto an image's grid."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from diffoseg.data.assembly import Image, read_files
from diffoseg.data.blank_image import blank_case, case_on, refuse_cuts
from diffoseg.data.case import Case
from diffoseg.data.geometry import Geometry
from diffoseg.data.identifiers import may_be_same, patient_key
from diffoseg.data.io import file_kind, read_raster
from diffoseg.data.io.exif import as_shown
from diffoseg.data.masks import labels_in, mask_view
from diffoseg.data.options import DataOptions
from diffoseg.data.structures import slicer
from diffoseg.data.structures.contents import Contents
from diffoseg.data.structures.regions import Region, union
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all, some

if TYPE_CHECKING:
    from diffoseg.data.io.dicom_identity import DicomIdentity


class Part(NamedTuple):
    """Where a structure is kept: under `written` in a file of several, or else in a whole file."""

    path: Path
    written: str | None = None


# By rater and structure.
Parts = Mapping[str, Mapping[str, Sequence[Part]]]


def dicom_kind(path: Path) -> str | None:
    """ "RTSTRUCT" or "SEG", if it is one."""
    if file_kind(path) != "DICOM":
        return None
    from diffoseg.data.io.dicom_identity import identify

    return identify(path).outlines or None


def is_slicers(path: Path) -> bool:
    return path.name.lower().endswith(slicer.SUFFIX)


def contents_of(path: Path) -> Contents | None:
    """None for a file that names no structures."""
    if is_slicers(path):
        return slicer.contents(path)
    if (kind := dicom_kind(path)) is None:
        return None
    from diffoseg.data.structures import rtstruct, seg

    return rtstruct.contents(path) if kind == "RTSTRUCT" else seg.contents(path)


def read_structures(
    images: Sequence[Image],
    parts: Parts,
    names: tuple[str, ...],
    referred: Mapping[Path, str],
    options: DataOptions,
    with_masks: bool,
) -> Case:
    """Args:
    names: Every structure of the data set.
    referred: The series that each file refers to, which decides where a folder holds several.
    """
    chosen = {r: own for r, own in parts.items() if not options.raters or r in options.raters}
    files = [part.path for own in (chosen or parts).values() for p in own.values() for part in p]
    series = {path: referred[path] for path in files if referred.get(path)}
    if images:
        wanted = options.series or next(iter(series.values()), None)
        case = read_files(images, {}, options.model_copy(update={"series": wanted}), False)
    else:
        case = _without_image(list(dict.fromkeys(files)), options)
    if not with_masks:
        return case
    warnings = list(case.warnings)
    if options.frame == "match" and (scan := _scan_of(case)):
        warnings += [
            DiffosegError(
                "refers to another series than the one that it is read on, such as another phase.",
                "Add that series, and leave out data.image and data.series. If this one is meant, "
                "pass --set data.frame=ignore.",
                path,
            )
            for path, uid in series.items()
            if uid != scan.series
        ]
    drawn = read_parts(chosen, case, options, warnings)
    distinct = tuple({str(warning): warning for warning in warnings}.values())
    return replace(case, warnings=distinct).with_structures(drawn, names)


def _without_image(files: Sequence[Path], options: DataOptions) -> Case:
    if not (dicom := [path for path in files if dicom_kind(path)]):
        return blank_case(files, options)
    from diffoseg.data.structures.own_grid import check_alike, own_grid

    contents = map(contents_of, dicom if options.frame == "match" else ())
    check_alike(dicom, [each.frames_of_reference for each in contents if each])
    if masks := [path for path in files if path not in dicom]:
        return blank_case(masks, options)
    return case_on(own_grid(dicom), dicom[0])


def _scan_of(case: Case) -> "DicomIdentity | None":
    if case.geometry.grid is None or case.geometry.grid.series is None:
        return None
    from diffoseg.data.io.dicom_identity import identify

    return identify(case.geometry.grid.series.files[0])


def _matched(path: Path, like: Case, options: DataOptions) -> Geometry:
    """The geometry to read DICOM outlines on. Another patient's are refused."""
    from diffoseg.data.io.dicom_identity import identify

    grid, scan = like.geometry.grid, _scan_of(like)
    if grid is None or grid.series is None or scan is None:
        return like.geometry
    if not may_be_same(patient_key(patient := identify(path).patient), patient_key(scan.patient)):
        raise DiffosegError(
            f"is of the patient {patient}, but the scan in {like.path} is of {scan.patient}.",
            "Give the scan that it was drawn on.",
            path,
        )
    if options.frame == "match":
        return like.geometry
    unframed = replace(grid.series, frame_of_reference="")
    return replace(like.geometry, grid=replace(grid, series=unframed))


def read_parts(
    parts: Parts, like: Case, options: DataOptions, warnings: list[DiffosegError]
) -> dict[str, dict[str, Region]]:
    """Each file is opened once, however many raters and structures it holds."""
    wanted: dict[Path, set[str | None]] = defaultdict(set)
    for part in (part for own in parts.values() for each in own.values() for part in each):
        wanted[part.path].add(part.written)
    found: dict[Part, list[Region]] = defaultdict(list)
    problems: list[DiffosegError] = []
    for path, names in wanted.items():
        with collect(problems):
            for written, region in _read(path, names, like, options, warnings):
                found[Part(path, written)].append(region)
    raise_all(problems)
    refuse_cuts(like, warnings)
    dims = like.image.ndim - 1
    return {
        rater: {
            name: union((region for part in each for region in found[part]), dims)
            for name, each in own.items()
        }
        for rater, own in parts.items()
    }


def _read(
    path: Path,
    wanted: Collection[str | None],
    like: Case,
    options: DataOptions,
    warnings: list[DiffosegError],
) -> Iterable[tuple[str | None, Region]]:
    names = [name for name in wanted if name is not None]
    if not names:
        return _whole_file(path, like, options, warnings)
    if is_slicers(path):
        return slicer.read(
            path, names, like.geometry, like.image.shape[1:], options.align, warnings
        )
    from diffoseg.data.structures import rtstruct, seg

    geometry = _matched(path, like, options)
    if dicom_kind(path) == "RTSTRUCT":
        return rtstruct.read(path, names, geometry, warnings)
    return seg.read(path, names, geometry, warnings, options.threshold)


def _whole_file(
    path: Path, like: Case, options: DataOptions, warnings: list[DiffosegError]
) -> Iterator[tuple[None, Region]]:
    raster = read_raster(path, fill_gaps=options.fill_gaps)
    raster = raster if options.exif is False else as_shown(raster)
    mask, _ = mask_view(raster, like.geometry, like.image.shape[1:], path, options, warnings)
    region = Region.of(mask)
    if region.inside.size and len(labels := labels_in(mask[region.box])) > 1:
        raise DiffosegError(
            f"stands for one structure, but holds the labels {some(labels)}.",
            "Save a file for each structure, or merge the labels with --set data.threshold=1.",
            path,
        )
    yield None, region
