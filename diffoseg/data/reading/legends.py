"""Masks whose classes are colours or named Slicer segments, turned into label numbers."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress, count
from pathlib import Path

import numpy as np

from diffoseg.data.case import MaskFile
from diffoseg.data.options import DataOptions, set_flag
from diffoseg.data.structure_names import StructureNames
from diffoseg.io import slicer
from diffoseg.io.raster import Raster
from diffoseg.io.structures import is_slicers
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import folded
from diffoseg.utils.problems import collect

Legend = dict[str, int]

_MAX_COLOURS = 16
# Greys this dark cannot be told from black, so they are labels and not display colours.
_DARK = 32


def palette_labels(
    indices: np.ndarray, palette: np.ndarray, options: DataOptions
) -> tuple[np.ndarray, Legend]:
    """Positions in the palette are the labels, unless an optimiser has dealt them out."""
    used = np.unique(indices).astype(int)
    colours = palette[used]
    black = ~colours.any(axis=1)
    grey = (colours == colours[:, :1]).all()
    blank = black.all() and not palette.any()
    dealt = (black & (used > 0)).any() or (grey and (colours.max() < _DARK or used.max() > _DARK))
    named = any(name.startswith("#") for name in options.legend)
    if named or (dealt and not blank and not (black.all() and len(used) > 1)):
        return colour_labels(np.moveaxis(palette[indices.astype(int)], -1, 0), options)
    return indices, {}


def colour_labels(channels: np.ndarray, options: DataOptions) -> tuple[np.ndarray, Legend]:
    """Labels from grey or RGB channels, with or without alpha. Black and clear are background."""
    if len(channels) in (2, 4):
        channels, alpha = channels[:-1], channels[-1]
        if alpha.min() < alpha.max() and not channels.any():
            return np.where(np.isin(alpha, (0, alpha.max())), alpha > 0, alpha), {}
        channels = channels * (alpha > 0)
    known = {name.lower(): label for name, label in options.legend.items() if name[:1] == "#"}
    if options.threshold is not None or (not known and (channels == channels[0]).all()):
        return channels.max(axis=0), {}
    red, green, blue = np.broadcast_to(channels, (3, *channels.shape[1:])).astype(np.int64)
    packed, positions = np.unique(red << 16 | green << 8 | blue, return_inverse=True)
    names = [f"#{colour:06x}" for colour in packed if colour]
    if len(names) > _MAX_COLOURS:
        raise DiffosegError(
            f"has {len(names)} colours, so it is blurred, JPEG-compressed or not a mask.",
            "Export it as PNG without smoothing, or cut it with --set data.threshold=128.",
        )
    if not known and len(names) == 1:
        known = {names[0]: 1}
    _require_names(names, known, "colours")
    labels = np.array([known.get(f"#{colour:06x}", 0) for colour in packed], np.uint16)
    return labels[positions].reshape(red.shape), {name: known[name] for name in names}


def segment_labels(
    raster: Raster, path: Path, options: DataOptions, warnings: list[DiffosegError]
) -> tuple[np.ndarray, Legend]:
    """Flatten the layers of a Slicer segmentation."""
    segments = slicer.segments_in(raster.tags, len(raster.values), path)
    names = [segment.name for segment in segments]
    labels = [segment.value for segment in segments]
    known = {folded(name): label for name, label in options.legend.items() if name[:1] != "#"}
    if known:
        matched = StructureNames([map(folded, names)], {}, list(known))
        keys = [matched(folded(name)) for name in names]
        painted = [(raster.values[each.layer] == each.value).any() for each in segments]
        if sum(painted) == 1 == len(set(known.values())):
            keys = [next(iter(known)) if is_default_name(key) else key for key in keys]
        _require_names(list(compress(keys, painted)), known, "segments")
        labels = [known.get(key, 0) for key in keys]
    elif len(set(labels)) < len(labels):  # Each layer counts from 1.
        labels = list(range(1, len(labels) + 1))
    flat = np.zeros_like(raster.values[0], dtype=np.uint16)
    drawn = {}
    for (name, layer, value, *_), label in zip(segments, labels, strict=True):
        inside = (raster.values[layer] == value) & (label > 0)
        if inside.any():
            drawn[name] = label
        covered = flat[inside]
        clashes = covered[(covered > 0) & (covered != label)]
        if clashes.size and options.overlap == "error":
            raise DiffosegError(
                f"the segments {names[labels.index(clashes[0])]!r} and {name!r} overlap, "
                "but a pixel can have only one label.",
                "Keep both by naming them in data.structures, or choose which wins with "
                "--set data.overlap=first or --set data.overlap=last.",
            )
        flat[inside & (flat == 0) if options.overlap == "first" else inside] = label
    for name in (name for name, label in drawn.items() if not (flat == label).any()):
        cause = f"data.overlap={options.overlap} erases {name!r}, which lies inside other segments."
        fix = "Leave out data.overlap and data.legend to keep every segment whole."
        warnings.append(DiffosegError(cause, fix, path))
    return flat, {folded(name): label for name, label in drawn.items()}


def is_default_name(name: str) -> bool:
    """Slicer's own name for a new segment says nothing of what it shows."""
    return bool(re.fullmatch(r"segment[_ ]?\d+", folded(name)))


def has_segments(raster: Raster) -> bool:
    return "Segment0_ID" in raster.tags or "Segment0_Name" in raster.tags


def _require_names(names: list[str], known: Legend, kind: str) -> None:
    unknown = [name for name in names if name not in known]
    if unknown:
        first = max(known.values(), default=0) + 1
        example = known | {name: label for label, name in enumerate(unknown, first)}
        raise DiffosegError(
            f"nothing says which labels its {kind} {', '.join(unknown)} stand for.",
            f"Name them, for example with {set_flag('legend', example)}.",
        )


def legend_of(files: Sequence[MaskFile]) -> Legend | None:
    """The label of each segment's name. None where labels would lose something.

    A label map can hold neither overlaps, nor that a rater did not draw a structure.
    """
    painted: list[list[slicer.Segment]] = []
    for file in files:
        with collect([]):  # A damaged file is reported when it is read.
            if is_slicers(file.path) and (contents := file.contents):
                if slicer.has_overlaps(file.path) or contents.machine_made - set(contents.drawn):
                    return None
                segments = slicer.segments_of(file.path)
                painted.append([each for each in segments if each.name in contents.drawn])
    names = StructureNames(([each.name for each in own] for own in painted), {})
    votes = Counter((names(each.name), each.value) for own in painted for each in own)
    has_numbers = not all(is_slicers(file.path) for file in files)
    given = [name for name in names.spellings if not is_default_name(name)]
    if len(given) < 2 and all(len(own) < 2 for own in painted):
        if any(c.skipped and not c.drawn for c in (file.contents for file in files) if c):
            return None
        found = {label for _, label in votes}
        labels = dict.fromkeys(names.spellings, min(found) if len(found) == 1 else 1)
        if not given and len(found) < 2:
            return {}
    elif has_numbers:
        labels = dict(votes.keys())
        # Where the files disagree, nothing says which of them the numbered masks follow.
        if len(set(labels.values())) < len(votes):
            return {}
    elif any(len({names(each.name) for each in own}) < len(names.spellings) for own in painted):
        return None
    else:
        labels = _one_each(votes)
    return {each.name: labels[names(each.name)] for own in painted for each in own}


def _one_each(votes: Counter[tuple[str, int]]) -> Legend:
    """Each name's commonest label that no other name has taken."""
    labels: Legend = {}
    for (name, label), _ in votes.most_common():
        if name not in labels and label not in labels.values():
            labels[name] = label
    for name, _ in votes:
        labels.setdefault(name, next(label for label in count(1) if label not in labels.values()))
    return labels
