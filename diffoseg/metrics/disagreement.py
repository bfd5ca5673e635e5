"""How far raters will disagree on one case, from samples of each rater's prompt and the panel's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from diffoseg.metrics.overlap import Overlap
from diffoseg.metrics.packing import WORD, PackedMasks, align


@dataclass(frozen=True)
class Disagreement:
    """With p_m the label frequencies of rater m's samples at a pixel, and p the panel's.

    Attributes:
        between_raters: (*S), mean over pairs of 1 - p_m . p_n: how often two raters differ.
        against_panel: (*S), mean over raters of |p_m - p| / 2: the systematic part.
        relative: The expected 1 - IoU between two raters, averaged over classes.
        pixels: The sum of `between_raters`: how many pixels two raters are expected to differ on.
        size: The mean number of pixels that the panel's samples mark.
        departures: For each rater, the sum of |p_m - p| / 2.
    """

    between_raters: np.ndarray
    against_panel: np.ndarray
    relative: float
    pixels: float
    size: float
    departures: dict[str, float]


def disagreement(panel: PackedMasks, raters: Mapping[str, PackedMasks]) -> Disagreement:
    """From two or more raters' samples. Given the image, raters are taken to be independent."""
    panel, *each = align([panel, *raters.values()])
    # Only words that some sample marks are visited, so a volume costs what its lesion does.
    between, against = np.zeros((2, -(-panel.pixels // WORD), WORD), np.float32)
    departures = np.zeros(len(each))
    for words, usual, shares in _frequencies(panel, each):
        alike = (shares.sum(0) ** 2 - (shares**2).sum(0)).sum(0) / (len(each) * (len(each) - 1))
        between[words] = (1 - alike).clip(0, 1).reshape(-1, WORD)
        apart = np.abs(shares - usual).sum(1) / 2
        against[words] = apart.mean(0).reshape(-1, WORD)
        departures += apart.sum(1)
    overlaps = [Overlap.of(a, b).iou("standard").mean() for a, b in combinations(each, 2)]
    return Disagreement(
        between_raters=between.ravel()[: panel.pixels].reshape(panel.shape),
        against_panel=against.ravel()[: panel.pixels].reshape(panel.shape),
        relative=float(1 - np.mean(overlaps)),
        pixels=float(between[panel.words].sum(dtype=np.float64)),
        size=float(panel.volumes().sum(0).mean()),
        departures=dict(zip(raters, departures.tolist(), strict=True)),
    )


def _frequencies(
    panel: PackedMasks, raters: list[PackedMasks]
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Blocks of words, with the panel's (K, P) label frequencies and the raters' (M, K, P)."""

    def of(samples: PackedMasks, block: slice) -> np.ndarray:
        votes = samples.votes(block)
        return np.vstack([len(samples) - votes.sum(0), votes]) / len(samples)

    for block in panel.word_blocks(len(panel.bits) * max(len(panel), len(raters)) * WORD):
        yield panel.words[block], of(panel, block), np.stack([of(own, block) for own in raters])
