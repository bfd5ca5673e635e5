"""Whether 3D Slicer's segments can be classes, and which label each name then has."""

from collections import Counter
from collections.abc import Sequence
from itertools import count

from diffoseg.data.layouts.found import MaskFile
from diffoseg.data.reading.legends import Legend, is_default_name
from diffoseg.data.structure_names import StructureNames
from diffoseg.io import slicer
from diffoseg.io.structures import is_slicers
from diffoseg.utils.problems import collect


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
