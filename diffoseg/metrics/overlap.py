"""IoU and Dice between all pairs of masks."""

from typing import NamedTuple

import numpy as np

from diffoseg.metrics.packing import PackedMasks
from diffoseg.utils.errors import DiffosegError, suggest

# The IoU of two empty masks under each convention.
EMPTY_IOU = {"standard": 1.0, "diffoseg": 0.0}


def check_convention(convention: str) -> None:
    if convention not in EMPTY_IOU:
        raise DiffosegError(
            f"{convention!r} is not a convention.", suggest(str(convention), EMPTY_IOU)
        )


def ratio(numerator: np.ndarray, denominator: np.ndarray, *, empty: float) -> np.ndarray:
    """numerator / denominator, and `empty` where the denominator is zero."""
    result = np.full(np.broadcast(numerator, denominator).shape, empty, dtype=float)
    return np.divide(numerator, denominator, out=result, where=denominator != 0)


class Overlap(NamedTuple):
    """|a & b| and |a| + |b| for each class and each pair from two aligned sets, (F, n_a, n_b)."""

    shared: np.ndarray
    total: np.ndarray

    @classmethod
    def of(cls, a: PackedMasks, b: PackedMasks) -> "Overlap":
        shared = np.zeros((len(a.bits), len(a), len(b)), np.int64)
        for block in a.word_blocks(8 * shared.size):
            both = a.bits[:, :, None, block] & b.bits[:, None, :, block]
            shared += np.bitwise_count(both).sum(-1, dtype=np.uint32)
        return cls(shared, a.volumes()[:, :, None] + b.volumes()[:, None, :])

    def iou(self, convention: str) -> np.ndarray:
        """IoU = |a & b| / |a | b|. The convention decides for two empty masks."""
        return ratio(self.shared, self.total - self.shared, empty=EMPTY_IOU[convention])

    def dice(self) -> np.ndarray:
        """Dice = 2 |a & b| / (|a| + |b|), and 1 for two empty masks."""
        return ratio(2 * self.shared, self.total, empty=1.0)
