import numpy as np
import pytest

from diffoseg import metrics
from diffoseg.inferers.representative import pool_size, representatives


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_no_single_swap_lowers_the_ged_of_the_chosen_masks(classes, seed):
    rng = np.random.default_rng(seed)
    marked = rng.random((12, 3, 4)) < rng.random((12, 1, 1))
    pool = (rng.integers(1, classes, marked.shape) * marked).astype(np.uint8)
    chosen = representatives(pool, 3, classes)

    def ged(numbers):
        return float(metrics.ged(pool[numbers][None], pool[None], num_classes=classes))

    assert len(set(chosen)) == 3
    assert (np.diff(marked[chosen].sum((1, 2))) >= 0).all()
    for other in set(range(12)) - set(chosen):
        for place in range(3):
            assert ged([*np.delete(chosen, place), other]) >= ged(chosen) - 1e-6


def test_each_opinion_keeps_its_share_whatever_the_order_of_the_pool():
    opinions = np.array([[[0, 0, 0]], [[1, 0, 0]], [[0, 1, 1]]], np.uint8)
    pool = opinions[[1, 0, 0, 2] * 4]
    assert pool[representatives(pool, 4, 2)].sum((1, 2)).tolist() == [0, 0, 1, 2]
    assert len(representatives(np.zeros_like(pool), 4, 2)) == 4


def test_the_pool_shrinks_for_large_images_and_sets_but_never_below_the_set():
    assert pool_size(16, 128 * 128, 5) == 80
    assert pool_size(16, 512 * 512 * 300, 5) == 16
    assert pool_size(1000, 64, 5) == 1000
