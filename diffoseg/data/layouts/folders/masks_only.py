"""Cases that have masks and no image, as CASE/RATER.nrrd or as CASE/RATER/STRUCTURE.nrrd."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations
from pathlib import Path

import numpy as np

from diffoseg.data.dataset import split_named
from diffoseg.data.layouts.folders.dicom_files import Place
from diffoseg.data.layouts.folders.members import (
    Groups,
    Member,
    case_above,
    is_image,
    is_visit,
    of_rater,
)
from diffoseg.data.layouts.search import has_mask_name
from diffoseg.data.options import DataOptions
from diffoseg.data.structure_names import is_target, structure_identity
from diffoseg.io import read_raster
from diffoseg.utils.names import folded
from diffoseg.utils.problems import collect

_MOST_LABELS = 16
_FILES_COMPARED = 4


def as_masks(root: Path, groups: Groups, options: DataOptions) -> Groups:
    """In each folder that has no image, every file is marked as a mask."""
    decided: dict[str, bool] = {}

    def lacks_image(place: Place, members: list[Member]) -> bool:
        if all(each.is_named for each in members):
            return False
        if any(is_image(each, root.joinpath(*place), options.image) for each in members):
            return False
        # Names do not tell scan7.nii beside ana.nii from bo.nii beside ana.nii.
        if not (unsure := [each for each in members if not each.mask_like]):
            return True
        largest = max(unsure, key=_file_size)  # An image packs worse than its masks.
        if largest.name not in decided:
            decided[largest.name] = _holds_labels(largest.path)
        return decided[largest.name]

    bare = {place: own for place, own in groups.items() if lacks_image(place, own)}
    readings = _readings({place: own for place, own in bare.items() if place}, options)
    outlined = {place for place, own in groups.items() if any(each.outlines for each in own)}
    readings = readings - outlined | {
        p for p in bare if p and case_above(p) in outlined - bare.keys()
    }
    cases: Groups = {}
    for place, members in groups.items():
        if place in readings:
            cases.setdefault(case_above(place), []).extend(of_rater(root, place, members))
        else:
            own = [replace(m, mask_like=True) for m in members] if place in bare else members
            cases.setdefault(place, []).extend(own)
    return cases


def _file_size(member: Member) -> int:
    return member.path.stat().st_size if member.path.exists() else 0


def _holds_labels(path: Path) -> bool:
    with collect([]):  # A damaged file is reported when it is read.
        raster = read_raster(path)
        if raster.values.min() < 0 or (raster.colour and raster.values.any(0).mean() > 0.9):
            return False
        values = np.unique(raster.values[raster.values != 0])
        is_whole = np.allclose(values, np.rint(values), atol=0.01)
        return len(values) == 0 or (is_whole and (values[-1] <= _MOST_LABELS or values[0] == 255))
    return True


def _readings(folders: Groups, options: DataOptions) -> set[Place]:
    """Those that are one rater's structures, and not one case's raters."""
    if not folders:
        return set()
    names = {folded(place[-1]) for place in folders}
    files = {member.name for members in folders.values() for member in members}
    named = {folded(name) for name in (*options.raters, *options.observers)}
    wanted = {structure_identity(name) for name in (*options.structures, *options.rename)}
    if named & names or wanted & set(map(structure_identity, files)):
        return set(folders)
    if named & set(map(folded, files)) or all(map(is_visit, names)):
        return set()
    below = {place for place in folders if place[1:] and not split_named(place[-2])}
    counts = Counter(folded(place[-1]) for place in below)
    if 2 * sum(count for count in counts.values() if count > 1) > counts.total():
        return below
    # One case's readings lie as several cases do.
    if len({place[:-1] for place in folders}) > 1 or len(folders) < 2:
        return set()
    is_one_case = (
        all(map(has_mask_name, names))
        or all(map(is_target, files))
        or (len(files) == 1 and bool(below) and not has_mask_name(*files))
        or _overlap_only_across(*list(folders.values())[:2])
    )
    return set(folders) if is_one_case else set()


def _overlap_only_across(first: Sequence[Member], second: Sequence[Member]) -> bool:
    """Raters of one thing overlap, and most organs do not."""
    others = {member.name: member.path for member in second}
    pairs = [(m.path, others[m.name]) for m in first if m.name in others]
    pairs = pairs[:: max(len(pairs) // _FILES_COMPARED, 1)][:_FILES_COMPARED]

    @cache
    def marked(path: Path) -> np.ndarray:
        return read_raster(path).values != 0

    def overlap(one: Path, other: Path) -> bool:
        fits = marked(one).shape == marked(other).shape
        return fits and bool((marked(one) & marked(other)).any())

    with collect([]):
        drawn = [one for one, _ in pairs if marked(one).any()]
        within = [overlap(*pair) for pair in combinations(drawn, 2)]
        across = (overlap(one, other) for one, other in pairs if one in drawn)
        return 2 * sum(within) < len(within) and 2 * sum(across) > len(drawn)
    return False
