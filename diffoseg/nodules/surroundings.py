"""What the Hounsfield units in and around an outline say about how far to trust it."""

from functools import cached_property

import numpy as np
from scipy import ndimage

from diffoseg.data.case import Case
from diffoseg.io.regions import Region
from diffoseg.utils.boxes import relative

# In Hounsfield units.
_LUNG, _SOFT_TISSUE, _METAL = -850, 200, 3000
_SOLID_CORE, _FAINTEST_CORE = -300, -600
# In millimetres: a shell around the outline, and the blur that keeps noise from bridging gaps.
_SHELL, _BLUR = (3.0, 6.0), 0.7
_ELONGATED = 1.5
# What leaves a vessel's outline is at least this share of its cross-section. If it fills this
# share of the shell, it is the chest wall.
_CONTINUES, _WALL = 0.25, 0.3


class Surroundings:
    def __init__(self, scan: Case, outline: Region) -> None:
        self._spacing = np.linalg.norm(scan.geometry.affine[:3, :3], axis=0)
        margins = np.ceil((_SHELL[1] + _BLUR) / self._spacing).astype(int).tolist()
        box = tuple(
            slice(max(side.start - margin, 0), side.stop + margin)
            for side, margin in zip(outline.box, margins, strict=True)
        )
        self._values = scan.block(box)[0].astype(np.float32)
        self._inside = np.zeros(self._values.shape, bool)
        self._inside[relative(outline.box, box)] = outline.inside

    @property
    def faintness(self) -> float:
        """From 0 for a solid lesion to 1 for pure ground glass."""
        core = np.quantile(self._values[self._inside], 0.75)
        return float(np.clip((_SOLID_CORE - core) / (_SOLID_CORE - _FAINTEST_CORE), 0, 1))

    @property
    def has_metal(self) -> bool:
        return bool(self._values.max() >= _METAL)

    @property
    def is_vessel(self) -> bool:
        """A vessel's outline is long, and the vessel goes on beyond it. A nodule ends."""
        places = np.argwhere(self._inside) * self._spacing
        covariance = np.cov(places.T, bias=True) + np.diag(self._spacing**2 / 12)
        short, middle, long = np.sqrt(5 * np.linalg.eigvalsh(covariance))
        if long < _ELONGATED * middle:
            return False
        shell = (self._distance > _SHELL[0]) & (self._distance <= _SHELL[1])
        beyond = np.count_nonzero(self._attached() & shell)
        section = beyond * self._spacing.prod() / (_SHELL[1] - _SHELL[0])
        return bool(section > _CONTINUES * np.pi * short * middle and beyond < _WALL * shell.sum())

    @cached_property
    def _distance(self) -> np.ndarray:
        return ndimage.distance_transform_edt(~self._inside, self._spacing)

    def _attached(self) -> np.ndarray:
        """The tissue that is joined to the lesion, and at least half as dense."""
        smooth = ndimage.gaussian_filter(
            self._values.clip(-1000, _SOFT_TISSUE), _BLUR / self._spacing
        )
        dense = smooth > (_LUNG + np.quantile(smooth[self._inside], 0.9)) / 2
        pieces, _ = ndimage.label(dense & (self._distance <= _SHELL[1]), np.ones((3, 3, 3)))
        return np.isin(pieces, pieces[self._inside & dense])
