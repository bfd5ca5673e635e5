"""Random numbers that belong to places in an image, so that tiles agree where they overlap."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from diffoseg.utils.boxes import Box, box_shape, intersection, relative
from diffoseg.utils.devices import sent
from diffoseg.utils.rng import seed_of

# By number of spatial axes: the side of the blocks that are seeded apart.
_BLOCK = {2: 32, 3: 12}
# In standard deviations of the smoothing kernel.
_REACH = 4


@dataclass(frozen=True)
class LocalNoise:
    """The noise of some `samples` in one `box`. A value depends on no other sample or place."""

    key: object
    samples: Sequence[int]
    box: Box
    device: torch.device

    def smooth_normal(self, sigma: float) -> Tensor:
        """(N, *S) standard normal numbers: white noise under a Gaussian of `sigma` pixels."""
        return smooth_normals([self], sigma)


def smooth_normals(noises: Sequence[LocalNoise], sigma: float) -> Tensor:
    """(B * N, *S): `smooth_normal` of each of B noises, all with N samples and of one shape."""
    # Noise on a grid of that step is as good as on every pixel, at a fraction of the cost.
    starts = np.array([[side.start for side in noise.box] for noise in noises])
    firsts, sides = (starts / sigma).astype(int) - _REACH, box_shape(noises[0].box)
    counts = [int(side / sigma) + 2 * _REACH + 2 for side in sides]
    knots = [
        _normal(noise, tuple(map(slice, first.tolist(), (first + counts).tolist())))
        for noise, first in zip(noises, firsts, strict=True)
    ]
    field = sent(torch.from_numpy(np.stack(knots)), noises[0].device)
    for start, first, side, count in zip(starts.T, firsts.T, sides, counts, strict=True):
        places = (start[:, None, None] + np.arange(side)) / sigma
        distances = places - (first[:, None, None] + np.arange(count)[:, None])
        kernel = np.exp(-0.5 * distances**2) * (np.abs(distances) < _REACH)
        kernel = (kernel / np.linalg.norm(kernel, axis=1, keepdims=True)).astype(np.float32)
        field = field.movedim(2, -1)
        smoothed = field.flatten(1, -2) @ sent(torch.from_numpy(kernel), field.device)
        field = smoothed.view(*field.shape[:-1], side)
    return field.flatten(0, 1)


def _normal(noise: LocalNoise, box: Box) -> np.ndarray:
    side = _BLOCK[len(box)]
    values = np.empty((len(noise.samples), *box_shape(box)), np.float32)
    for corner in product(*(range(s.start // side * side, s.stop, side) for s in box)):
        block = tuple(slice(start, start + side) for start in corner)
        shared = intersection(block, box) or ()
        drawn = _block(repr(noise.key), tuple(noise.samples), corner)
        values[:, *relative(shared, box)] = drawn[:, *relative(shared, block)]
    return values


@lru_cache(maxsize=256)
def _block(key: str, samples: tuple[int, ...], corner: tuple[int, ...]) -> np.ndarray:
    shape = (_BLOCK[len(corner)],) * len(corner)
    streams = (np.random.default_rng(seed_of(key, "field", sample, corner)) for sample in samples)
    return np.stack([stream.standard_normal(shape, np.float32) for stream in streams])
