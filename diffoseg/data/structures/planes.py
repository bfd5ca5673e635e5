"""Finding the slice of an image that a contour or a frame belongs to, by position alone."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from diffoseg.data.alignment import cut_at_edge, outside_error
from diffoseg.data.structures.regions import Region
from diffoseg.io.geometry import Geometry
from diffoseg.utils.boxes import intersection, relative, whole_box
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some

# As a share of the slice step.
_TOLERANCE = 0.25
# Planes up to this share of a step apart are finer than the slices, and not shifted against them.
_FINER = 0.75
# Heights this close are one plane's.
_SAME_PLANE_MM = 0.02


class Planes:
    """An image's slices, for the structures of the file at `path`."""

    def __init__(self, geometry: Geometry, path: Path, warnings: list[DiffosegError]) -> None:
        if geometry.grid is None or not geometry.grid.placed:
            raise DiffosegError(
                "places its structures in space, but the image has no position.",
                "Give the DICOM series that it was drawn on.",
                path,
            )
        self.geometry, self.grid, self.path = geometry, geometry.grid, path
        self.to_index = np.linalg.inv(self.grid.affine)[:3]
        self._series = self.grid.series
        self.warnings = warnings
        self._cut: list[str] = []

    def index(self, points: np.ndarray) -> np.ndarray:
        """(n, 3) LPS millimetres as fractional (i, j, k)."""
        return points @ self.to_index[:, :3].T + self.to_index[:, 3]

    def check_frame(self, name: str, frame_of_reference: str) -> None:
        own = self._series.frame_of_reference if self._series else ""
        if own and frame_of_reference and own != frame_of_reference:
            raise DiffosegError(
                f"the structure {name!r} is in another frame of reference ({frame_of_reference}) "
                f"than the image ({own}).",
                "Give the series that it was drawn on. If an anonymiser broke the link and the "
                "positions still hold, pass --set data.frame=ignore.",
                self.path,
            )

    def by_slice(
        self, name: str, outlines: Sequence[np.ndarray], axis: int
    ) -> dict[int, list[int]]:
        """For each slice across `axis`, which of a structure's flat outlines it shows.

        Args:
            outlines: (n, 3) fractional indices. Those past the first or last slice are left out.
        """
        real, shown = (
            np.arange(self.grid.shape[axis], dtype=float),
            np.arange(self.grid.shape[axis]),
        )
        if self._series and self._series.shown and axis == 2:
            real, shown = self.index(self._series.positions)[:, 2], np.array(self._series.shown)
        gaps = np.diff(real) if len(real) > 1 else np.array([2.0])
        steps = np.minimum([gaps[0], *gaps], [*gaps, gaps[-1]])[: len(real)]
        lows, highs = (
            np.array([end(each[:, axis]) for each in outlines]) for end in (np.min, np.max)
        )
        heights = (lows + highs) / 2
        nearest = np.searchsorted((real[:-1] + real[1:]) / 2, heights)
        allowed = _TOLERANCE * steps[nearest]
        past = (highs < real[0] - allowed) | (lows > real[-1] + allowed)
        tilted = highs - lows > 2 * allowed
        astray = ~past & (tilted | (np.abs(heights - real[nearest]) > allowed))
        kept, within = ~past, _SAME_PLANE_MM / self.grid.spacing[axis]
        if astray.any():
            fine = _fine_step(heights, within) if (highs - lows).max() <= within else np.inf
            if fine > _FINER * steps[nearest[astray]].min():
                first = int(astray.argmax())
                raise self._astray(name, outlines[first], axis, real[nearest[first]])
            kept = _closest(heights - real[nearest], nearest, fine / 2, within)
        if past.any():
            self.cut(name)
        found: dict[int, list[int]] = defaultdict(list)
        for index in np.flatnonzero(kept).tolist():
            if nearest[index] not in shown:
                raise DiffosegError(
                    f"the structure {name!r} lies on a slice too thin for the image's even grid.",
                    "Resample the series to even steps in the planning system, then export it.",
                    self.path,
                )
            for at in np.flatnonzero(shown == nearest[index]).tolist():
                found[at].append(index)
        return found

    def _astray(self, name: str, outline: np.ndarray, axis: int, nearest: float) -> DiffosegError:
        x, y, z = self.grid.affine[:3] @ [*outline.mean(0), 1]
        off = np.abs(outline[:, axis] - nearest).max() * self.grid.spacing[axis]
        return DiffosegError(
            f"the structure {name!r} has a plane at ({x:.1f}, {y:.1f}, {z:.1f}) that belongs "
            f"to no slice: it lies {off:.2f} mm off the nearest.",
            "Give the whole series that it was drawn on, or leave it out with data.structures.",
            self.path,
        )

    def cut(self, name: str) -> None:
        """Note that a structure reaches past the image."""
        if name not in self._cut:
            self._cut.append(name)
            self.warnings.append(cut_at_edge(f"the structure {name!r}", self.path))

    def region(self, name: str, plane: np.ndarray, start: np.ndarray, axis: int, at: int) -> Region:
        """Of `plane`, which starts at `start` along the two other axes."""
        sizes = np.delete(self.grid.shape, axis).tolist()
        box = tuple(map(slice, start.tolist(), (start + plane.shape).tolist()))
        shared = intersection(box, whole_box(sizes)) or whole_box((0, 0))
        inside = plane[relative(shared, box)]
        if inside.shape != plane.shape and np.count_nonzero(inside) < np.count_nonzero(plane):
            self.cut(name)
        corner = np.insert([side.start for side in shared], axis, at).tolist()
        return Region.from_file(np.expand_dims(inside, axis), corner, self.geometry)

    def refuse_outside(self, regions: Iterable[Region]) -> None:
        """A couch may lie beside the scan. If all structures do, it is the wrong scan."""
        if self._cut and not any(region.inside.size for region in regions):
            raise outside_error(some([repr(name) for name in self._cut]), self.path)


def _fine_step(heights: np.ndarray, within: float) -> float:
    steps = np.diff(np.sort(heights))
    steps = steps[steps > within]
    return float(np.median(steps)) if len(steps) > 1 else np.inf


def _closest(offsets: np.ndarray, slices: np.ndarray, reach: float, within: float) -> np.ndarray:
    """Which outlines are on the plane closest to their slice, if that is within `reach`."""
    kept = np.zeros(len(offsets), bool)
    for own in (slices == each for each in np.unique(slices)):
        # The nudge settles a slice that is half-way in the same way, however it was rounded.
        best = offsets[own][np.abs(offsets[own] + within).argmin()]
        if abs(best) <= reach + within:
            kept |= own & (np.abs(offsets - best) <= within)
    return kept
