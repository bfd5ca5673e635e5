"""Bands around an outline, and the split conformal prediction that sets their width.

A band is an inner and an outer mask. It holds a rater's mask if 95% of that lies in the outer, and
95% of the inner in that.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real

import numpy as np
from scipy import ndimage
from scipy.special import logit

from diffoseg.io.regions import Region, nothing
from diffoseg.panel import PanelSamples
from diffoseg.utils.errors import DiffosegError

LEVELS = tuple(percent / 100 for percent in range(50, 100))

_HELD = Fraction(95, 100)
# The vote is blurred a little, and a share of it widely, which orders the pixels that no sample
# or every sample marks. The wide sigma grows with the radius.
_SIGMA, _WIDE_SHARE, _WIDE_SIGMA = 0.7, 0.2, 0.2
_LEAST_VOTE = 1e-6
# A band is wider where the samples differ more, where the image has less contrast, and where more
# samples are empty. A stored calibration holds only for these numbers.
_BY_BLUR, _BY_CONTRAST, _BY_EMPTY = 0.35, -0.25, 0.55
_LEAST_BLUR, _CONTRASTS = 0.1, (0.03, 1.0)
_SURROUNDINGS = 32


class Bands:
    """Nested bands. At a width w, the outer mask has the depths from -w, and the inner over w.

    Attributes:
        depth: Of each pixel of `box`. It is the log odds of the vote, over the case's own scale.
    """

    def __init__(self, panel: PanelSamples) -> None:
        self.box, self.depth = nothing(len(panel.shape)).box, np.zeros((0,) * len(panel.shape))
        if not panel.regions:
            return
        wide = _SIGMA + _WIDE_SIGMA * panel.radius
        self.box = panel.around(4 * wide + 1)
        vote = panel.vote(self.box)
        near, far = (ndimage.gaussian_filter(vote, s / panel.steps) for s in (_SIGMA, wide))
        smooth = (1 - _WIDE_SHARE) * near + _WIDE_SHARE * far
        scale = (panel.blur + _LEAST_BLUR) ** _BY_BLUR * _contrast(panel) ** _BY_CONTRAST
        scale *= math.exp(_BY_EMPTY * (1 - len(panel.regions) / panel.count))
        self.depth = logit(np.minimum(smooth, 1 - _LEAST_VOTE)) / scale
        self.depth[smooth < _LEAST_VOTE] = -np.inf

    def at(self, width: float) -> tuple[Region, Region]:
        """The inner mask and the outer."""
        return Region.of(self.depth > width, self.box), Region.of(self.depth >= -width, self.box)

    def width_for(self, mask: Region) -> float:
        """The least from which every band holds `mask`, which is not empty. It may be infinite."""
        inside, needed = mask.within(self.box), math.ceil(_HELD * mask.size)
        if needed > len(own := self.depth[inside]):
            return math.inf
        outer = -np.partition(own, -needed)[-needed]
        deep = self.depth > 0
        order = np.argsort(-self.depth[deep], kind="stable")
        shared, sizes = inside[deep][order].cumsum(), np.arange(1, len(order) + 1)
        failing = self.depth[deep][order][shared * _HELD.denominator < sizes * _HELD.numerator]
        return float(max(outer, failing.max(initial=0)))


def _contrast(panel: PanelSamples) -> float:
    """Between the structure and a rim around it, over the range of values in its surroundings."""
    box = panel.around(_SURROUNDINGS)
    vote, image = panel.vote(box), panel.image(box)
    inside = vote >= min(vote.max(), 0.5)
    sides = (2 * np.ceil(np.divide.outer((1, 5), panel.steps)) + 1).astype(int)
    near, far = (ndimage.maximum_filter(inside, side) for side in sides.tolist())
    if not (rim := far & ~near).any():
        return _CONTRASTS[0]
    gaps = np.abs(np.median(image[:, inside], 1) - np.median(image[:, rim], 1))
    low, high = np.quantile(
        image.reshape(len(image), -1).astype(np.float32), [0.001, 0.999], axis=1
    )
    return float(np.clip((gaps / np.maximum(high - low, 1e-12)).max(), *_CONTRASTS))


def level_index(coverage: object) -> int:
    """That of the first of `LEVELS` that is no lower."""
    if not (isinstance(coverage, Real) and LEVELS[0] <= float(coverage) <= LEVELS[-1]):
        fix = f"Give a share from {LEVELS[0]} to {LEVELS[-1]}, such as 0.9."
        raise DiffosegError(f"coverage is {coverage!r}.", fix)
    return bisect_left(LEVELS, float(coverage) - 1e-6)


def patients_needed(level: float) -> int:
    return math.ceil(round(level / (1 - level), 9))


def conformal_limit(scores: Sequence[float], patients: Sequence[str], level: float) -> float:
    """What the score of a new patient's mask stays within, with a probability of at least `level`.

    Each patient weighs the same, as does the new one, whose scores count as infinite (hierarchical
    conformal prediction: Lee, Barber and Willett, arXiv 2306.06342).
    """
    counts, order = Counter(patients), np.argsort(scores)
    weights = np.array([1 / counts[patient] for patient in patients])[order]
    enough = np.flatnonzero(weights.cumsum() >= level * (len(counts) + 1) - 1e-9)
    return float(scores[order[enough[0]]]) if len(enough) else math.inf
