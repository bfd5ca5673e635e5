"""Reading named structures from any kind of file, onto an image's grid."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from diffoseg.data.alignment import CutAtEdge
from diffoseg.data.assembly import Image, read_files
from diffoseg.data.blank_image import blank_case, case_on, refuse_cuts
from diffoseg.data.case import Case
from diffoseg.data.masks import labels_in, mask_view
from diffoseg.data.options import DataOptions
from diffoseg.data.structures import slicer
from diffoseg.data.structures.contents import Contents
from diffoseg.data.structures.regions import Region, union
from diffoseg.io import file_kind, read_raster
from diffoseg.io.exif import as_shown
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
    from diffoseg.io.dicom_identity import identify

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
    dicom: Mapping[Path, Contents],
    options: DataOptions,
    with_masks: bool,
) -> Case:
    """Args:
    names: Every structure of the data set.
    dicom: What each RTSTRUCT and SEG holds. Its series decides where a folder holds several.
    """
    chosen = {r: own for r, own in parts.items() if not options.raters or r in options.raters}
    wanted = _by_file(chosen or parts)
    files = [(path, dicom[path]) for path in wanted if path in dicom]
    if images:
        series = options.series or next((each.series for _, each in files if each.series), None)
        case = read_files(images, {}, options.model_copy(update={"series": series}), False)
    elif masks := [path for path in wanted if path not in dicom]:
        case = blank_case(masks, options)
    else:
        from diffoseg.data.structures.own_grid import own_grid

        case = case_on(own_grid(wanted), files[0][0])
    if not with_masks:
        return case
    warnings = list(case.warnings)
    if files:
        from diffoseg.data.structures.belonging import drawn_on, other_series

        case = replace(case, drawn_on=drawn_on(case, files, options))
        warnings += other_series(case, files) if options.frame == "match" else []
    drawn = _regions(chosen, case, options, warnings)
    distinct = tuple({str(warning): warning for warning in warnings}.values())
    return replace(case, warnings=distinct).with_structures(drawn, names)


def read_parts(
    parts: Parts, like: Case, options: DataOptions, warnings: list[DiffosegError]
) -> dict[str, dict[str, Region]]:
    """A tool's structures, on the grid of the case that they must belong to."""
    for path in _by_file(parts):
        if dicom_kind(path) and (contents := contents_of(path)):
            from diffoseg.data.structures.belonging import check_saved

            check_saved(path, contents, like, options)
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
    for path, names in _by_file(parts).items():
        with collect(problems):
            regions = list(_read(path, names, like, options, warnings))
            is_cut = any(isinstance(each, CutAtEdge) and each.path == path for each in warnings)
            for written, region in regions:
                if is_cut and not region.inside.size:  # Two of those would agree fully.
                    cause = f"no slice shows any of {written!r}, so it counts as missing."
                    warnings.append(DiffosegError(cause, "Give the whole scan.", path))
                else:
                    found[Part(path, written)].append(region)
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
    from diffoseg.data.structures.belonging import to_read_on

    geometry = to_read_on(like.geometry, options)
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
