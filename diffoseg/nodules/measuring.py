"""The size of the lesion at a point, and the range of its readers. Nothing in it is random."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist

from diffoseg.bundle.record import Calibration
from diffoseg.data.case import Case
from diffoseg.io.geometry import Geometry
from diffoseg.io.regions import Region
from diffoseg.model import Model
from diffoseg.nodules.densities import Surroundings
from diffoseg.nodules.outlining import Outliner
from diffoseg.nodules.points import Clicks, Point, Voxel, from_ras, point_at, point_text
from diffoseg.utils.boxes import Box, ball_radius
from diffoseg.utils.errors import DiffosegError

LEVEL = 0.9
# Of the readers who outline a lesion, from tight to generous.
_PAIRED = np.linspace(0.1, 0.9, 9)
# For a model without a calibration: the most that any has been measured to need.
_RESCAN = 0.14
# Readers differ by this much even where the model has no doubt.
_NARROWEST = 0.15
# Where few readers would mark a large lesion, its outlines may agree by all missing a part.
# The range is at least this many times the share who would not, from this diameter in millimetres.
_DOUBT, _LARGE = 2.4, 12.0

VESSEL, _NOTHING = "likely a vessel", "no nodule was found here"
_READERS = 48
# A ball that is cut where it has this share of its widest section lacks a tenth of its volume.
_WIDE = 0.65
# A step of so many of the grid's slices leaves one of them with no slice of its own.
_GAP = 1.5
# In millimetres.
_THICK_SLICE, _MASS = 3.01, 30
# Smaller solid nodules look as faint, because they fill only a part of each voxel.
_GROUND_GLASS, _LEAST_GROUND_GLASS = 0.6, 8
_EDGE_MIDPOINTS = np.array([(-0.5, 0), (0.5, 0), (0, -0.5), (0, 0.5)])


@dataclass(frozen=True)
class Volume:
    """Given that a reader outlines the lesion at all.

    Attributes:
        estimate: That of the median reader.
        low, high: The range that holds `LEVEL` of readers.
        readers: Those of nine model-made readers, from tight to generous.
        noise: The standard deviation of its logarithm from one scan to the next.
    """

    estimate: float
    low: float
    high: float
    readers: Sequence[float]
    noise: float

    @property
    def radius(self) -> float:
        return ball_radius(self.estimate, 3)

    @classmethod
    def of(
        cls,
        volumes: np.ndarray,
        voxel: float,
        faintness: float,
        calibration: Calibration | None,
        support: float = 1.0,
    ) -> Self:
        """From evenly spread outlines. Empty ones must be left out: a larger lesion has fewer of
        them, so counting them as 0 would overstate growth."""
        estimate = volumes.mean()
        low, high = np.quantile(volumes, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
        if calibration is not None:
            features = calibration_features(volumes, faintness)
            diameter = (6 * estimate / math.pi) ** (1 / 3)
            doubt = _DOUBT * (1 - support) * min(diameter / _LARGE, 1)
            estimate *= math.exp(features @ calibration.shift)
            width = math.exp(max(features @ calibration.width, _NARROWEST, doubt))
            low, high = estimate / width, estimate * width
        rescan = _RESCAN if calibration is None else calibration.rescan
        return cls(
            float(estimate),
            float(min(low, estimate)),
            float(max(high, estimate)),
            np.quantile(volumes, _PAIRED).tolist(),
            float(rescan * (voxel / estimate) ** (1 / 3)),
        )


def calibration_features(volumes: np.ndarray, faintness: float) -> np.ndarray:
    return np.array([1, np.log(volumes).std(), faintness])


class Measurement:
    """Attributes:
    outliner: What found the lesion. It can draw more masks of it.
    panel: The outlines that it was estimated from, from tight to generous.
    outline: The voxels that most readers mark, and as many as make up the volume.
    probability: That a reader would outline a lesion here.
    volumes: Of the `panel`'s outlines that are not empty.
    volume: If they did. None where nothing was found.
    doubts: What may be wrong with the outline, in words.
    part_missing: The scan ends where the lesion is still wide, or lacks slices through it.
    """

    probability = faintness = 0.0
    calibrated = part_missing = False
    volume: Volume | None = None
    diameter: float | None = None

    def __init__(
        self, model: Model, scan: Case, point: Point, clicks: Clicks | None = None
    ) -> None:
        self.outliner = Outliner(model, scan, point, clicks)
        self.panel = box, panel = self.outliner.panel(_READERS)
        votes = np.count_nonzero(panel, 0)
        if self.outliner.lesion is None or not votes.any():
            self.outline = Region.of(votes, box)
            self.doubts = _if_gap(box, scan)
            return
        voxel, is_lung = float(np.prod(scan.geometry.spacing)), model.profile.scans is not None
        # An outline that a user has corrected is not what the range was fitted to.
        calibration = (
            model.calibration if scan.image.ndim == 4 and not self.outliner.clicks else None
        )
        counts = np.count_nonzero(panel.reshape(len(panel), -1), 1)
        around = Surroundings(scan, _typical(box, panel))
        self.faintness = around.faintness if is_lung else 0.0
        self.probability, self.volumes = self.outliner.lesion.support, counts[counts > 0] * voxel
        self.volume = Volume.of(self.volumes, voxel, self.faintness, calibration, self.probability)
        outline = _most_marked(votes, round(self.volume.estimate / voxel))
        self.outline = Region.of(self.outliner.obeying(outline[None], outline[None], box)[0], box)
        self.diameter = diameter = longest_diameter(self.outline.inside, scan.geometry)
        step, vessel = max(scan.geometry.spacing), is_lung and around.is_vessel
        is_thick, gaps = is_lung and step > _THICK_SLICE, _if_gap(self.outline.box, scan)
        cut = _share_at_edge(self.outline, scan)
        self.part_missing = bool(gaps) or cut > _WIDE
        self.calibrated = calibration is not None and not (self.part_missing or vessel or is_thick)
        doubts = {
            "cut by the edge of the scan, so a part may be missing": cut > 0,
            f"thick slices ({step:.3g} mm)": is_thick,
            VESSEL: vessel,
            "a point inside lies apart from the rest, and the sizes take in both": (
                _has_clicked_island(self.outline, self.outliner.clicks)
            ),
            "metal beside it": is_lung and around.has_metal,
            "ground glass, which readers often outline larger": (
                self.faintness > _GROUND_GLASS and diameter > _LEAST_GROUND_GLASS
            ),
            f"over {_MASS} mm, so it may be outlined too small": is_lung and diameter > _MASS,
        }
        self.doubts = gaps + [text for text, holds in doubts.items() if holds]

    @cached_property
    def warnings(self) -> list[str]:
        """For someone who gave the point."""
        if self.volume is None:
            return [_NOTHING, *self.doubts, *_if_ras(self.outliner)]
        return self.doubts + (_if_ras(self.outliner) if VESSEL in self.doubts else [])

    @property
    def outline_on_scan(self) -> Region:
        """`outline` has three axes even where the scan is one slice, and this has the scan's."""
        if self.outliner.scan.image.ndim == 4:
            return self.outline
        return Region(self.outline.box[1:], np.asarray(self.outline.inside.any(0)))

    @property
    def middle(self) -> Point:
        """The outline's centroid in LPS millimetres."""
        index = np.argwhere(self.outline.inside).mean(0) + [side.start for side in self.outline.box]
        return point_at(self.outliner.scan, index)

    def summary(self) -> dict[str, Any]:
        """The figures as every file and the screen give them."""
        volume = self.volume
        return {
            "probability": round(self.probability, 2),
            "volume": volume and round(volume.estimate, 1),
            "volume_low": volume and round(volume.low, 1),
            "volume_high": volume and round(volume.high, 1),
            "level": LEVEL if self.calibrated else None,
            "calibrated": self.calibrated,
            "diameter": self.diameter and round(self.diameter, 1),
            "warnings": list(self.warnings),
        }


def longest_diameter(mask: np.ndarray, geometry: Geometry) -> float:
    """Millimetres across the (slice, row, column) mask's longest chord in any axial plane.

    The axial planes are those of the grid that lie nearest to it, or the only one of a 2-D image.
    """
    steps = geometry.affine[:3, :3]
    axis = int(np.abs(steps[2] / np.linalg.norm(steps, axis=0)).argmax())
    axis = axis if len(geometry.spacing) == 3 else 0
    pixel = np.delete(np.linalg.norm(steps, axis=0), axis)
    longest = 0.0
    for plane in np.moveaxis(mask, axis, 0):
        if plane.any():
            outline = (np.argwhere(plane)[:, None] + _EDGE_MIDPOINTS).reshape(-1, 2) * pixel
            longest = max(longest, pdist(outline[ConvexHull(outline).vertices]).max())
    return round(float(longest), 3)


def in_words(lesion: dict[str, Any], measure: str = "volume", unit: str = "mm^3") -> str:
    """A measurement's summary as one line."""
    if lesion["volume"] is None:
        return "Nothing was found."
    kind = "calibrated" if lesion["calibrated"] else "not calibrated"
    level = f"{lesion['level']:.0%} " if lesion["calibrated"] else ""
    return (
        f"A reader outlines it with probability {lesion['probability']:.2f}. If so: {measure} "
        f"{lesion['volume']:,.1f} {unit} ({level}range {lesion['volume_low']:,.1f} "
        f"to {lesion['volume_high']:,.1f}, {kind}), diameter {lesion['diameter']:.1f} mm."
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


def _has_clicked_island(outline: Region, clicks: Mapping[Voxel, bool]) -> bool:
    pieces, _ = ndimage.label(outline.inside, np.ones((3, 3, 3)))
    start = np.array([side.start for side in outline.box])
    clicked = {pieces[*(voxel - start)] for voxel, is_inside in clicks.items() if is_inside}
    return bool(clicked and clicked - {np.bincount(pieces[outline.inside]).argmax()})


def _share_at_edge(outline: Region, scan: Case) -> float:
    """The largest share of its widest cross-section with which it meets an edge of the scan."""
    share = 0.0
    for axis, (side, length) in enumerate(zip(outline.box, scan.volume_shape, strict=True)):
        areas = np.moveaxis(outline.inside, axis, 0).sum((1, 2))
        ends = areas[0] * (side.start == 0), areas[-1] * (side.stop == length)
        if length > 1:
            share = max(share, float(max(ends) / areas.max()))
    return share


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


def _if_ras(first: Outliner) -> list[str]:
    """A warning if the same numbers, read as RAS, point at a lesion."""
    model, scan, point = first.model, first.scan, from_ras(first.point)
    try:
        other = Outliner(model, scan, point)
    except DiffosegError:
        return []
    typical = _typical(*other.panel(_READERS // 3))
    if not typical.size or (model.profile.scans and Surroundings(scan, typical).is_vessel):
        return []
    return [f"the point may be RAS: the model outlines something at {point_text(point)} in LPS"]
