"""Choosing a few masks that stand for many."""

import numpy as np
from torch import Tensor

from diffoseg.metrics.packing import Overlap, pack

_LARGEST_POOL = 256
_POOL_PIXELS = 2**26
_MOST_ROUNDS = 20


def representative_set(pool: Tensor, count: int, num_classes: int) -> Tensor:
    """`count` masks that stand for a `pool` of stratified samples."""
    if len(pool) == count:
        return pool
    return pool[representatives(pool.numpy(), count, num_classes)]


def pool_size(count: int, pixels: int, times: int) -> int:
    """`times` as many masks as are wanted, or as many as take little time and memory."""
    return max(min(times * count, _LARGEST_POOL, _POOL_PIXELS // pixels), count)


def representatives(pool: np.ndarray, count: int, num_classes: int) -> np.ndarray:
    """The numbers of `count` of the (N, *S) masks, by area, with a low GED against them all.

    It starts from evenly spaced ones, and swaps one at a time while that lowers the GED.
    """
    packed = pack(pool, num_classes)
    distance = 1 - Overlap.of(packed, packed).iou("standard").mean(0)
    remoteness = count * distance.mean(1)
    chosen = (2 * np.arange(count) + 1) * len(pool) // (2 * count)
    for _ in range(_MOST_ROUNDS):
        before = chosen.copy()
        for place in range(count):
            others = np.delete(chosen, place)
            cost = remoteness - distance[:, others].sum(1)
            cost[others] = np.inf
            if cost.min() < cost[chosen[place]] - 1e-9:
                chosen[place] = cost.argmin()
        if np.array_equal(chosen, before):
            break
    return chosen[packed.volumes().sum(0)[chosen].argsort(kind="stable")]
