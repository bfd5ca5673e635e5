"""A lesion's growth between two scans, measured at one resolution."""

import math
from dataclasses import dataclass

from diffoseg.data.case import Case
from diffoseg.model import Model
from diffoseg.nodules.measuring import measure_lesion
from diffoseg.nodules.outlining import Outliner
from diffoseg.nodules.points import Point
from diffoseg.nodules.resolution import Block, at_one_resolution
from diffoseg.nodules.volumes import Growth, Volume

# The error that matching leaves in the log of a ratio, per added blur over the lesion's radius.
RESIDUAL = 0.3


@dataclass(frozen=True)
class Measured:
    """A lesion as measured in one scan. `middle` is in LPS millimetres, whatever the click was."""

    scan: Case
    middle: Point
    diameter: float
    volume: Volume
    thickness: float | None = None


@dataclass(frozen=True)
class Comparison:
    """Attributes:
    volumes: The earlier and the later, at the common resolution. None where that hides the lesion.
    blur: The standard deviation, in millimetres, of what was added to the scans to match them.
    merged: At that resolution the lesion runs into a larger one.
    """

    volumes: tuple[Volume | None, Volume | None]
    blur: float
    merged: bool = False

    def growth(self, residual: float = RESIDUAL) -> Growth | None:
        earlier, later = self.volumes
        if earlier is None or later is None:
            return None
        radius = min(_radius(earlier), _radius(later))
        return Growth.between(earlier, later, residual * self.blur / radius)


def compare(model: Model, earlier: Measured, later: Measured) -> Comparison:
    is_ct, diameter = model.profile.scans is not None, max(earlier.diameter, later.diameter)
    blocks = [
        Block.around(each.scan, each.middle, diameter, is_ct, each.thickness)
        for each in (earlier, later)
    ]
    matched = at_one_resolution(*blocks)
    (first, lost_first), (second, lost_second) = (
        (own.volume, False) if new is old else _volume_in(new, own, model)
        for own, old, new in zip((earlier, later), blocks, matched, strict=True)
    )
    blur = math.sqrt(sum(block.blur for block in matched))
    return Comparison((first, second), blur, lost_first or lost_second)


def _volume_in(block: Block, own: Measured, model: Model) -> tuple[Volume | None, bool]:
    """Also whether that is the volume of something larger, whose middle is outside the lesion."""
    scan, point = block.as_scan(own.scan)
    found = measure_lesion(model, scan, Outliner(model, scan, point))
    if found.volume is None:
        return None, False
    reach = _radius(own.volume) + block.spacing.max() / 2
    has_moved = bool(math.dist(found.middle(scan), point) > reach)
    return found.volume, has_moved and found.volume.estimate > 2 * own.volume.estimate


def _radius(volume: Volume) -> float:
    return (3 * volume.estimate / (4 * math.pi)) ** (1 / 3)
