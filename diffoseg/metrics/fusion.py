"""One mask, or one map, from many masks."""

from dataclasses import replace
from itertools import compress

import numpy as np
from scipy.special import entr

from diffoseg.metrics.packing import WORD, PackedMasks


def majority(masks: PackedMasks) -> PackedMasks:
    """One mask: each class where at least half of `masks` give it. The higher class wins a tie."""
    bits = np.zeros_like(masks.bits[:, :1])
    for block in masks.word_blocks(len(masks.bits) * len(masks) * WORD):
        won = masks.votes(block) >= (len(masks) + 1) // 2
        bits[:, 0, block] = np.packbits(won, axis=-1).view(np.uint64)
    for lower in range(len(bits) - 1):
        bits[lower] &= ~np.bitwise_or.reduce(bits[lower + 1 :])
    return replace(masks, bits=bits)


def most_frequent(masks: PackedMasks) -> PackedMasks:
    """One mask: the most frequent label, background included. The higher label wins a tie."""
    classes = len(masks.bits)
    bits = np.zeros_like(masks.bits[:, :1])
    for block in masks.word_blocks(classes * len(masks) * WORD):
        votes = masks.votes(block).astype(np.int32)
        highest_first = np.concatenate([votes[::-1], len(masks) - votes.sum(0, keepdims=True)])
        won = classes - highest_first.argmax(0) == np.arange(1, classes + 1)[:, None]
        bits[:, 0, block] = np.packbits(won, axis=-1).view(np.uint64)
    return replace(masks, bits=bits)


def votes_for(samples: np.ndarray, label: int) -> np.ndarray:
    """How many of the (N, *S) samples hold `label` at each pixel."""
    votes = np.zeros(samples.shape[1:], dtype=np.min_scalar_type(len(samples)))
    for mask in samples:
        votes += mask == label
    return votes


class VoteMaps:
    """How many of the (N, *S) samples hold each class. Each map is made only when asked for.

    `inside` holds (K,) booleans that make two classes of them: these, and the rest.
    """

    def __init__(
        self, samples: np.ndarray, num_classes: int, inside: np.ndarray | None = None
    ) -> None:
        self._votes = [votes_for(samples, label) for label in range(num_classes)]
        if inside is not None:
            marked = sum(compress(self._votes, inside), np.zeros_like(self._votes[0]))
            self._votes = [len(samples) - marked, marked]
        self._frequencies = np.arange(len(samples) + 1) / len(samples)

    def probability(self) -> np.ndarray:
        """The foreground's frequency (*S) for two classes, else every class's (K, *S)."""
        votes = self._votes[1] if len(self._votes) == 2 else np.stack(self._votes)
        return self._frequencies.astype(np.float32)[votes]

    def uncertainty(self) -> np.ndarray:
        """-sum_k p_k log p_k, in nats."""
        terms = entr(self._frequencies).astype(np.float32)
        total = terms[self._votes[0]]
        for votes in self._votes[1:]:
            total += terms[votes]
        return total


def best_expected_dice(samples: np.ndarray, num_classes: int) -> np.ndarray:
    """argmax over m of mean_n Dice(m, s_n), among the level sets of each class's votes.

    The empty mask is a candidate, and wins when enough samples are empty. Where two classes
    claim a pixel, the one with more votes takes it.
    """
    best = np.zeros(samples.shape[1:], dtype=np.uint8)
    support = np.zeros_like(best, dtype=np.min_scalar_type(len(samples)))
    for label in range(1, num_classes):
        votes = votes_for(samples, label)
        claimed = (votes >= _best_threshold(samples, votes, label)) & (votes >= support)
        best[claimed] = label
        support[claimed] = votes[claimed]
    return best


def _best_threshold(samples: np.ndarray, votes: np.ndarray, label: int) -> int:
    def at_least(values: np.ndarray) -> np.ndarray:
        """How many values reach each threshold from 1 to N + 1, the last being the empty mask."""
        return np.bincount(values, minlength=len(samples) + 2)[:0:-1].cumsum()[::-1]

    shared = np.stack([at_least(votes[mask == label]) for mask in samples])
    sizes = shared[:, :1] + at_least(votes[votes > 0])
    dice = np.where(sizes > 0, 2 * shared / np.maximum(sizes, 1), 1)
    return 1 + int(dice.mean(0).argmax())
