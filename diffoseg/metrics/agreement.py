"""How far raters agree with each other, with no model."""

import math
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from diffoseg.metrics.overlap import Overlap, ratio
from diffoseg.metrics.packing import PackedMasks

_STAPLE_ITERATIONS = 200


def fleiss_kappa(raters: PackedMasks) -> tuple[np.ndarray, float]:
    """kappa = 1 - D / D_e over all pixels: (F,) for each class against the rest, and overall.

    D is the chance that two different raters disagree on a pixel, and D_e that two labels drawn
    from all the masks differ. NaN for one rater, or where all masks hold one label.
    """
    count, classes = len(raters), len(raters.bits)
    if count < 2:
        return np.full(classes, np.nan), math.nan
    anything = PackedMasks(np.bitwise_or.reduce(raters.bits)[None], raters.words, raters.shape)
    # Each label against the rest. The last is the background, which disagrees as `anything` does.
    observed, expected = np.concatenate([_disagreement(raters), _disagreement(anything)], axis=-1)
    by_class = 1 - ratio(observed[:classes], expected[:classes], empty=np.nan)
    return by_class, float(1 - ratio(observed.sum(), expected.sum(), empty=np.nan))


def _disagreement(raters: PackedMasks) -> np.ndarray:
    overlap, count = Overlap.of(raters, raters), len(raters)
    differing = (overlap.total - 2 * overlap.shared).sum((1, 2))
    share = raters.volumes().mean(1) / raters.pixels
    return np.stack([differing / (count * (count - 1) * raters.pixels), 2 * share * (1 - share)])


class Staple(NamedTuple):
    """STAPLE's estimate: (*S) class indices, and each rater's (F, M) rates. NaN if undefined."""

    mask: np.ndarray
    sensitivity: np.ndarray
    specificity: np.ndarray


def staple(raters: PackedMasks) -> Staple:
    """SimpleITK's STAPLE for each class against the rest.

    A pixel takes the likeliest class whose probability is at least 1/2, the higher on a tie.
    """
    mask = np.zeros(raters.shape, np.uint8)
    best = np.full(raters.shape, 0.5, np.float32)
    sensitivity, specificity = np.full((2, len(raters.bits), len(raters)), np.nan)
    for index, volumes in enumerate(raters.volumes()):
        # SimpleITK answers NaN when every mask is empty, or every mask is full.
        if not volumes.any():
            specificity[index] = 1
        elif (volumes == raters.pixels).all():
            mask[...], sensitivity[index] = index + 1, 1
        else:
            solver = sitk.STAPLEImageFilter()
            solver.SetMaximumIterations(_STAPLE_ITERATIONS)
            regions = (raters.region(index, rater).view(np.uint8) for rater in range(len(raters)))
            estimate = solver.Execute([sitk.GetImageFromArray(region) for region in regions])
            # Single precision rounds away the error that would otherwise break exact ties.
            probability = sitk.GetArrayViewFromImage(estimate).astype(np.float32)
            mask[probability >= best] = index + 1
            np.maximum(best, probability, out=best)
            specificity[index] = solver.GetSpecificity()
            if probability.max() >= 0.5:
                sensitivity[index] = solver.GetSensitivity()
    return Staple(mask, sensitivity, specificity)
