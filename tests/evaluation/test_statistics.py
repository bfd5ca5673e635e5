import numpy as np
import pytest

from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.report.closeups import Gallery

TRIALS = 500


def correlated_scores(random, patients):
    """(slices, TRIALS) scores with mean 0.3, where a patient's slices share most of their noise."""
    owner = np.repeat(np.arange(patients), random.integers(3, 25, patients))
    shared = random.beta(3, 7, (patients, TRIALS))[owner]
    return owner, shared + random.normal(0, 0.05, shared.shape)


def coverage(owner, scores):
    bootstrap = Bootstrap(owner, scores, np.ones_like(scores))
    return np.mean([e["low"] <= 0.3 <= e["high"] for e in map(bootstrap.estimate, range(TRIALS))])


@pytest.mark.parametrize("patients", [15, 50])
def test_intervals_over_patients_cover_the_truth_where_those_over_slices_fail(patients):
    owner, scores = correlated_scores(np.random.default_rng(patients), patients)
    assert 0.92 <= coverage(owner, scores) <= 0.98
    assert coverage(np.arange(len(owner)), scores) < 0.6


def test_equal_methods_are_rarely_told_apart_and_a_small_paired_gain_is_found():
    random = np.random.default_rng(0)
    owner, first = correlated_scores(random, 30)
    second = first + random.normal(0, 0.01, (30, TRIALS))[owner]
    scores = np.hstack([first, second, second + 0.01])
    bootstrap = Bootstrap(owner, scores, np.ones_like(scores))
    false, true = (
        np.mean([bootstrap.difference(k * TRIALS + i, i)["detectable"] for i in range(TRIALS)])
        for k in (1, 2)
    )
    assert 0.02 <= false <= 0.08
    assert true > 0.95


def test_undefined_scores_weigh_nothing_and_few_patients_give_no_verdict():
    totals, counts = np.array(
        [[[2, 9, 1], [0, 9, 0], [4, 9, 0]], [[1, 1, 1], [0, 1, 0], [2, 1, 0]]]
    )
    bootstrap = Bootstrap(["a", "b", "c"], totals, counts)
    assert bootstrap.estimate(0) == {"mean": 2, "low": 2, "high": 2}
    assert bootstrap.estimate(2) == {"mean": 1, "low": None, "high": None}
    assert bootstrap.difference(1, 0) == {"mean": 7, "low": 7, "high": 7, "detectable": False}


def test_the_gallery_finds_best_typical_and_worst_while_holding_few_pictures():
    gallery, alive = Gallery(), set()

    class Picture:
        def __init__(self):
            alive.add(id(self))

        def __del__(self):
            alive.discard(id(self))

    for score in np.random.default_rng(0).permutation(500):
        gallery.offer(f"case{score}", score, lambda: [Picture()])
        assert len(alive) <= 21
    best, typical, worst = ([exhibit.score for exhibit in third] for third in gallery.thirds())
    assert (best, worst) == ([0, 1, 2], [499, 498, 497])
    assert typical == pytest.approx([250] * 3, abs=25)
