"""Named structures: each outline in its bounding box, and what a file of them holds."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from diffoseg.io.geometry import Geometry
from diffoseg.utils.boxes import (
    Box,
    bounding_box,
    box_shape,
    intersection,
    relative,
    shifted,
    whole_box,
)
from diffoseg.utils.errors import DiffosegError

# Each structure is one bit of a label.
MOST_COMBINED = 32
_ROUNDING_MM = 0.06


class Plane(NamedTuple):
    """A slice's closed contours, each (n, 3) in LPS, and the heights between which it lies."""

    contours: Sequence[np.ndarray]
    low: float
    high: float


class Contours(NamedTuple):
    """A structure as it was drawn, with heights along the unit vector `normal`."""

    planes: Sequence[Plane]
    normal: np.ndarray

    def is_like(self, other: "Contours") -> bool:
        """Whether each slice's contours reach as far as the other's, as those of a copy do."""
        own, theirs = (
            [[end(np.concatenate(p.contours), 0) for end in (np.min, np.max)] for p in each.planes]
            for each in (self, other)
        )
        return len(own) == len(theirs) and np.allclose(own, theirs, rtol=0, atol=_ROUNDING_MM)


class Style(NamedTuple):
    """How a file shows a structure. Each part is empty where it does not say.

    Attributes:
        colour: Red, green and blue, from 0 to 255.
        kind: A structure set's type, such as PTV.
        codes: A SEG's category and type, each as its value, scheme and meaning.
    """

    colour: tuple[int, ...] = ()
    kind: str = ""
    codes: tuple[tuple[str, ...], ...] = ()


@dataclass(frozen=True, eq=False)
class Region:
    """`inside` holds booleans for the pixels of `box`. An empty region has an empty box.

    It keeps its `contours` where those say more exactly what was drawn than its pixels do.
    """

    box: Box
    inside: np.ndarray
    contours: Contours | None = None

    @classmethod
    def of(cls, mask: np.ndarray, origin: Box | None = None) -> Self:
        """Where `mask` is not 0. It fills the image, or the box `origin`."""
        box = bounding_box(mask)
        return cls(shifted(box, origin) if origin else box, np.not_equal(mask[box], 0, order="C"))

    @classmethod
    def from_file(cls, values: np.ndarray, start: Sequence[int], geometry: Geometry) -> Self:
        """From a block of (i, j, k) values that starts at `start` of the file's grid."""
        sizes = geometry.file_grid(()).shape
        box = []
        for axis, flipped in zip(geometry.axes, geometry.flipped, strict=True):
            first = sizes[axis] - start[axis] - values.shape[axis] if flipped else start[axis]
            box.append(slice(first, first + values.shape[axis]))
        turned = geometry.from_file(values[None])[0]
        return cls.of(turned, tuple(box[-turned.ndim :]))

    def to_file(self, geometry: Geometry, shape: Sequence[int]) -> tuple[np.ndarray, Box]:
        """(i, j, k) values, and the box of the file's grid that they fill."""
        sizes, sides = geometry.file_grid(shape).shape, {}
        box = (slice(0, 1), *self.box)[-3:]
        for side, axis, flipped in zip(box, geometry.axes, geometry.flipped, strict=True):
            mirrored = slice(sizes[axis] - side.stop, sizes[axis] - side.start)
            sides[axis] = mirrored if flipped else side
        return geometry.to_file(self.inside[None])[0], tuple(sides[axis] for axis in range(3))

    @property
    def size(self) -> int:
        return int(np.count_nonzero(self.inside))

    def volume(self, geometry: Geometry) -> float:
        """With each slice of an uneven series at its real thickness."""
        if not (geometry.is_placed_volume and self.inside.size):
            return self.size * math.prod(geometry.spacing)
        axis, edges = geometry.slice_edges()
        areas = [np.count_nonzero(plane) for plane in np.moveaxis(self.inside, axis, 0)]
        return float(areas @ np.diff(edges)[self.box[axis]]) * math.prod(geometry.spacing)

    def within(self, box: Box) -> np.ndarray:
        mask = np.zeros(box_shape(box), bool)
        if shared := intersection(self.box, box):
            mask[relative(shared, box)] = self.inside[relative(shared, self.box)]
        return mask

    def whole(self, shape: Sequence[int]) -> np.ndarray:
        return self.within(whole_box(shape))


Structures = Mapping[str, Region]


def nothing(dims: int) -> Region:
    return Region.of(np.zeros((1,) * dims, bool))


def common_box(regions: Iterable[Region], dims: int) -> Box:
    boxes = [region.box for region in regions if region.inside.size] or [nothing(dims).box]
    return tuple(
        slice(min(side.start for side in sides), max(side.stop for side in sides))
        for sides in zip(*boxes, strict=True)
    )


def union(regions: Iterable[Region], dims: int) -> Region:
    marked = [region for region in regions if region.inside.size]
    if len(marked) == 1:
        return marked[0]
    box = common_box(marked, dims)
    inside = np.zeros(box_shape(box), bool)
    for region in marked:
        inside[relative(region.box, box)] |= region.inside
    return Region(box, inside)


def held_by(regions: Sequence[Region], needed: int, dims: int) -> Region:
    """The pixels that at least `needed` of them mark."""
    if needed < 2:
        return union(regions, dims)
    box = common_box(regions, dims)
    votes = np.zeros(box_shape(box), np.min_scalar_type(len(regions)))
    for region in regions:
        votes += region.within(box)
    return Region.of(votes >= needed, box) if votes.size else nothing(dims)


def label_name(label: int) -> str:
    """What a class of masks without names is called where a name is needed."""
    return f"label_{label}"


def members(labels: Sequence[int], structures: Sequence[str]) -> dict[str, np.ndarray]:
    """For each structure, which of the classes lie in it, as booleans to index with a mask."""
    if structures:
        return {
            name: np.array([bool(label >> bit & 1) for label in labels])
            for bit, name in enumerate(structures)
        }
    return {label_name(label): np.equal(labels, label) for label in labels[1:]}


@dataclass(frozen=True, eq=False)
class Combinations(Mapping[str, np.ndarray]):
    """Label maps in which bit n of a label stands for the n-th of `names`, made when asked for.

    Only a rater who drew every structure has one, since a missing structure is not an empty one.
    """

    drawn: Mapping[str, Structures]
    names: Sequence[str]
    shape: tuple[int, ...]

    def __contains__(self, rater: object) -> bool:
        return rater in self.drawn and len(self.drawn[str(rater)]) == len(self.names)

    def __iter__(self) -> Iterator[str]:
        return (rater for rater in self.drawn if rater in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, rater: str) -> np.ndarray:
        if rater not in self:
            raise KeyError(rater)
        check_combinable(self.names)
        labels = np.zeros(self.shape, np.min_scalar_type(2 ** len(self.names) - 1))
        for bit, name in enumerate(self.names):
            region = self.drawn[rater][name]
            labels[region.box] |= region.inside * labels.dtype.type(1 << bit)
        return labels


def check_combinable(names: Sequence[str]) -> None:
    if len(names) > MOST_COMBINED:
        raise DiffosegError(
            f"the data has {len(names)} structures, and one model takes up to {MOST_COMBINED}.",
            f"Choose some, as with --set data.structures={names[0]},{names[1]}.",
        )


def told_apart(names: Sequence[str], by_machine: Sequence[bool]) -> list[str]:
    """Namesakes are parts of one structure, but a machine's is no part of a person's."""
    pairs = list(zip(names, by_machine, strict=True))
    by_hand = {name for name, made in pairs if not made}
    return [f"{name} (automatic)" if made and name in by_hand else name for name, made in pairs]


@dataclass(frozen=True)
class Contents:
    """What a file of named structures holds, as far as can be told without its image.

    Attributes:
        drawn: The structures' names, as written. An empty one is here only if a machine made it.
        skipped: What gives no mask, such as a point, each with the reason.
        label, operator: What the file calls itself, and who it says made it.
        series, images: The UIDs of the series that it refers to, and of the images that it lists.
        frames: Each structure's name, with its frame of reference if it has one.
        machine_made: Those of `drawn` that an algorithm made.
    """

    drawn: Sequence[str] = ()
    skipped: Sequence[tuple[str, str]] = ()
    label: str = ""
    operator: str = ""
    series: str = ""
    images: frozenset[str] = frozenset()
    frames: Sequence[tuple[str, str]] = ()
    machine_made: frozenset[str] = frozenset()
    styles: Mapping[str, Style] = field(default_factory=dict, compare=False)

    @property
    def frames_of_reference(self) -> frozenset[str]:
        return frozenset(frame for _, frame in self.frames if frame)
