"""Spoiling a real outline in known ways and by known amounts, for the reviewer to learn from.

An amount of 1 is a plain error, such as a margin of half the radius.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import ndimage

from diffoseg.reviewing.reference import border_of, pieces_of, signed_distance
from diffoseg.utils.boxes import ball_radius


class Spoiler:
    """For a mask that is not empty, whose pixels have the sides `steps`."""

    def __init__(self, mask: np.ndarray, steps: np.ndarray, random: np.random.Generator) -> None:
        self._mask, self._steps, self._random = mask, steps, random
        self._depth = signed_distance(mask, steps)
        # Of a ball this is its radius, and of many objects that of one.
        self._radius = max((mask.ndim + 1) * self._depth[mask].mean(), steps.min())
        self._extent = ball_radius(mask.sum() * steps.prod(), mask.ndim)

    def too_large(self, amount: float) -> np.ndarray:
        return self._depth > -self._margin(0.5 * amount)

    def too_small(self, amount: float) -> np.ndarray:
        return self._depth > self._margin(0.4 * amount)

    def shifted(self, amount: float) -> np.ndarray:
        offset = 0.6 * amount * self._radius * self._direction() / self._steps
        return ndimage.shift(self._mask, np.rint(offset), order=0)

    def missed_part(self, amount: float) -> np.ndarray:
        # The cut is flat, or round.
        along = (
            self._along(self._direction()) if self._chance(0.7) else self._from(self._on_border())
        )
        return self._mask & (along >= np.quantile(along[self._mask], min(0.42 * amount, 0.9)))

    def extra_part(self, amount: float) -> np.ndarray:
        radius = 0.6 * amount * self._extent
        # Mostly a lobe, and else an island.
        gap = self._random.uniform(*((0, 1) if self._chance(0.75) else (1.2, 2.5))) * radius
        if not self._chance(0.7) and gap > radius:
            radius *= self._random.uniform(0.2, 1)
        places = np.argwhere(np.abs(self._depth + gap) <= self._steps.max()) * self._steps
        centre = self._random.choice(places) if len(places) else self._on_border()
        return self._mask | (self._from(centre) <= max(radius, self._steps.min()))

    def broken(self, amount: float) -> np.ndarray:
        way = self._random.integers(3)
        if way == 0:  # A crack, or in a volume a slice that was skipped.
            direction = np.eye(3)[0] if self._mask.ndim == 3 else self._direction()
            along = self._along(direction)
            middle = np.quantile(along[self._mask], self._random.uniform(0.3, 0.7), method="lower")
            width = max(0.1 * amount * self._radius, np.abs(direction * self._steps).sum() / 2)
            spoilt = self._mask & (np.abs(along - middle) > width)
            return spoilt if pieces_of(spoilt)[1] > pieces_of(self._mask)[1] else self._mask
        if way == 1:
            deep = np.argwhere(self._depth >= 0.7 * self._depth.max()) * self._steps
            hole = self._from(self._random.choice(deep)) <= 0.3 * amount * self._radius
            return self._mask & ~hole
        near = self._depth > -0.3 * self._radius
        return self._mask ^ (near & (self._noise(self._random.uniform(0, 1)) > 1.8 - 0.5 * amount))

    def _margin(self, radii: float) -> np.ndarray | float:
        """At least a pixel. It is even, or it varies along the border."""
        margin = max(radii * self._radius, self._steps.min())
        if self._chance(0.6):
            return margin
        return margin * (1 + 0.4 * np.tanh(self._along(self._direction(), True) / self._extent))

    def _chance(self, probability: float) -> bool:
        return bool(self._random.random() < probability)

    def _direction(self) -> np.ndarray:
        direction = self._random.normal(size=self._mask.ndim)
        if self._chance(0.3):
            direction *= np.abs(direction) == np.abs(direction).max()
        return direction / np.linalg.norm(direction)

    def _noise(self, sigma: float) -> np.ndarray:
        noise = ndimage.gaussian_filter(self._random.normal(size=self._mask.shape), sigma)
        return noise / noise.std()

    def _on_border(self) -> np.ndarray:
        return self._random.choice(np.argwhere(border_of(self._mask))) * self._steps

    @cached_property
    def _places(self) -> tuple[np.ndarray, ...]:
        sides = zip(self._mask.shape, self._steps, strict=True)
        return np.ix_(*(np.arange(length) * step for length, step in sides))

    def _along(self, direction: np.ndarray, centred: bool = False) -> np.ndarray:
        along = np.sum(np.broadcast_arrays(*map(np.multiply, self._places, direction)), axis=0)
        return along - centred * along[self._mask].mean()

    def _from(self, centre: np.ndarray) -> np.ndarray:
        return np.sqrt(sum(np.square(each) for each in map(np.subtract, self._places, centre)))


WAYS: dict[str, Callable[[Spoiler, float], np.ndarray]] = {
    way.__name__: way
    for way in (
        *(Spoiler.too_large, Spoiler.too_small, Spoiler.shifted),
        *(Spoiler.missed_part, Spoiler.extra_part, Spoiler.broken),
    )
}
ERRORS = tuple(WAYS)
