"""Reading named structures from any kind of file, onto an image's grid."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from diffoseg.data.assembly import read_files
from diffoseg.data.case import Case
from diffoseg.data.io import file_kind, read_raster
from diffoseg.data.io.exif import as_shown
from diffoseg.data.masks import labels_in, mask_view
from diffoseg.data.options import DataOptions
from diffoseg.data.structures import slicer
from diffoseg.data.structures.contents import Contents
from diffoseg.data.structures.regions import Region, union
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all, some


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
    images: Sequence[Path],
    parts: Parts,
    names: tuple[str, ...],
    series: str | None,
    options: DataOptions,
    with_masks: bool,
) -> Case:
    """Args:
    names: Every structure of the data set.
    series: The one that the files refer to, which decides where a folder holds several.
    """
    case = read_files(
        images, {}, options.model_copy(update={"series": options.series or series}), False
    )
    if not with_masks:
        return case
    chosen = {r: own for r, own in parts.items() if not options.raters or r in options.raters}
    warnings = list(case.warnings)
    drawn = read_parts(chosen, case, options, warnings)
    distinct = tuple({str(warning): warning for warning in warnings}.values())
    return replace(case, warnings=distinct).with_structures(drawn, names)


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
        return slicer.read(path, names, like.geometry, like.image.shape[1:], options.align)
    from diffoseg.data.structures import rtstruct, seg

    if dicom_kind(path) == "RTSTRUCT":
        return rtstruct.read(path, names, like.geometry, warnings)
    return seg.read(path, names, like.geometry, warnings, options.threshold)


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
