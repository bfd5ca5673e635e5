"""Turning a mask file, however it was saved, into integer labels on its image's grid."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from diffoseg.data.case import Case
from diffoseg.data.listing import is_prediction
from diffoseg.data.options import MAX_LABEL, DataOptions
from diffoseg.data.reading import legends
from diffoseg.data.reading.legends import Legend
from diffoseg.io import read_raster
from diffoseg.io.alignment import CutAtEdge, align
from diffoseg.io.geometry import Geometry
from diffoseg.io.interpolation import interpolated
from diffoseg.io.model_made import has_header_mark, is_marked, is_slicer_marked
from diffoseg.io.raster import ANALYZE, Raster, about, as_shown
from diffoseg.io.regions import Region
from diffoseg.utils.boxes import bounding_box, shifted
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import raise_all, some, warn_of

MAX_CLASSES = 127
_NEAR_INTEGER = 0.01
_WHITE = (255, 65535)
# The shares of the border from which a value counts as filling it, and as covering most of it.
_FILLS, _MOST = 0.9, 0.75


def read_mask(path: Path, like: Case, options: DataOptions | None = None) -> np.ndarray:
    """Read any mask file as (*S) label values on the grid of `like`."""
    options = options or DataOptions()
    raster = read_shown(path, options)
    warnings: list[DiffosegError] = []
    mask = np.ascontiguousarray(labels_on(like, raster, path, options, warnings)[0])
    refuse_cuts(like, warnings)
    warn_of(warnings)
    # Where 255 is one class among several, a sample that holds only that class is not binary.
    if mask.max() == 1 and raster.values.max() == 255 and not raster.colour:
        in_use = {label for each in like.masks.values() for label in labels_in(each)}
        if 255 in in_use and 1 not in in_use:
            return mask * np.uint8(255)
    return mask


def read_shown(path: Path, options: DataOptions) -> Raster:
    """As viewers show it, unless the settings say to pass over an EXIF orientation."""
    raster = read_raster(path, fill_gaps=options.fill_gaps)
    return raster if options.exif is False else as_shown(raster)


def labels_on(
    like: Case, raster: Raster, path: Path, options: DataOptions, warnings: list[DiffosegError]
) -> tuple[np.ndarray, Legend]:
    """The labels on the grid of `like`, in the file's order in memory, and the names they have."""
    geometry, shape = like.geometry, like.image.shape[1:]
    is_slicers = any(tag.startswith("Segment") for tag in raster.tags)
    if is_slicers and not raster.values.any():  # Slicer saves one voxel, at no place in particular.
        return np.zeros(shape, np.uint8), {}
    target = geometry.file_grid(shape)
    with about(path, warnings):
        values, legend = _one_channel(raster, path, options, warnings)
        background: float = 0
        # A mask that is cropped to its lesion has no telling border.
        if not (is_slicers or legend) and values.dtype.kind in "iuf":
            if values.size >= math.prod(target.shape):
                background = _background_value(values, options, warnings)
            elif isinstance(options.background, int):
                background = options.background
        if background and options.threshold is None:  # It changes places with 0.
            stored = values
            values = stored.astype(np.result_type(stored, np.min_scalar_type(background)))
            values[stored == background], values[stored == 0] = 0, background
        labels = _integer_labels(values, options.threshold)
        if background and options.threshold is not None and background >= options.threshold:
            labels = 1 - labels
    if ANALYZE in raster.tags and target.placed and options.align != "index":
        cause = "is Analyze 7.5, which has no orientation, so its place on the image is not known."
        fix = "Look at an overlay for swapped left and right, then pass --set data.align=index."
        raise DiffosegError(cause, fix, path)
    mode = "pad" if legends.has_segments(raster) and options.align == "space" else options.align
    placed = align(labels[None], raster.grid, target, path, mode=mode, warnings=warnings)
    turned = geometry.from_file(placed)[0]
    return interpolated_labels(turned, geometry, raster.tags, path, warnings), legend


def labels_in(mask: np.ndarray) -> list[int]:
    """The labels other than 0, rising."""
    top = int(mask.max())
    return [1] * top if top <= 1 else np.unique(mask[mask > 0]).tolist()


def _one_channel(
    raster: Raster, path: Path, options: DataOptions, warnings: list[DiffosegError]
) -> tuple[np.ndarray, Legend]:
    if legends.has_segments(raster):
        return legends.segment_labels(raster, path, options, warnings)
    if _is_inverting(raster) and not any(name.startswith("#") for name in options.legend):
        return _uninverted(raster, options, warnings), {}
    if raster.palette is not None:
        return legends.palette_labels(raster.values[0], raster.palette, options)
    if raster.colour:
        return legends.colour_labels(raster.values, options)
    if len(raster.values) > 1 and not (raster.values == raster.values[0]).all():
        raise DiffosegError(
            f"has {len(raster.values)} channels, but a mask has one.",
            "Save one label per pixel, and one file per rater.",
        )
    is_black_and_white = raster.values.dtype == bool and raster.grid.picture
    return raster.values[0] * np.uint8(255) if is_black_and_white else raster.values[0], {}


def _integer_labels(values: np.ndarray, threshold: float | None) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise DiffosegError(f"holds {values.dtype} values.", "Save integer labels.")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise DiffosegError("holds NaN or infinite values.", "Save background as 0.")
    if threshold is not None:
        # A file that is already 0 and 1 would vanish under a threshold meant for 0 to 255.
        return (values >= (min(threshold, 1) if values.max() <= 1 else threshold)).astype(np.uint8)
    if values.dtype.kind == "f":
        values, unrounded = np.rint(values), values
        # By slice, to spare two more copies of a large volume.
        for exact, whole in zip(unrounded.T, values.T, strict=True):
            if (off := np.abs(exact - whole) > _NEAR_INTEGER).any():
                raise DiffosegError(
                    f"holds fractions such as {exact[off][0]:.3g}, so it is probabilities or an "
                    "interpolated mask, not integer labels.",
                    "Save integer labels, resampling by nearest neighbour, or cut it with "
                    "--set data.threshold=0.5.",
                )
    low, top = (0 if values.dtype.kind in "bu" else values.min()), int(values.max())
    if low < 0 or top > MAX_LABEL:
        raise DiffosegError(
            f"holds values from {int(low)} to {top}, but labels run from 0 to {MAX_LABEL}.",
            "Save background as 0. If this is an image, name it with --set data.image=NAME.",
        )
    if top in _WHITE:
        full = values == top
        if np.count_nonzero(full) == np.count_nonzero(values):
            return full.view(np.uint8)
    labels = values.astype(np.uint8 if top < 256 else np.uint16, copy=False)
    found = labels_in(labels) if top > 1 else []
    if len(found) >= MAX_CLASSES or _looks_blurred(labels, found):
        raise DiffosegError(
            f"holds {len(found)} grey levels ({some(found, 5)}), so it is blurred, "
            "JPEG-compressed or not a mask.",
            f"Export it without smoothing, or cut it with --set data.threshold={top / 2:g}. "
            "If it is an image, name it with --set data.image=NAME.",
        )
    return labels


def _looks_blurred(labels: np.ndarray, found: list[int]) -> bool:
    """Classes fill areas. The greys of a blur are strewn thinly along edges."""
    if len(found) < 3 or found[-1] < 32:
        return False
    solid = np.ones(labels.shape, bool)
    for axis in np.argsort(labels.shape)[-2:]:
        solid &= labels == np.roll(labels, 1, axis)
        solid &= labels == np.roll(labels, -1, axis)
    sizes = np.bincount(labels[labels > 0], minlength=found[-1] + 1)[found]
    cores = np.bincount(labels[solid & (labels > 0)], minlength=found[-1] + 1)[found]
    return bool(np.mean(cores < 0.05 * sizes) > 0.5)


def _border_of(values: np.ndarray) -> np.ndarray:
    """The edge pixels of every slice."""
    axes = sorted(range(values.ndim), key=values.shape.__getitem__)[-2:]
    edges = (values[(slice(None),) * axis + (end,)] for axis in axes for end in (0, -1))
    return np.concatenate([edge.ravel() for edge in edges])


def _is_inverting(raster: Raster) -> bool:
    """Whether viewers show 0 as white and the highest value as black, as ImageJ does by default."""
    if raster.palette is None:
        return raster.white_is_zero and raster.values.dtype.kind in "bu"
    if not (raster.palette[0] == 255).all():
        return False
    used = np.unique(raster.values).astype(int)
    is_ramp = (raster.palette[:256] == np.arange(255, -1, -1)[: len(raster.palette), None]).all()
    return bool(is_ramp or (len(used[used > 0]) <= 1 and not raster.palette[used[used > 0]].any()))


def _uninverted(raster: Raster, options: DataOptions, warnings: list[DiffosegError]) -> np.ndarray:
    """Either the stored values or those shown: some programs mean the one and some the other."""
    stored = raster.values[0]
    if raster.palette is not None:
        shown = raster.palette[stored.astype(int), 0]
        stored = 255 - shown
    else:
        stored = stored * np.uint8(255) if stored.dtype == bool else stored
        shown = ~stored
    if isinstance(options.background, int):
        return shown
    border = _border_of(stored)
    if np.mean(border == 0) >= _MOST:
        return stored
    white = np.iinfo(stored.dtype).max
    fix = f"Pass --set data.background=0 if black is background, or {white} if white is."
    cause = "shows 0 as white"
    if np.mean(border == white) < _MOST:
        cause += ", and neither black nor white fills its border, so either may be the lesion."
        raise DiffosegError(cause, fix)
    if options.background is None:
        cause += ", but black fills its border, so black is read as background."
        warnings.append(DiffosegError(cause, fix))
    return shown


def _background_value(
    values: np.ndarray, options: DataOptions, warnings: list[DiffosegError]
) -> float:
    """The value that is background in a mask that covers its whole image."""
    if options.background == 0:
        return 0
    border, given = _border_of(values), options.background
    if options.threshold is None:
        border = np.rint(border) if border.dtype.kind == "f" else border
    if not (border.any() or isinstance(given, int)):
        return 0
    found, counts = np.unique(border, return_counts=True)
    usual, share = found[counts.argmax()].item(), counts.max() / len(border)
    if given == "border":
        return usual
    if options.threshold is not None:  # JPEG leaves no one value along the border.
        share = np.mean((border >= options.threshold) == (usual >= options.threshold))
    if usual != (given or 0) and share >= (_MOST if usual in _WHITE else _FILLS):
        fix = (
            "If that is the background, pass --set data.background=border, which lets each file's "
            f"border decide, or data.background={usual:g} if all masks are so. "
            + ("If not, ignore this." if given else "If not, pass --set data.background=0.")
        )
        if options.threshold is not None and usual < options.threshold:
            return given or 0
        if given is None and values.min() < values.max():
            shade = "is white" if usual in _WHITE else f"has {usual:g}"
            raise DiffosegError(f"{shade} along its border, and something else inside.", fix)
        warnings.append(DiffosegError(f"has {usual:g} along its border, read as a structure.", fix))
    return given or 0


def interpolated_labels(
    labels: np.ndarray,
    geometry: Geometry,
    tags: Mapping[str, str],
    path: Path,
    warnings: list[DiffosegError],
) -> np.ndarray:
    """Fill each label's skipped slices, unless diffoseg drew the mask: its gaps are meant."""
    if labels.ndim < 3 or not (marked := labels[outer := bounding_box(labels)]).size:
        return labels
    changed = []
    notes: list[DiffosegError] = []
    for label, box in enumerate(ndimage.find_objects(marked), 1):
        if box is not None:
            drawn = Region(shifted(box, outer), marked[box] == label)
            filled = interpolated(drawn, geometry, f"label {label}", path, notes)
            if filled is not drawn:
                changed.append((filled, label))
    if not changed or _is_diffosegs(path, tags):
        return labels
    warnings += notes
    labels = labels.copy()
    # Where two labels claim a voxel, the smaller has it.
    for filled, label in sorted(changed, key=lambda each: -each[0].size):
        labels[filled.box][filled.inside] = label
    return labels


def _is_diffosegs(path: Path, tags: Mapping[str, str]) -> bool:
    if is_marked(path.name) or is_slicer_marked(tags, 0) or has_header_mark(path):
        return True
    # The predictions of earlier releases have no mark, and are known by their folder.
    return any(
        (folder / "summary.json").is_file() and is_prediction([p.name for p in folder.iterdir()])
        for folder in path.parents[:2]
    )


def refuse_cuts(case: Case, warnings: Sequence[DiffosegError]) -> None:
    """With no image, there is no edge at which an outline could rightly be cut."""
    cause = "reaches past the other masks' grid, and the case has no image to give a larger one."
    fix = "Add the image, or save all masks on one grid."
    cuts = [each for each in warnings if isinstance(each, CutAtEdge) and not case.has_image]
    raise_all([DiffosegError(cause, fix, each.path) for each in cuts])
