"""Reading an RTDOSE, and the dose at any point in it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from scipy import ndimage

from diffoseg.io.dicom_headers import FrameGroups, numbers_of, parsing, read_whole
from diffoseg.io.raster import check_size
from diffoseg.utils.errors import DiffosegError

_AGAIN = "Export the plan's dose again, as a 3-D grid in Gy."
_SAME_MM = 0.02


@dataclass(frozen=True, eq=False)
class DoseGrid:
    """Attributes:
    gray: (frame, row, column).
    to_own: (3, 4), from LPS to the height along the frames' normal, the row and the column.
    heights: The frames', rising. They need not be evenly spaced.
    finest: The shortest side of a voxel.
    """

    gray: np.ndarray
    to_own: np.ndarray
    heights: np.ndarray
    finest: float

    @classmethod
    def read(cls, path: Path) -> Self:
        with parsing(path):
            content = read_whole(path)
            offsets = np.array(numbers_of(content, "GridFrameOffsetVector"))
            check_size((content.Columns, content.Rows, len(offsets)))
            first, gray = FrameGroups(content, None).grid(path), content.pixel_array
            scaling = numbers_of(content, "DoseGridScaling")
            if gray.ndim < 3 or len(gray) < 2:
                raise DiffosegError("holds the dose of one plane only.", _AGAIN)
            if first is None or len(offsets) != len(gray):
                raise DiffosegError("does not give the position of each of its frames.", _AGAIN)
            if len(scaling) != 1 or scaling[0] <= 0:
                raise DiffosegError("has no DoseGridScaling, so its unit is not known.", _AGAIN)
            if gray.min() < 0 or not gray.any():
                raise DiffosegError("holds negative doses, or only zeros.", _AGAIN)
            # DICOM PS3.3 C.8.8.3.2: offsets start at 0, or else they are the z of axial frames.
            if abs(offsets[0]) > _SAME_MM:
                is_axial = np.isclose(abs(first.normal[2]), 1)
                if not is_axial or abs(offsets[0] - first.affine[2, 3]) > _SAME_MM:
                    cause = f"its frame offsets start at {offsets[0]:g}, and not at 0 or at its z."
                    raise DiffosegError(cause, _AGAIN)
                offsets = (offsets - offsets[0]) * np.sign(first.normal[2])
            if offsets[-1] < offsets[0]:
                offsets, gray = offsets[::-1], gray[::-1]
            if np.diff(offsets).min() <= 0:
                raise DiffosegError("its frames are out of order.", _AGAIN)
        own = np.column_stack([first.normal, first.affine[:3, 1], first.affine[:3, 0]])
        to_own = np.linalg.solve(own, np.column_stack([np.eye(3), -first.affine[:3, 3]]))
        finest = float(min(*first.spacing[:2], np.diff(offsets).min()))
        return cls(np.multiply(gray, scaling[0], dtype=np.float32), to_own, offsets, finest)

    @cached_property
    def highest(self) -> float:
        return float(self.gray.max())

    def at(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For (n, 3) LPS points, the trilinear dose, and whether they lie in one of the voxels.

        The others get the dose at the grid's edge.
        """
        index, heights = self.to_own[:, :3] @ points.T + self.to_own[:, 3:], self.heights
        beyond = [2 * heights[0] - heights[1], *heights, 2 * heights[-1] - heights[-2]]
        index[0] = np.interp(index[0], beyond, np.arange(-1, len(heights) + 1))
        ends = np.array(self.gray.shape)[:, None] - 0.5
        inside = ((index >= -0.5) & (index <= ends)).all(0)
        return ndimage.map_coordinates(self.gray, index, order=1, mode="nearest"), inside
