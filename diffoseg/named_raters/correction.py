"""What a new rater does to a known rater's outline.

It works on masks as signed distances, in which an outline can be moved, smoothed or mixed with
another. Lengths are in the model's finest pixels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn

from diffoseg.bundle.spec import ModelSpec
from diffoseg.inferers.tiling import labels_on_own_grid
from diffoseg.networks.layers import conv, zeroed
from diffoseg.utils.boxes import Box, bounding_box

# No correction marks a pixel further than this from the known rater's mask.
REACH = 24
_WIDTH = {2: 16, 3: 8}
_DILATIONS = (1, 2, 4, 1)


@dataclass(frozen=True)
class WorkingGrid:
    """The grid that a model works on, and what lies on it.

    Attributes:
        pixel: The sides of a pixel, as multiples of the shortest.
    """

    pixel: tuple[float, ...]
    channels: int
    num_classes: int

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        sides = spec.config.input.spacing or spec.fingerprint.spacing
        pixel = tuple(side / min(sides) for side in sides)
        return cls(pixel, spec.fingerprint.channels, spec.num_classes)

    @property
    def dims(self) -> int:
        return len(self.pixel)


class Refiner(nn.Module):
    """Moves an outline by what the image shows near it."""

    def __init__(self, grid: WorkingGrid) -> None:
        super().__init__()
        dims, classes = grid.dims, grid.num_classes
        width = _WIDTH[dims]
        self.enter = conv(dims, grid.channels + classes, width, 1)
        self.layers = nn.ModuleList(conv(dims, width, width, dilation=d) for d in _DILATIONS)
        self.leave = conv(dims, width, classes, 1)

    @classmethod
    def blank(cls, grid: WorkingGrid) -> Self:
        """With all weights at zero, and without drawing on the global random state."""
        with torch.device("meta"):
            refiner = cls(grid)
        return zeroed(refiner.to_empty(device="cpu"))

    def forward(self, distances: Tensor, image: Tensor) -> Tensor:
        """(B, K, *S) and (B, C, *S) -> (B, K, *S) logits."""
        logits = distances.asinh()
        hidden = self.enter(torch.cat([logits / 2, image], 1)).relu()
        for layer in self.layers:
            hidden = hidden + layer(hidden).relu()
        return logits + self.leave(hidden)


def signed_distance(region: np.ndarray, pixel: Sequence[float] | None = None) -> np.ndarray:
    """The distance to the outline, which runs between pixels: positive inside, float32.

    It is infinite where there is no outline.
    """
    if region.all() or not region.any():
        return np.where(region, np.inf, -np.inf).astype(np.float32)
    inside = ndimage.distance_transform_edt(region, pixel)
    outside = ndimage.distance_transform_edt(~region, pixel)
    return np.where(region, inside - 0.5, 0.5 - outside).astype(np.float32)


def class_distances(
    mask: np.ndarray, num_classes: int, limit: float, pixel: Sequence[float] | None = None
) -> np.ndarray:
    """(*S) -> (K, *S), each class's signed distance up to `limit`. Their argmax is the mask."""
    background = signed_distance(mask == 0, pixel)
    if num_classes == 2:
        others = [-background]
    else:
        others = [signed_distance(mask == label, pixel) for label in range(1, num_classes)]
    return np.stack([background, *others]).clip(-limit, limit)


def box_around(region: np.ndarray, margins: Sequence[int]) -> Box:
    return tuple(
        slice(max(side.start - margin, 0), min(side.stop + margin, length))
        for side, margin, length in zip(bounding_box(region), margins, region.shape, strict=True)
    )


def window_of(marked: np.ndarray, grid: WorkingGrid) -> Box:
    """All that a correction can reach from the `marked` pixels."""
    return box_around(marked, [math.ceil(REACH / side) for side in grid.pixel])


def smoothed(distances: np.ndarray, sigma: float, grid: WorkingGrid) -> np.ndarray:
    """(K, *S) distances after a Gaussian blur, which rounds the outline off."""
    sigmas = [0, *(sigma / side for side in grid.pixel)]
    return ndimage.gaussian_filter(distances, sigmas, mode="nearest") if sigma else distances


@dataclass(frozen=True)
class RaterCorrection:
    """Smooth, widen, shift, then refine. The default changes nothing.

    Attributes:
        margin: Added all round the lesion, or taken away if negative.
        shift: Whole pixels along each of the model's axes, or () for none.
    """

    smoothing: float = 0.0
    margin: float = 0.0
    shift: tuple[int, ...] = ()
    refiner: Refiner | None = None

    def distances(self, mask: np.ndarray, grid: WorkingGrid) -> Tensor:
        """(*S) -> (K, *S): the outline before the refiner."""
        fields = class_distances(mask, grid.num_classes, REACH, grid.pixel)
        fields = smoothed(fields, self.smoothing, grid)
        if self.shift:
            fields = ndimage.shift(fields, (0, *self.shift), order=0, mode="nearest")
        fields[0] -= self.margin
        fields[1:] += self.margin
        return torch.from_numpy(fields)

    @torch.no_grad()
    def paint(self, target: Tensor, mask: Tensor, image: Tensor, grid: WorkingGrid) -> None:
        """Draw into the blank `target`, from a mask and its (C, *S) image on the model's grid."""
        dims = grid.dims
        working, own = mask.shape[-dims:], target.shape[-dims:]
        planes = mask.reshape(-1, *working).numpy()
        images = image.reshape(len(image), -1, *working).unbind(1)
        for plane, seen, result in zip(planes, images, target.view(-1, *own), strict=True):
            if plane.any():
                window = window_of(plane > 0, grid)
                scores = self._scores(plane[window], seen[:, *window], grid)
                box, labels = labels_on_own_grid(scores, window, window, working, own)
                result[box] = labels[0]

    def _scores(self, mask: np.ndarray, image: Tensor, grid: WorkingGrid) -> Tensor:
        distances = self.distances(mask, grid).unsqueeze(0)
        if self.refiner is None:
            return distances
        in_reach = distances[:, :1] + self.margin < REACH - 1
        return torch.where(in_reach, self.refiner(distances, image.unsqueeze(0)), distances)
