"""A lesion's growth between two scans, measured at one resolution."""

import math
from dataclasses import dataclass

from diffoseg.data.case import Case
from diffoseg.inference.model import Model
from diffoseg.inference.point_prompts.measuring import measure_lesion
from diffoseg.inference.point_prompts.outlining import Outliner
from diffoseg.inference.point_prompts.points import Point
from diffoseg.inference.point_prompts.resolution import Block, at_one_resolution
from diffoseg.inference.point_prompts.volumes import Growth, Volume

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
    """

    volumes: tuple[Volume | None, Volume | None]
    blur: float

    def growth(self, residual: float = RESIDUAL) -> Growth | None:
        earlier, later = self.volumes
        if earlier is None or later is None:
            return None
        radius = (3 * min(earlier.estimate, later.estimate) / (4 * math.pi)) ** (1 / 3)
        return Growth.between(earlier, later, residual * self.blur / radius)


def compare(model: Model, earlier: Measured, later: Measured) -> Comparison:
    is_ct, diameter = model.profile.scans is not None, max(earlier.diameter, later.diameter)
    blocks = [
        Block.around(each.scan, each.middle, diameter, is_ct, each.thickness)
        for each in (earlier, later)
    ]
    matched = at_one_resolution(*blocks)
    first, second = (
        visit.volume if new is old else _volume_in(new, visit, model)
        for visit, old, new in zip((earlier, later), blocks, matched, strict=True)
    )
    return Comparison((first, second), math.sqrt(sum(block.blur for block in matched)))


def _volume_in(block: Block, visit: Measured, model: Model) -> Volume | None:
    scan, point = block.as_scan(visit.scan)
    return measure_lesion(model, scan, Outliner(model, scan, point)).volume
