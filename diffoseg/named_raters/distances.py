"""Masks as signed distances, in which an outline can be moved, smoothed or mixed with another."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from diffoseg.utils.boxes import bounding_box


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


def box_around(region: np.ndarray, margins: Sequence[int]) -> tuple[slice, ...]:
    return tuple(
        slice(max(side.start - margin, 0), min(side.stop + margin, length))
        for side, margin, length in zip(bounding_box(region), margins, region.shape, strict=True)
    )
