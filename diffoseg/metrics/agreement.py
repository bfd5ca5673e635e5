"""How far raters agree with each other, with no model."""

import math

import numpy as np

from diffoseg.metrics.overlap import Overlap, ratio
from diffoseg.metrics.packing import PackedMasks


def fleiss_kappa(raters: PackedMasks) -> tuple[np.ndarray, float]:
    """kappa = 1 - D / D_e over all pixels: (F,) for each class against the rest, and overall.

    D is the probability that two raters disagree on a pixel, and D_e that two labels drawn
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
