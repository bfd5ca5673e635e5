"""The size of the lesion at a point. Nothing in it is random."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from diffoseg.data.case import Case
from diffoseg.io.regions import Region
from diffoseg.metrics.fusion import most_frequent
from diffoseg.metrics.packing import pack
from diffoseg.model import Model
from diffoseg.nodules.outlining import Outliner
from diffoseg.nodules.points import Point, from_ras, point_text
from diffoseg.nodules.sizes import longest_diameter
from diffoseg.nodules.surroundings import Surroundings
from diffoseg.nodules.volumes import LEVEL, Volume
from diffoseg.utils.boxes import Box
from diffoseg.utils.errors import DiffosegError

VESSEL = "likely a vessel"
_READERS = 48
# A ball that is cut where it has this share of its widest section lacks a tenth of its volume.
_WIDE = 0.65
# A step of so many of the grid's slices leaves one of them with no slice of its own.
_GAP = 1.5
# In millimetres.
_THICK_SLICE, _MASS = 3.01, 30
# Smaller solid nodules look as faint, because they fill only a part of each voxel.
_GROUND_GLASS, _LEAST_GROUND_GLASS = 0.6, 8


@dataclass(frozen=True)
class Measurement:
    """Attributes:
    probability: That a reader would outline a lesion here.
    volume: If they did. None where nothing was found.
    outline: The voxels that most readers mark, and as many as make up that volume.
    panel: The outlines that it was estimated from, from tight to generous.
    part_missing: The scan ends where the lesion is still wide, or lacks slices through it.
    """

    probability: float
    volume: Volume | None
    diameter: float | None
    outline: Region
    panel: tuple[Box, np.ndarray]
    warnings: tuple[str, ...]
    calibrated: bool
    faintness: float = 0.0
    part_missing: bool = False

    def consensus(self, box: Box, samples: np.ndarray) -> tuple[Box, np.ndarray]:
        """The most frequent class among the samples that outline the lesion.

        Like the volume, it is what readers draw if they call it a lesion. It is empty only where
        nothing was found: if the samples agree on no voxel, it is the measured outline.
        """
        marking = samples[samples.any((1, 2, 3))]
        if len(marking):
            agreed = most_frequent(pack(marking, int(marking.max()) + 1)).labels(0)
            if agreed.any():
                return box, agreed
        if self.volume is None:
            return box, np.zeros_like(samples[0])
        drawn = self.panel[1]
        commonest = drawn.dtype.type(np.bincount(drawn[drawn > 0]).argmax())
        return self.outline.box, commonest * self.outline.inside

    def middle(self, scan: Case) -> Point:
        """The outline's centroid in LPS millimetres."""
        index = np.argwhere(self.outline.inside).mean(0) + [side.start for side in self.outline.box]
        return tuple((scan.geometry.affine[:3] @ [*index, 1]).tolist())

    def summary(self) -> dict[str, Any]:
        """The figures as every file and the screen give them."""
        volume = self.volume
        return {
            "probability": round(self.probability, 2),
            "volume": volume and round(volume.estimate, 1),
            "volume_low": volume and round(volume.low, 1),
            "volume_high": volume and round(volume.high, 1),
            "level": LEVEL,
            "calibrated": self.calibrated,
            "diameter": self.diameter and round(self.diameter, 1),
            "warnings": list(self.warnings),
        }


def measure_lesion(model: Model, scan: Case, outliner: Outliner) -> Measurement:
    box, panel = outliner.panel(_READERS)
    voxel, is_lung = float(np.prod(scan.geometry.spacing)), model.profile.scans is not None
    calibration = model.calibration if scan.image.ndim == 4 else None
    votes, counts = np.count_nonzero(panel, 0), np.count_nonzero(panel.reshape(len(panel), -1), 1)
    if outliner.lesion is None or not votes.any():
        warnings = (
            "no nodule was found here",
            *_if_gap(box, scan),
            *_if_ras(model, scan, outliner),
        )
        return Measurement(0.0, None, None, Region.of(votes, box), (box, panel), warnings, False)
    around = Surroundings(scan, _typical(box, panel))
    faintness = around.faintness if is_lung else 0.0
    support = outliner.lesion.support
    volume = Volume.of(counts[counts > 0] * voxel, voxel, faintness, calibration, support)
    outline = Region.of(_most_marked(votes, round(volume.estimate / voxel)), box)
    diameter = longest_diameter(outline.inside, scan.geometry)
    step = max(scan.geometry.spacing)
    vessel = is_lung and around.is_vessel
    is_thick, gaps = is_lung and step > _THICK_SLICE, _if_gap(outline.box, scan)
    part_missing = bool(gaps) or _is_cut_across(outline, scan)
    doubts = {
        "cut by the edge of the scan, so a part may be missing": _is_cut(outline.box, scan),
        f"thick slices ({step:.3g} mm)": is_thick,
        VESSEL: vessel,
        "metal beside it": is_lung and around.has_metal,
        "ground glass, which readers often outline larger": (
            faintness > _GROUND_GLASS and diameter > _LEAST_GROUND_GLASS
        ),
        f"over {_MASS} mm, so it may be outlined too small": is_lung and diameter > _MASS,
    }
    found = gaps + [text for text, holds in doubts.items() if holds]
    return Measurement(
        support,
        volume,
        diameter,
        outline,
        (box, panel),
        (*found, *(_if_ras(model, scan, outliner) if vessel else ())),
        calibration is not None and not (part_missing or vessel or is_thick),
        faintness,
        part_missing,
    )


def _typical(box: Box, panel: np.ndarray) -> Region:
    votes = np.count_nonzero(panel, 0)
    return Region.of(votes >= max(votes.max() / 2, 1), box)


def _most_marked(votes: np.ndarray, count: int) -> np.ndarray:
    # Of voxels with equal votes, those beside more votes go first.
    rank = votes + ndimage.uniform_filter(votes / votes.max(), 3, mode="constant") / 2
    chosen = np.zeros(votes.shape, bool)
    chosen.flat[np.argsort(-rank, axis=None, kind="stable")[: max(count, 1)]] = True
    return chosen & (rank > 1e-6)


def _is_cut(box: Box, scan: Case) -> bool:
    sides = zip(box[::-1], scan.image.shape[:0:-1], strict=False)
    return any(side.start == 0 or side.stop == length for side, length in sides)


def _is_cut_across(outline: Region, scan: Case) -> bool:
    """Whether the outline meets an edge of the scan with most of its widest cross-section."""
    for axis, (side, length) in enumerate(zip(outline.box, scan.volume_shape, strict=True)):
        areas = np.moveaxis(outline.inside, axis, 0).sum((1, 2))
        ends = areas[0] * (side.start == 0), areas[-1] * (side.stop == length)
        if length > 1 and max(ends) > _WIDE * areas.max():
            return True
    return False


def _if_gap(box: Box, scan: Case) -> list[str]:
    """A warning if a slice in `box` borders on a gap in its series, which repeats of it fill."""
    geometry = scan.geometry
    if not (geometry.grid and (series := geometry.grid.series) and series.shown):
        return []
    axis = geometry.axes.index(2)
    shown = series.shown[:: -1 if geometry.flipped[axis] else 1][box[axis]]
    positions = series.positions[max(min(shown) - 1, 0) : max(shown) + 2]
    widest = np.linalg.norm(np.diff(positions, axis=0), axis=1).max()
    if widest < _GAP * np.linalg.norm(geometry.grid.affine[:3, 2]):
        return []
    return [f"slices are missing here (a step of {widest:.3g} mm)"]


def _if_ras(model: Model, scan: Case, outliner: Outliner) -> list[str]:
    """A warning if the same numbers, read as RAS, point at a lesion."""
    point = from_ras(outliner.point)
    try:
        other = Outliner(model, scan, point)
    except DiffosegError:
        return []
    typical = _typical(*other.panel(_READERS // 3))
    if not typical.size or (model.profile.scans and Surroundings(scan, typical).is_vessel):
        return []
    return [f"the point may be RAS: the model outlines something at {point_text(point)} in LPS"]
