"""Measures that compare the samples' vote p with the raters' vote q at each pixel."""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from diffoseg.metrics.overlap import ratio
from diffoseg.metrics.packing import WORD, PackedMasks

PAPER_THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.9)
RELIABILITY_BINS = 10


class Votes(NamedTuple):
    """`pixels[f, i, j]`: how many pixels get class f from i samples and from j raters."""

    pixels: np.ndarray

    @classmethod
    def of(cls, samples: PackedMasks, raters: PackedMasks) -> "Votes":
        classes, rows, columns = len(samples.bits), len(samples) + 1, len(raters) + 1
        pixels = np.zeros((classes, rows, columns), np.int64)
        offsets = np.arange(classes)[:, None] * rows
        for block in samples.word_blocks(classes * (rows + columns) * WORD):
            cells = (offsets + samples.votes(block)) * columns + raters.votes(block)
            pixels += np.bincount(cells.ravel(), minlength=pixels.size).reshape(pixels.shape)
        # Words that nobody marks were never stored, and the last word is padded.
        pixels[:, 0, 0] += samples.pixels - pixels.sum((1, 2))
        return cls(pixels)

    def shares(self) -> tuple[np.ndarray, np.ndarray]:
        """p as a column (N + 1, 1) and q as a row (M + 1,)."""
        _, rows, columns = self.pixels.shape
        return np.arange(rows)[:, None] / (rows - 1), np.arange(columns) / (columns - 1)

    def soft_dice(self, thresholds: Sequence[float] = PAPER_THRESHOLDS) -> np.ndarray:
        """mean_t Dice(p > t, q > t), (F,)."""
        # at_least[f, i, j] counts the pixels with i or more samples and j or more raters.
        at_least = self.pixels[:, ::-1, ::-1].cumsum(1).cumsum(2)[:, ::-1, ::-1]
        i, j = (_fewest_above(tuple(thresholds), size - 1) for size in self.pixels.shape[1:])
        sizes = at_least[:, i, 0] + at_least[:, 0, j]
        return ratio(2 * at_least[:, i, j], sizes, empty=1.0).mean(1)

    def brier(self) -> np.ndarray:
        """Brier = mean over all pixels of (p - q)^2, (F,)."""
        p, q = self.shares()
        return (self.pixels * (p - q) ** 2).sum((1, 2)) / self.pixels.sum((1, 2))

    def uncertainty_correlation(self) -> np.ndarray:
        """Pearson's r of H(p) and H(q) over the pixels that anyone marks, (F,).

        H is the binary entropy. The result is NaN where H(q) is constant, and for one sample.
        Samples that show no doubt where the raters differ have failed, and get 0.
        """
        marked = self.pixels.astype(float)
        marked[:, 0, 0] = 0
        weights = ratio(marked, marked.sum((1, 2), keepdims=True), empty=0.0)
        x, y = (entr(share) + entr(1 - share) for share in self.shares())
        x, y = (h - (weights * h).sum((1, 2), keepdims=True) for h in (x, y))
        xy, xx, yy = ((weights * product).sum((1, 2)) for product in (x * y, x * x, y * y))
        correlation = ratio(xy, np.sqrt(xx * yy) * (xx > 1e-20), empty=0.0)
        several = self.pixels.shape[1] > 2
        return np.where(several & (yy > 1e-20), correlation, np.nan)

    def reliability(self) -> np.ndarray:
        """(F, 3, bins): pixels, sum of p and sum of q, in equal bins of p. The last includes 1."""
        p, q = self.shares()
        count = len(p) - 1
        bins = np.minimum(np.arange(count + 1) * RELIABILITY_BINS // count, RELIABILITY_BINS - 1)
        sums = np.stack([(self.pixels * value).sum(2) for value in (1, p, q)], axis=1)
        return sums @ np.eye(RELIABILITY_BINS)[bins]


@lru_cache
def _fewest_above(thresholds: tuple[float, ...], voters: int) -> list[int]:
    # In exact fractions, so that 3 of 10 is not above 0.3.
    exact = (Fraction(str(threshold)) for threshold in thresholds)
    return [t.numerator * voters // t.denominator + 1 for t in exact]
