"""How generous each rater is over a whole image, which a patch of it cannot show."""

from collections.abc import Sequence

import numpy as np

from diffoseg.utils.labels import MISSING


def marked_areas(raters: np.ndarray) -> np.ndarray:
    """(M, *S) classes -> (M,) counts of foreground pixels. NaN for a rater who is missing."""
    return np.array([np.nan if m.flat[0] == MISSING else np.count_nonzero(m) for m in raters])


class Habits:
    """Ranks the raters of a case by what they marked outside a patch.

    The patch is left out, so that a habit holds only what distant places share. In its place
    stands each rater's usual share, which decides where the patch is all of the image.
    """

    def __init__(self, areas: Sequence[np.ndarray]) -> None:
        self._areas = np.array(areas)
        panel = np.nanmean(self._areas, axis=1, keepdims=True) + 0 * self._areas
        self._usual = (np.nansum(self._areas, axis=0) + 1) / (np.nansum(panel, axis=0) + 1)

    def quantiles(self, case: int, patch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(M,) numbers, of which a random present rater's is uniform on [0, 1)."""
        inside = marked_areas(patch)
        areas = self._areas[case] - inside + self._usual * np.nanmean(inside)
        # NaN sorts last, and ties fall at random.
        ranks = np.lexsort((rng.random(len(areas)), areas)).argsort()
        present = ~np.isnan(areas)
        return present * (ranks + rng.random(len(areas))) / present.sum()
