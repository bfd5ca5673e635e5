"""Finding the slice of an image that a contour or a frame belongs to, by position alone."""

from pathlib import Path

import numpy as np

from diffoseg.data.geometry import Geometry
from diffoseg.data.structures.regions import Region
from diffoseg.utils.errors import DiffosegError

# As a share of the slice step.
_TOLERANCE = 0.25


class Planes:
    """An image's slices, for the structures of the file at `path`."""

    def __init__(self, geometry: Geometry, path: Path) -> None:
        if geometry.grid is None or not geometry.grid.placed:
            raise DiffosegError(
                "places its structures in space, but the image has no position.",
                "Give the DICOM series that it was drawn on.",
                path,
            )
        self.geometry, self.grid, self.path = geometry, geometry.grid, path
        self.to_index = np.linalg.inv(self.grid.affine)[:3]
        self._series = self.grid.series

    def index(self, points: np.ndarray) -> np.ndarray:
        """(n, 3) LPS millimetres as fractional (i, j, k)."""
        return points @ self.to_index[:, :3].T + self.to_index[:, 3]

    def check_frame(self, name: str, frame_of_reference: str) -> None:
        own = self._series.frame_of_reference if self._series else ""
        if own and frame_of_reference and own != frame_of_reference:
            raise DiffosegError(
                f"the structure {name!r} is in another frame of reference ({frame_of_reference}) "
                f"than the image ({own}).",
                "Give the series that it was drawn on, or copy it to this one in the planning "
                "system and export it again.",
                self.path,
            )

    def slices(self, name: str, corners: np.ndarray, axis: int) -> list[int]:
        """The slices across `axis` that show the plane of these (n, 3) fractional indices."""
        heights, count = corners[:, axis], self.grid.shape[axis]
        real, shown = np.arange(count, dtype=float), np.arange(count)
        if self._series and self._series.shown and axis == 2:
            real, shown = self.index(self._series.positions)[:, 2], np.array(self._series.shown)
        nearest = int(np.abs(real - heights.mean()).argmin())
        step = np.diff(real[max(nearest - 1, 0) : nearest + 2]).min() if len(real) > 1 else 2
        if (off := np.abs(heights - real[nearest]).max()) > _TOLERANCE * step:
            x, y, z = self.grid.affine[:3] @ [*corners.mean(0), 1]
            raise DiffosegError(
                f"the structure {name!r} has a plane at ({x:.1f}, {y:.1f}, {z:.1f}) that belongs "
                f"to no slice: it lies {off * self.grid.spacing[axis]:.2f} mm off the nearest.",
                "Give the whole series that it was drawn on, or leave it out with data.structures.",
                self.path,
            )
        if nearest not in shown:
            raise DiffosegError(
                f"the structure {name!r} lies on a slice too thin for the image's even grid.",
                "Resample the series to even steps in the planning system, and export it again.",
                self.path,
            )
        return np.flatnonzero(shown == nearest).tolist()

    def region(self, plane: np.ndarray, start: np.ndarray, axis: int, at: int) -> Region:
        """Of `plane`, which starts at `start` along the two other axes."""
        corner = np.insert(start, axis, at).tolist()
        return Region.from_file(np.expand_dims(plane, axis), corner, self.geometry)
