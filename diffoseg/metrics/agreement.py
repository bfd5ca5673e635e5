"""How far raters agree: Fleiss' kappa and STAPLE from their masks, and as a model expects it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from diffoseg.metrics.packing import WORD, Overlap, PackedMasks, align, ratio

_ITERATIONS = 200
_SETTLED = 1e-7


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
    observed, expected = np.concatenate([_kappa_terms(raters), _kappa_terms(anything)], axis=-1)
    by_class = 1 - ratio(observed[:classes], expected[:classes], empty=np.nan)
    return by_class, float(1 - ratio(observed.sum(), expected.sum(), empty=np.nan))


def _kappa_terms(raters: PackedMasks) -> np.ndarray:
    overlap, count = Overlap.of(raters, raters), len(raters)
    differing = (overlap.total - 2 * overlap.shared).sum((1, 2))
    share = raters.volumes().mean(1) / raters.pixels
    return np.stack([differing / (count * (count - 1) * raters.pixels), 2 * share * (1 - share)])


class Staple(NamedTuple):
    """The estimate, as one mask, and each rater's (F, M) rates, which are NaN if undefined."""

    fused: PackedMasks
    sensitivity: np.ndarray
    specificity: np.ndarray


def staple(raters: PackedMasks) -> Staple:
    """STAPLE (Warfield et al., 2004) for each class against the rest, with ITK's start and prior.

    Pixels with the same votes are alike, so it iterates over the patterns of votes and their
    counts. That gives the whole image's answer from the disputed pixels alone. A pixel takes the
    likeliest class whose probability is at least 1/2, the higher on a tie.
    """
    everyone, anyone = (op.reduce(raters.bits, axis=1) for op in (np.bitwise_and, np.bitwise_or))
    disputed = np.flatnonzero((everyone != anyone).any(0))
    doubtful = replace(raters, bits=raters.bits[..., disputed], words=raters.words[disputed])
    sensitivity, specificity = np.full((2, len(raters.bits), len(raters)), np.nan)
    best = np.full(len(disputed) * WORD, 0.5, np.float32)
    winner = np.zeros(len(best), np.uint8)
    for index in range(len(raters.bits)):
        marks = replace(doubtful, bits=doubtful.bits[[index]]).marks(slice(None))[0]
        votes = marks.sum(0, dtype=np.min_scalar_type(len(raters)))
        split = (votes > 0) & (votes < len(raters))
        patterns, which, counts = _patterns(marks[:, split])
        agreed = int(np.bitwise_count(everyone[index]).sum())
        patterns = np.vstack([patterns, [[True], [False]] * np.ones(len(raters), bool)])
        counts = np.append(counts, [agreed, raters.pixels - agreed - counts.sum()])
        chances, sensitivity[index], specificity[index] = _solve(patterns, counts)
        # Single precision rounds away the error that would otherwise break exact ties.
        probability = (votes == len(raters)).astype(np.float32)
        probability[split] = chances[which]
        winner[probability >= best] = index + 1
        np.maximum(best, probability, out=best)
        if not (agreed or (winner == index + 1).any()):
            sensitivity[index] = np.nan
    for label, bits in enumerate(everyone, 1):
        bits[disputed] = np.packbits(winner == label).view(np.uint64)
    return Staple(replace(raters, bits=everyone[:, None]), sensitivity, specificity)


def _patterns(marks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of (M, pixels) votes: the (P, M) distinct ones, each pixel's, and their counts."""
    keys = np.zeros(marks.shape[1], np.int64)
    for number, own in enumerate(marks, 1):
        keys = 2 * keys + own
        if number % 24 == 0:  # Renumbered, so that any count of raters fits.
            keys = np.unique(keys, return_inverse=True)[1]
    _, first, which, counts = np.unique(keys, True, True, True)
    return marks[:, first].T.astype(bool), which, counts


def _solve(patterns: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # Two raters give three counts of pixels, which cannot settle four rates. Iterating would end at
    # their union or at their intersection by chance. So they get their union, also their majority.
    are_two = patterns.shape[1] == 2
    chances = patterns.any(1).astype(float) if are_two else patterns.mean(1)
    prior = chances @ counts / counts.sum()
    rates = np.full((2, patterns.shape[1]), np.inf)
    for _ in range(_ITERATIONS):
        inside, outside, earlier = chances * counts, (1 - chances) * counts, rates
        right = np.stack([inside @ patterns, outside @ ~patterns])
        rates = ratio(right, np.array([[inside.sum()], [outside.sum()]]), empty=np.nan)
        if are_two or not 0 < prior < 1:
            break
        found, spared = rates
        marked = prior * np.where(patterns, found, 1 - found).prod(1)
        unmarked = (1 - prior) * np.where(patterns, 1 - spared, spared).prod(1)
        chances = ratio(marked, marked + unmarked, empty=0)
        if np.abs(rates - earlier).max() <= _SETTLED:
            break
    return chances, rates[0], rates[1]


class Disagreement(NamedTuple):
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
    for block in panel.word_blocks(len(panel.bits) * max(len(panel), len(each)) * WORD):
        words, usual = panel.words[block], _frequencies(panel, block)
        shares = np.stack([_frequencies(own, block) for own in each])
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


def _frequencies(samples: PackedMasks, block: slice) -> np.ndarray:
    """(K, pixels) of each label, in a block of words."""
    votes = samples.votes(block)
    return np.vstack([len(samples) - votes.sum(0), votes]) / len(samples)
