"""From LIDC's outlines to masks, and from readers' separate annotations to nodules."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from diffoseg.data.layouts.lidc_dicom.readings import Annotation
from diffoseg.io.contours import centres_on, inside_polygons

_SHRINK = 0.9
_SMALLEST_TOLERANCE = 0.1


@dataclass(frozen=True)
class Placed:
    """An annotation, with the index of the slice that each outline lies on."""

    annotation: Annotation
    slices: tuple[int, ...]

    @cached_property
    def points(self) -> np.ndarray:
        """(n, 3) slices, rows and columns."""
        pairs = zip(self.slices, self.annotation.outlines, strict=True)
        return np.concatenate([np.insert(o.points.astype(int), 0, k, axis=1) for k, o in pairs])

    def draw(self, start: Sequence[int], shape: Sequence[int]) -> np.ndarray:
        """The mask in the block of `shape` whose first voxel is `start`."""
        mask = np.zeros(shape, bool)
        pairs = zip(self.slices, self.annotation.outlines, strict=True)
        for index, outline in sorted(pairs, key=lambda pair: not pair[1].inclusion):
            plane = mask[index - start[0]]
            points = outline.points.astype(int) - start[1:]
            plane[inside_polygons([points], np.array(plane.shape))] = outline.inclusion
            plane[*centres_on(points).T] = False  # An outline lies just outside what it marks.
        return mask


def group_annotations(placed: Sequence[Placed], tolerance: float, most: int) -> list[list[Placed]]:
    """Join annotations whose outlines come within `tolerance` voxels of each other.

    The tolerance shrinks while a group has more than `most` members. Groups that never part are
    returned as they are, and masks that mostly overlap are always joined.
    They come in order of their lowest slice.
    """
    points = [each.points for each in placed]
    gaps = np.zeros((len(placed), len(placed)))
    for first, own in enumerate(points):
        tree = KDTree(own)
        for second in range(first):
            gaps[first, second] = gaps[second, first] = tree.query(points[second])[0].min()
    while True:
        count, members = connected_components(gaps <= tolerance, directed=False)
        if np.bincount(members).max() <= most or tolerance < _SMALLEST_TOLERANCE:
            break
        tolerance *= _SHRINK
    # A part that lies inside another reader's outline may come nowhere near that outline.
    joined = members[:, None] == members
    for first, second in combinations(range(len(placed)), 2):
        joined[first, second] = joined[first, second] or _is_part(placed[first], placed[second])
    count, members = connected_components(joined, directed=False)
    groups = [
        [placed[i] for i in np.flatnonzero(members == group).tolist()] for group in range(count)
    ]
    return sorted(groups, key=lambda group: min(min(each.slices) for each in group))


def _is_part(one: Placed, other: Placed) -> bool:
    """Whether most of the smaller of two masks lies in the larger."""
    lows, highs = ([end(each.points, axis=0) for each in (one, other)] for end in (np.min, np.max))
    if (np.maximum(*lows) > np.minimum(*highs)).any():
        return False
    start = np.minimum(*lows)
    first, second = (each.draw(start, np.maximum(*highs) + 1 - start) for each in (one, other))
    return bool((first & second).sum() > min(first.sum(), second.sum()) / 2)
