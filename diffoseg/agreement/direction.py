"""Where observers differ: each one's margin to each side, and their spread over the surface."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from diffoseg.io.geometry import Geometry
from diffoseg.io.regions import Region, common_box, held_by
from diffoseg.metrics.shapes import local_spread

# In LPS.
DIRECTIONS = {
    "left": (1, 0, 0),
    "right": (-1, 0, 0),
    "anterior": (0, -1, 0),
    "posterior": (0, 1, 0),
    "superior": (0, 0, 1),
    "inferior": (0, 0, -1),
}


def reaches(outlines: Sequence[Region], geometry: Geometry) -> np.ndarray:
    """(outlines, DIRECTIONS): how far each goes, from the contours if all have some."""
    if all(each.contours for each in outlines):
        drawn = (each.contours.planes for each in outlines if each.contours)
        points = [np.concatenate([c for plane in own for c in plane.contours]) for own in drawn]
    else:
        points = [geometry.in_space(_row_ends(each)) for each in outlines]
    return np.array([(own @ np.transpose([*DIRECTIONS.values()])).max(0) for own in points])


def _row_ends(region: Region) -> np.ndarray:
    """The first and last voxel of each row, among which is the farthest in any direction."""
    marked = region.inside.any(-1)
    rows, own = np.argwhere(marked), region.inside[marked]
    ends = (own.argmax(1), own.shape[1] - 1 - own[:, ::-1].argmax(1))
    start = [side.start for side in region.box]
    return np.concatenate([np.column_stack([rows, end]) for end in ends]) + start


def margins(
    observers: Mapping[str, Region], candidate: Region | None, geometry: Geometry
) -> dict[str | None, np.ndarray]:
    """How much further each reaches than the other observers' mean. None is the candidate."""
    drawn = {name: each for name, each in observers.items() if each.inside.size}
    if len(drawn) < 2 or not geometry.is_placed_volume:
        return {}
    own = reaches(list(drawn.values()), geometry)
    found: dict[str | None, np.ndarray] = dict(
        zip(drawn, own - (own.sum(0) - own) / (len(own) - 1), strict=True)
    )
    if candidate and candidate.inside.size:
        *theirs, its = reaches([*drawn.values(), candidate], geometry)
        found[None] = its - np.mean(theirs, axis=0)
    return found


class Spread(NamedTuple):
    """The (n, dims) edge pixels of the observers' majority, and the local spread at each."""

    places: np.ndarray
    values: np.ndarray


def spread_of(outlines: Sequence[Region], spacing: Sequence[float]) -> Spread | None:
    """None unless two of them mark something, and they have a majority."""
    drawn = [each for each in outlines if each.inside.size]
    consensus = held_by(drawn, (len(outlines) + 1) // 2, len(spacing))
    if len(drawn) < 2 or not consensus.inside.size:
        return None
    box = common_box(drawn, len(spacing))
    places, values = local_spread(consensus.within(box), [e.within(box) for e in drawn], spacing)
    return Spread(places + [side.start for side in box], values)
