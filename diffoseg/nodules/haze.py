"""The ground glass that a click lies in, from the scan's densities alone."""

import numpy as np
from scipy import ndimage

from diffoseg.transforms.lesion_crops import Crops, within

# In Hounsfield units: the least that ground glass lies above the lung around it, and its densest.
_FAINTEST, _SOLID = 40, -350
_LUNG_QUANTILE = 0.25
# In millimetres: the side of a median that leaves out vessels, and how far around lung is sought.
_MEDIAN, _AROUND = 4.0, 22.0


class Haze:
    """The faint tissue that is joined to a click, within `depth` millimetres of its slice.

    Attributes:
        centroid: Its working (slice, row, column). None if the click is in clear or solid tissue.
        size: In working voxels.
    """

    def __init__(self, crops: Crops, click: np.ndarray, depth: float) -> None:
        margins = np.array([depth, _AROUND, _AROUND]) / crops.spacing
        self._corner, grey = crops.around(click - margins, click + margins)
        self._inside = np.zeros(grey.shape, bool)
        self.centroid: np.ndarray | None = None
        self.size = 0
        solid, faintest = crops.grey(_SOLID), crops.grey(_FAINTEST) - crops.grey(0)
        lung = np.quantile(grey[grey <= max(solid, grey.min())], _LUNG_QUANTILE)
        side = int(_MEDIAN / crops.spacing[1]) | 1
        at = np.rint(click - self._corner).astype(int).clip(0, np.subtract(grey.shape, 1))
        own = ndimage.median_filter(grey[at[0]], side)[*at[1:]]
        if not lung + faintest <= own <= solid:
            return
        smooth = ndimage.median_filter(grey, (1, side, side))
        # A dip to half of the click's own contrast parts two lesions.
        least = max((lung + own) / 2, lung + faintest)
        pieces, _ = ndimage.label((least <= smooth) & (smooth <= solid))
        self._inside = pieces == pieces[*at]
        self.size = int(self._inside.sum())
        self.centroid = self._corner + ndimage.center_of_mass((smooth - lung) * self._inside)

    def touches(self, pixels: np.ndarray) -> bool:
        """Whether any of these working voxels is in it, or next to it."""
        places = within(pixels - self._corner, self._inside.shape)
        return bool(ndimage.binary_dilation(self._inside)[*places.T].any())
