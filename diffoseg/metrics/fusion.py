"""One mask from many."""

import numpy as np


def votes_for(samples: np.ndarray, label: int) -> np.ndarray:
    """How many of the (N, *S) samples hold `label` at each pixel."""
    votes = np.zeros(samples.shape[1:], dtype=np.min_scalar_type(len(samples)))
    for mask in samples:
        votes += mask == label
    return votes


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
