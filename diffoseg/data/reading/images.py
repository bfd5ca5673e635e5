"""Building a Case from an image's and its masks' pixels, whichever layout holds them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from diffoseg.data.case import Case, Image, SeriesFiles, Source
from diffoseg.data.options import DataOptions
from diffoseg.data.reading.blank_image import blank_case, case_on
from diffoseg.data.reading.masks import labels_on, refuse_cuts
from diffoseg.io import read_grid, read_raster, split_suffix
from diffoseg.io.alignment import align
from diffoseg.io.geometry import standard_geometry
from diffoseg.io.raster import Raster, as_shown
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all

# More planes than this beside a 2-D mask are a volume with a wrong mask, not channels.
_MAX_STACKED_CHANNELS = 4


def file_source(path: Image, series: str | None = None, fill_gaps: bool = False) -> Source:
    if isinstance(path, SeriesFiles):
        from diffoseg.io.dicom import read_dicom

        return Source(path.folder, partial(read_dicom, path.files, series, fill_gaps))
    return Source(path, partial(read_raster, path, series, fill_gaps=fill_gaps))


def read_files(
    images: Sequence[Image], masks: Mapping[str, Path], options: DataOptions, with_masks: bool
) -> Case:
    """A case whose channels and masks each have a file."""
    channels = [file_source(image, options.series, options.fill_gaps) for image in images]
    sources = {rater: file_source(path, None, options.fill_gaps) for rater, path in masks.items()}
    return assemble(channels, sources, options, with_masks)


def assemble(
    images: Sequence[Source], masks: Mapping[str, Source], options: DataOptions, with_masks: bool
) -> Case:
    """Read and check a case, raising all its problems together. The caller names it."""
    problems: list[DiffosegError] = []
    chosen = {r: mask for r, mask in masks.items() if not options.raters or r in options.raters}
    if images:
        case, turning = _image_case(images, masks, options, problems)
    else:
        case = blank_case([mask.path for mask in (chosen or masks).values()], options)
        turning = options.exif is not False
    labels, warnings, binary = {}, list(case.warnings) if case else [], []
    legend: set[tuple[str, int]] = set()
    for rater, source in chosen.items() if with_masks else ():
        with collect(problems):
            mask = source.read()
            if turning and mask.orientation != 1:
                warnings += [_turned(source.path)] if options.exif is None else []
                mask = as_shown(mask)
            # Where the image is damaged, a mask can still be checked on its own grid.
            like = case or case_on(mask.grid, source.path)
            labels[rater], names = labels_on(like, mask, source.path, options, warnings)
            labels[rater] = np.ascontiguousarray(labels[rater])
            legend.update(names.items())
            if not names and labels[rater].max() == 1 and mask.values.max() == 255:
                binary.append(rater)
    raise_all(problems)
    assert case is not None
    refuse_cuts(case, warnings)
    return replace(
        case,
        masks=labels,
        legend=frozenset(legend),
        warnings=tuple(warnings),
        black_and_white=tuple(binary),
    )


def _image_case(
    images: Sequence[Source],
    masks: Mapping[str, Source],
    options: DataOptions,
    problems: list[DiffosegError],
) -> tuple[Case | None, bool]:
    """None if a channel cannot be read. Also says whether EXIF orientations are applied."""
    warnings: list[DiffosegError] = []
    rasters: list[Raster] = []
    turning = options.exif is not False
    for source in images:
        with collect(problems):
            raster = source.read()
            warnings += raster.warnings
            if raster.orientation != 1 and options.exif is None:
                turning = _turns(raster, source.path, masks, warnings)
            raster = _plain_channels(as_shown(raster) if turning else raster, options)
            rasters.append(raster if images[1:] else _unstack_channels(raster, masks, options))
            _check_intensities(raster.values, source.path)
    if len(rasters) < len(images):
        return None, turning
    grid, channels = rasters[0].grid, []
    geometry = standard_geometry(grid)
    for (path, _), raster in zip(images, rasters, strict=True):
        with collect(problems):
            moved = align(raster.values, raster.grid, grid, path, mode=options.align, may_pad=False)
            channels.append(geometry.from_file(moved))
    image = channels[0] if len(channels) == 1 else np.concatenate(channels)
    dtype = np.uint8 if image.dtype == bool else image.dtype.newbyteorder("=")
    image = np.ascontiguousarray(image, dtype)
    return Case("", "", image, {}, geometry, images[0].path, warnings=tuple(warnings)), turning


def _turns(
    image: Raster, path: Path, masks: Mapping[str, Source], warnings: list[DiffosegError]
) -> bool:
    """Whether to apply EXIF orientations. Some drawing programs do and some do not."""
    shapes = set()
    for source in masks.values():
        with collect([]):  # A damaged mask is reported when it is read as one.
            shapes.add(as_shown(source.read()).grid.shape)
    if shapes == {image.grid.shape} != {as_shown(image).grid.shape}:
        cause = "has an EXIF orientation, but its masks fit it only as stored, so it is not turned."
        warnings.append(DiffosegError(cause, "Pass --set data.exif=false to say so.", path))
        return False
    warnings.append(_turned(path))
    return True


def _turned(path: Path) -> DiffosegError:
    return DiffosegError(
        "is turned as its EXIF orientation says, as viewers show it.",
        "Pass --set data.exif=false if the masks were drawn on it unturned, or true if not.",
        path,
    )


def _plain_channels(raster: Raster, options: DataOptions) -> Raster:
    """Drop alpha, and the two spare channels of a grey picture saved in colour."""
    if raster.palette is not None:
        values = np.moveaxis(raster.palette[raster.values[0].astype(int)], -1, 0)
    elif raster.colour:
        values = raster.values[:3] if len(raster.values) >= 3 else raster.values[:1]
    else:
        return raster
    grey = options.channels != 3 and (values == values[0]).all()
    return Raster(values[:1] if grey else values, raster.grid)


def _unstack_channels(raster: Raster, masks: Mapping[str, Source], options: DataOptions) -> Raster:
    """QUBIQ stores a 2-D image's channels along a spatial axis. Its 2-D masks give that away."""
    grid = raster.grid
    depth = min(grid.shape)
    if len(raster.values) > 1 or depth == 1:
        return raster
    axis = max(axis for axis in range(3) if grid.shape[axis] == depth)
    plane = (*grid.shape[:axis], *grid.shape[axis + 1 :], 1)
    shapes = set()
    if options.channels is None and depth <= _MAX_STACKED_CHANNELS:
        for source in masks.values():
            with collect([]):  # A damaged mask is reported when it is read as one.
                is_nifti = split_suffix(source.path.name)[1] == "NIfTI"
                shapes.add((read_grid(source.path) if is_nifti else source.read().grid).shape)
    if options.channels != depth and shapes != {plane}:
        return raster
    values = np.moveaxis(raster.values[0], axis, 0)[..., None]
    return Raster(values, replace(grid, shape=plane, ndim=2, placed=grid.placed and axis == 2))


def _check_intensities(values: np.ndarray, path: Path) -> None:
    if values.dtype.kind not in "biuf":
        raise DiffosegError(f"holds {values.dtype} values.", "Save real intensities.", path)
    if values.dtype.kind == "f" and not np.isfinite([values.min(), values.max()]).all():
        raise DiffosegError(
            f"holds {np.count_nonzero(~np.isfinite(values)):,} NaN or infinite values.",
            "Replace them with the background intensity.",
            path,
        )


def series_by_slice(source: Path | Sequence[Path], options: DataOptions) -> Case | None:
    """None unless each of the case's slices is one grey file of the series."""
    from diffoseg.io.dicom import Stack, open_stack, read_stack

    volume = open_stack(source, options.series, options.fill_gaps)
    geometry = standard_geometry(volume.grid)
    plain = options.channels is None and min(volume.grid.shape) > _MAX_STACKED_CHANNELS
    if not plain or geometry.axes[0] != 2 or len({s.path for s in volume.slices[:2]}) < 2:
        return None
    order = (volume.nearest or range(len(volume.slices)))[:: -1 if geometry.flipped[0] else 1]

    @cache
    def decoded(position: int) -> np.ndarray:
        values = read_stack(Stack([volume.slices[position]], volume.grid)).values
        _check_intensities(values, volume.slices[position].path)
        return geometry.from_file(values)[:, 0]

    if len(decoded(order[0])) > 1:
        return None
    image = geometry.from_file(np.broadcast_to(np.float32("nan"), (1, *volume.grid.shape)))
    path = source if isinstance(source, Path) else source[0].parent
    case = Case("", "", image, {}, geometry, path, warnings=volume.warnings())
    return replace(case, read_slice=lambda index: decoded(order[index]))
