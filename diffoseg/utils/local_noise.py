"""Random numbers that belong to places in an image, so that tiles agree where they overlap."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from diffoseg.utils.boxes import Box, intersection
from diffoseg.utils.rng import seeded, uniform

# By number of spatial axes: the side of the blocks that are seeded apart.
_BLOCK = {2: 128, 3: 32}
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
        # Noise on a grid of that step is as good as on every pixel, at a fraction of the cost.
        grid = tuple(
            slice(int(side.start / sigma) - _REACH, int(side.stop / sigma) + _REACH + 1)
            for side in self.box
        )
        field = (2 * self._uniform(grid).clamp_min(1e-7) - 1).erfinv() * 2**0.5
        for side, knots in zip(self.box, grid, strict=True):
            places, centres = (
                torch.arange(each.start, each.stop, device=self.device) for each in (side, knots)
            )
            kernel = (-0.5 * (places / sigma - centres.unsqueeze(1)) ** 2).exp()
            field = field.movedim(1, -1) @ (kernel / kernel.norm(dim=0))
        return field

    def _uniform(self, box: Box) -> Tensor:
        side = _BLOCK[len(box)]
        shape = [each.stop - each.start for each in box]
        values = torch.empty(len(self.samples), *shape, device=self.device)
        for corner in product(*(range(s.start // side * side, s.stop, side) for s in box)):
            block = tuple(slice(start, start + side) for start in corner)
            shared = intersection(block, box) or ()
            into, out_of = (
                [
                    slice(s.start - o.start, s.stop - o.start)
                    for s, o in zip(shared, origin, strict=True)
                ]
                for origin in (box, block)
            )
            for row, sample in zip(values, self.samples, strict=True):
                generator = seeded(self.key, "field", sample, corner, device=self.device)
                row[*into] = uniform((side,) * len(box), generator, self.device)[*out_of]
        return values
