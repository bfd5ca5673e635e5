"""The measures of an inter-observer study, for one structure of one case."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from diffoseg.evaluation.score_table import CaseScores, Key
from diffoseg.metrics.distance import added_path_lengths, surface_scores
from diffoseg.metrics.overlap import Overlap, ratio
from diffoseg.metrics.packing import PackedMasks

MEASURES = ("dice", "surface_dice", "hd95", "hausdorff", "added_path_length", "conformity_index")
# These depend on the size of a pixel.
LENGTHS = ("surface_dice", "hd95", "hausdorff", "added_path_length", "volume", "volume_difference")


class PairTables:
    """Each measure from a row's mask to a column's, (n, n), for binary masks."""

    def __init__(self, masks: PackedMasks, spacing: Sequence[float], tolerance: float) -> None:
        overlap, pairs = Overlap.of(masks, masks), list(combinations(range(len(masks)), 2))
        surfaces = surface_scores(masks, pairs, spacing, tolerance)[:, 0]
        added = added_path_lengths(masks, spacing, tolerance)
        self._tables = dict(zip(MEASURES[:5], [overlap.dice()[0], *surfaces, added], strict=True))
        self._shared, self._united = overlap.shared[0], (overlap.total - overlap.shared)[0]
        self._volumes = masks.volumes()[0] * float(np.prod(spacing))

    def put(
        self, scores: CaseScores, key: Key, rows: Sequence[int], columns: Sequence[int]
    ) -> None:
        """The mean over the pairs of different masks. Every case weighs the same."""
        pairs = tuple(np.transpose([(a, b) for a in rows for b in columns if a != b]))
        for name, table in self._tables.items():
            if len(defined := table[pairs][~np.isnan(table[pairs])]):
                scores.put_overall((*key, name), float(defined.mean()))
        index = ratio(self._shared[pairs].sum(), self._united[pairs].sum(), empty=np.nan)
        scores.put_overall((*key, "conformity_index"), float(index))

    def put_volumes(self, scores: CaseScores, key: Key, own: int, others: Sequence[int]) -> None:
        volume, usual = self._volumes[own], self._volumes[others].mean()
        scores.put_overall((*key, "volume"), volume)
        scores.put_overall((*key, "volume_difference"), volume - usual)
        scores.put_ratio((*key, "volume_bias"), [volume - usual], [usual])


def contour_scores(tables: PairTables, names: Sequence[str], *, has_candidate: bool) -> CaseScores:
    """`names` are those of the first masks. The candidate's comes after them."""
    scores, panel = CaseScores(), list(range(len(names)))
    if len(panel) < 2:
        return scores
    tables.put(scores, ("metrics",), panel, panel)
    for own, name in enumerate(names):
        others = [other for other in panel if other != own]
        tables.put(scores, ("by_rater", name), [own], others)
        tables.put_volumes(scores, ("by_rater", name), own, others)
        for other in others:
            tables.put(scores, ("pairs", name, names[other]), [own], [other])
            tables.put_volumes(scores, ("pairs", name, names[other]), own, [other])
    if has_candidate:
        tables.put(scores, ("candidate", "metrics"), [len(panel)], panel)
        tables.put_volumes(scores, ("candidate", "metrics"), len(panel), panel)
        # On the candidate's cases alone, so that like is set against like.
        tables.put(scores, ("candidate", "observers"), panel, panel)
    return scores
