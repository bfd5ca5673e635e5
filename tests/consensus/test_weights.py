from collections import Counter
from itertools import combinations
from math import comb

import pytest
import torch

from diffoseg import DiffosegError
from diffoseg.consensus import draw_weights
from diffoseg.utils.rng import seeded

PRESENT = torch.tensor([True, False, True, True]).expand(20_000, -1)


@pytest.mark.parametrize("law", ["subset", "single", "full", "dirichlet"])
@pytest.mark.parametrize("alpha", [1e-4, 1.0])
def test_weights_lie_on_the_simplex_of_the_present_raters(law, alpha):
    weights = draw_weights(PRESENT, law=law, alpha=alpha, generator=seeded(0))
    assert (weights >= 0).all()
    assert (weights[:, 1] == 0).all()
    torch.testing.assert_close(weights.sum(1), torch.ones(len(PRESENT)))
    torch.testing.assert_close(weights.mean(0), PRESENT[0] / 3, atol=0.012, rtol=0)


def test_subset_picks_a_size_and_then_a_subset_uniformly():
    weights = draw_weights(PRESENT, law="subset", generator=seeded(1))
    counts = Counter(tuple(m for m, w in enumerate(row) if w) for row in weights.tolist())
    for size in (1, 2, 3):
        for subset in combinations((0, 2, 3), size):
            assert counts[subset] / len(PRESENT) == pytest.approx(1 / 3 / comb(3, size), abs=0.012)


def test_single_picks_one_rater():
    assert (draw_weights(PRESENT, law="single", generator=seeded(2)).amax(1) == 1).all()


@pytest.mark.parametrize("alpha", [0.3, 4.0])
def test_dirichlet_has_its_known_variance(alpha):
    weights = draw_weights(PRESENT, law="dirichlet", alpha=alpha, generator=seeded(3))
    assert float(weights[:, 0].var()) == pytest.approx(2 / 9 / (3 * alpha + 1), rel=0.05)


def test_an_unknown_law_names_the_nearest():
    with pytest.raises(DiffosegError, match="Did you mean 'subset'"):
        draw_weights(PRESENT, law="subsets", generator=seeded(4))
