"""What the reviewer sees: an outline's differences from the panel, as numbers without a unit."""

from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from diffoseg.io.regions import Region
from diffoseg.panel import PanelSamples
from diffoseg.utils.boxes import ball_radius, bounding_box, intersection

# A stored scorer reads these in order, so a change to any needs a new format of the record.
FEATURES = 75

# The panel's surroundings, in radii and pixels. What lies beyond them is plainly an extra part.
_MARGIN_RADII, _MARGIN_PIXELS = 2.0, 8
# A larger structure is seen on a coarser grid, which bounds the work.
_PIXELS_A_RADIUS = {2: 16, 3: 6}
_MOST_SAMPLES = 24
_QUANTILES = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)
_RARE, _USUAL = 0.05, 0.9


def signed_distance(mask: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """To the border, and positive inside. The array's edge counts as one."""
    inside = ndimage.distance_transform_edt(np.pad(mask, 1), steps)[(slice(1, -1),) * mask.ndim]
    outside = ndimage.distance_transform_edt(~mask, steps)
    return np.where(mask, inside - steps.min() / 2, steps.min() / 2 - outside).astype(np.float32)


def pieces_of(mask: np.ndarray) -> tuple[np.ndarray, int]:
    return ndimage.label(mask, np.ones((3,) * mask.ndim))


def largest_piece(mask: np.ndarray) -> np.ndarray:
    pieces, count = ndimage.label(mask)
    return pieces == np.bincount(pieces[mask]).argmax() if count else mask


def count_holes(mask: np.ndarray) -> int:
    return int(ndimage.label(np.pad(~mask, 1, constant_values=True))[1]) - 1


def border_of(mask: np.ndarray) -> np.ndarray:
    return mask & ~ndimage.binary_erosion(mask)


class Reference:
    """A panel with at least one sample, on the grid on which outlines are compared with it.

    Attributes:
        steps: A pixel's sides on that grid, in the panel's unit of length.
    """

    def __init__(self, panel: PanelSamples) -> None:
        self.panel, dims = panel, len(panel.shape)
        size = np.mean([region.size for region in panel.regions]) * panel.steps.prod()
        self.box = panel.around(_MARGIN_RADII * ball_radius(size, dims) + _MARGIN_PIXELS)
        self.strides = np.maximum(panel.radius / _PIXELS_A_RADIUS[dims] // panel.steps, 1).astype(
            int
        )
        self.steps, self.radius = panel.steps * self.strides, max(panel.radius, 1.5)
        self._every = tuple(slice(None, None, stride) for stride in self.strides.tolist())
        count = len(panel.regions)
        chosen = np.linspace(0, count - 1, min(count, _MOST_SAMPLES)).astype(int)
        self.samples = np.stack([self.on_grid(panel.regions[index]) for index in chosen])
        self._shapes: dict[int, _Shape] = {}
        self.vote = self.samples.mean(0, dtype=np.float32)
        self.consensus = self.vote >= min(self.vote.max(), 0.5)

    def holds(self, outline: Region) -> bool:
        return intersection(outline.box, self.box) == outline.box

    def on_grid(self, outline: Region) -> np.ndarray:
        """No piece is lost, however small."""
        mask = outline.within(self.box)
        if self.strides.max() == 1:
            return mask
        coarse, (pieces, count) = mask[self._every].copy(), pieces_of(mask)
        lost = np.ones(count + 1, bool)
        lost[0] = lost[pieces[self._every]] = False
        coarse[*(np.argwhere(lost[pieces]) // self.strides).T] = True
        return coarse

    def features(self, mask: np.ndarray) -> np.ndarray:
        """Of a mask on the grid that is not empty."""
        own = _Shape(mask, self.steps)
        sizes = self._sizes
        dice = 2 * self._flat[:, mask.ravel()].sum(1) / (sizes + own.size)
        nearest, usual = self._sample(int(dice.argmax())), self._usual
        log_sizes = np.log(own.size / sizes)
        beyond, short = mask & (self.vote < _RARE), ~mask & (self.vote > _USUAL * self.vote.max())
        doubt = self._doubt[own.border]
        moved = np.rint((usual.centre - own.centre) / self.steps).astype(int)
        aligned = np.roll(mask, moved, tuple(range(mask.ndim)))
        values = [
            *self._context,
            *(dice.max(), dice.mean(), log_sizes.mean(), log_sizes.min(), log_sizes.max()),
            2 * (aligned & self.consensus).sum() / (own.size + usual.size),
            *self._against(own, usual),
            *self._against(own, nearest),
            *np.arcsinh(np.quantile(usual.depth_at(own.border) / doubt, _QUANTILES)),
            *np.quantile(self.vote[own.border], _QUANTILES[1:-1]),
            *(np.sqrt(part.sum() / own.size) for part in (beyond, short)),
            *(np.sqrt(_largest_size(part) / own.size) for part in (beyond, short)),
            *(np.log((_counts(mask) + 1) / (self._counts + 1))),
            np.sqrt(1 - _largest_size(mask) / own.size),
            *(self._brightness(part) for part in (mask & ~self.consensus, self.consensus & ~mask)),
            np.arcsinh(self._image[own.border].mean()),
            np.log(self._slope[own.border].mean() / self._slope[usual.border].mean()),
        ]
        return np.array(values, np.float32)

    def _against(self, own: "_Shape", other: "_Shape") -> list[float]:
        outwards, inwards = other.depth_at(own.border), own.depth_at(other.border)
        return [
            *np.arcsinh(np.quantile(outwards, _QUANTILES) / self.radius * 2),
            *np.arcsinh(np.quantile(inwards, _QUANTILES) / self.radius * 2),
            *np.arcsinh([outwards.std() / self.radius, inwards.std() / self.radius]),
            np.arcsinh(np.linalg.norm(own.centre - other.centre) / self.radius * 2),
            *np.log(own.axes / other.axes),
            np.log(own.deepest / other.deepest),
            np.log(own.roughness / other.roughness),
        ]

    def _brightness(self, part: np.ndarray) -> float:
        return float(np.arcsinh(self._image[part].mean())) if part.any() else 0.5

    def _sample(self, index: int) -> "_Shape":
        if index not in self._shapes:
            self._shapes[index] = _Shape(self.samples[index], self.steps)
        return self._shapes[index]

    @cached_property
    def _flat(self) -> np.ndarray:
        return self.samples.reshape(len(self.samples), -1)

    @cached_property
    def _sizes(self) -> np.ndarray:
        return self._flat.sum(1)

    @cached_property
    def _usual(self) -> "_Shape":
        return _Shape(self.consensus, self.steps)

    @cached_property
    def _counts(self) -> np.ndarray:
        return np.median([_counts(sample) for sample in self.samples[::4]], axis=0)

    @cached_property
    def _doubt(self) -> np.ndarray:
        """How wide the panel's range is near each pixel."""
        widest = signed_distance(self.vote >= min(_RARE, self.vote.max()), self.steps)
        tightest = signed_distance(self.vote >= _USUAL * self.vote.max(), self.steps)
        return (widest - tightest) / 2 + 0.5

    @cached_property
    def _context(self) -> list[float]:
        panel, sizes = self.panel, np.log(self._sizes)
        marking = len(panel.regions) / panel.count
        return [np.log(self.radius), np.log(panel.blur / self.radius + 0.02), sizes.std(), marking]

    @cached_property
    def _image(self) -> np.ndarray:
        """The channel that shows the structure best, as 1 inside it and 0 around it."""
        image = self.panel.image(self.box)[:, *self._every].astype(np.float32)
        depth = signed_distance(self.consensus, self.steps)
        if not (rim := ~self.consensus & (depth > -self.radius - self.steps.max())).any():
            return np.zeros_like(image[0])
        around = np.median(image[:, rim], 1)
        gaps = np.median(image[:, self.consensus], 1) - around
        noise = image[:, rim | self.consensus].std(1) + 1e-6
        best = int(np.abs(gaps / noise).argmax())
        gap = np.copysign(max(abs(gaps[best]), noise[best] / 4), gaps[best])
        return (image[best] - around[best]) / gap

    @cached_property
    def _slope(self) -> np.ndarray:
        return ndimage.gaussian_gradient_magnitude(self._image, 1 / self.panel.steps) + 0.01


def _counts(mask: np.ndarray) -> np.ndarray:
    own = mask[bounding_box(mask)]
    return np.array([pieces_of(own)[1], count_holes(own)])


def _largest_size(mask: np.ndarray) -> int:
    return int(largest_piece(mask[bounding_box(mask)]).sum()) if mask.any() else 0


class _Shape:
    """Attributes:
    border: The indices of its pixels that have a neighbour outside, an array for each axis.
    axes: The least and the greatest of its standard deviations along any direction.
    """

    def __init__(self, mask: np.ndarray, steps: np.ndarray) -> None:
        box = bounding_box(mask)
        own, start = mask[box], [side.start for side in box]
        places, border = (np.argwhere(each) + start for each in (own, border_of(own)))
        self._mask, self._steps, self._tree = mask, steps, KDTree(border * steps)
        self.size, self.centre, self.border = len(places), places.mean(0) * steps, tuple(border.T)
        self.deepest = ndimage.distance_transform_edt(np.pad(own, 1), steps).max()
        spread = np.cov((places * steps).T, bias=True) + np.diag(steps**2) / 12
        self.axes = np.sqrt(np.linalg.eigvalsh(spread)[[0, -1]])
        self.roughness = len(border) / self.size ** (1 - 1 / mask.ndim)

    def depth_at(self, pixels: tuple[np.ndarray, ...]) -> np.ndarray:
        """Their distances from its border, which are positive inside."""
        distances, _ = self._tree.query(np.transpose(pixels) * self._steps)
        return np.where(self._mask[pixels], distances, -distances)
