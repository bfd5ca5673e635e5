"""The public metrics against worked values and against plain loops over pairs."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from diffoseg import DiffosegError, metrics
from diffoseg.metrics import packing
from diffoseg.utils.labels import MISSING

A, B, C, E = [1, 1, 0, 0], [1, 1, 1, 1], [0, 1, 1, 0], [0, 0, 0, 0]
SET_METRICS = [metrics.ged, metrics.soft_dice, metrics.hm_iou]


def batch(*masks):
    return torch.tensor(masks)[None, :, None]


def four_scores(samples, raters):
    return [
        metrics.ged(samples, raters).item(),
        metrics.ged(samples, raters, convention="diffoseg").item(),
        metrics.soft_dice(samples, raters).item(),
        metrics.hm_iou(samples, raters).item(),
    ]


@pytest.mark.parametrize(
    ("samples", "raters", "expected"),
    [
        ((A, B), (A, B), (0, 0, 1, 1)),
        ((E, E), (E, A), (0.5, 0.25, 0.6, 0.5)),
        ((A, C), (A, B, E), (0.333333, 0.222222, 0.476190, 0.5)),
    ],
)
def test_worked_values(samples, raters, expected):
    assert four_scores(batch(*samples), batch(*raters)) == pytest.approx(expected, abs=1e-6)


def test_worked_values_on_lidc(real_data):
    nodule = real_data / "LIDC-IDRI-slices/LIDC-IDRI-0003/nodule-1"
    samples, raters = (
        np.array([[Image.open(nodule / f"mask-{m}/slice-{s}.png") for m in range(4)]]) > 0
        for s in (3, 4)
    )
    expected = (0.231242, 0.231242, 0.835428, 0.716457)
    assert four_scores(samples, raters) == pytest.approx(expected, abs=1e-6)


def test_worked_unbiased_ged():
    assert metrics.ged(batch(A, C), batch(A, B, E), unbiased=True) == pytest.approx(0, abs=1e-7)


def test_unbiased_ged_of_a_perfect_model_averages_zero():
    draws = torch.cat([batch(*drawn) for drawn in itertools.product((A, C, E), repeat=3)])
    raters = batch(A, C, E).expand(len(draws), -1, -1, -1)
    assert metrics.ged(draws, raters, unbiased=True).mean() == pytest.approx(0, abs=1e-7)
    assert metrics.ged(draws, raters).mean() > 0.1


def test_three_of_ten_is_not_above_three_tenths():
    three, four = (batch(*[A] * n, *[E] * (10 - n)) for n in (3, 4))
    assert metrics.soft_dice(three, batch(A), thresholds=[0.3]) == 0
    assert metrics.soft_dice(four, batch(A), thresholds=[0.3]) == 1


def iou(a, b, classes, empty):
    pairs = [(a == k, b == k) for k in range(1, classes)]
    return np.mean([(x & y).sum() / (x | y).sum() if (x | y).any() else empty for x, y in pairs])


def binary_dice(x, y):
    return 2 * (x & y).sum() / (x.sum() + y.sum()) if (x | y).any() else 1.0


def above(masks, label, threshold):
    return (masks == label).sum(0) * threshold.denominator > threshold.numerator * len(masks)


any_counts = st.tuples(st.integers(1, 6), st.integers(1, 4))


@st.composite
def cases(draw, counts=any_counts):
    random = np.random.default_rng(draw(st.integers(0, 2**31)))
    shape = draw(st.lists(st.integers(1, 11), min_size=2, max_size=3))
    classes = draw(st.integers(2, 4))
    samples, raters = (
        np.stack(
            [
                random.integers(classes, size=shape)
                * (random.random(shape) < random.choice([0, 0.02, 0.5, 1]))
                for _ in range(count)
            ]
        )
        for count in draw(counts)
    )
    return samples, raters, classes


conventions = st.sampled_from([("standard", 1.0), ("diffoseg", 0.0)])


@given(cases(), conventions)
def test_ged_equals_a_loop_over_pairs(case, rule):
    (samples, raters, classes), (convention, empty) = case, rule

    def distance(first, second):
        return np.mean([1 - iou(a, b, classes, empty) for a in first for b in second])

    fixed = 2 * distance(samples, raters) - distance(raters, raters)
    arguments = (samples[None], raters[None], classes, convention)
    assert metrics.ged(*arguments) == pytest.approx(fixed - distance(samples, samples), abs=1e-6)
    if len(samples) > 1:
        apart = np.mean([distance([a], [b]) for a, b in itertools.permutations(samples, 2)])
        assert metrics.ged(*arguments, unbiased=True) == pytest.approx(fixed - apart, abs=1e-6)


@given(cases())
def test_soft_dice_equals_a_loop_over_thresholds(case):
    samples, raters, classes = case
    expected = np.mean(
        [
            binary_dice(above(samples, k, Fraction(t, 10)), above(raters, k, Fraction(t, 10)))
            for k in range(1, classes)
            for t in (1, 3, 5, 7, 9)
        ]
    )
    assert metrics.soft_dice(samples[None], raters[None], classes) == pytest.approx(expected)


@given(cases(st.sampled_from([(1, 3), (2, 3), (3, 2), (4, 2), (4, 4)])), conventions)
def test_hm_iou_equals_the_best_of_all_matchings(case, rule):
    (samples, raters, classes), (convention, empty) = case, rule
    table = [[iou(s, y, classes, empty) for y in raters] for s in samples]
    n, m = len(samples), len(raters)
    best = max(
        np.mean([table[i % n][j % m] for i, j in enumerate(order)])
        for order in itertools.permutations(range(math.lcm(n, m)))
    )
    assert metrics.hm_iou(samples[None], raters[None], classes, convention) == pytest.approx(best)


@given(cases(st.just((3, 3))))
def test_dice_equals_a_loop_over_pairs(case):
    masks, raters, classes = case
    labels = range(1, classes)
    expected = [[[binary_dice(s == k, y == k) for k in labels] for y in raters] for s in masks]
    arguments = (masks[None], raters[None], classes)
    np.testing.assert_allclose(metrics.dice_matrix(*arguments)[0], np.mean(expected, -1), 1e-6)
    np.testing.assert_allclose(
        metrics.rater_dice(*arguments)[0], np.mean(expected, -1).diagonal(), 1e-6
    )


@pytest.mark.parametrize("metric", SET_METRICS)
def test_a_missing_rater_is_left_out_and_an_empty_mask_is_not(metric):
    samples = batch(A, C)
    assert metric(samples, batch(A, [MISSING] * 4, B)) == metric(samples, batch(A, B))
    assert metric(samples, batch(A, E, B)) != metric(samples, batch(A, B))


def test_a_missing_rater_has_no_dice():
    assert metrics.rater_dice(batch(A, A), batch([MISSING] * 4, A)).isnan().tolist() == [[1, 0]]


@pytest.mark.parametrize("metric", SET_METRICS)
def test_a_batch_equals_its_cases_whatever_the_block_size(metric, monkeypatch):
    random = torch.Generator().manual_seed(0)
    samples, raters = (torch.randint(3, (4, n, 5, 9, 7), generator=random) for n in (5, 3))
    together = metric(samples, raters, 3)
    monkeypatch.setattr(packing, "BLOCK", 16)
    alone = [metric(s[None], y[None], 3) for s, y in zip(samples, raters, strict=True)]
    torch.testing.assert_close(together, torch.cat(alone))


@pytest.mark.parametrize("kind", ["bool", "uint8", "int8", "uint16", "float16", "bfloat16"])
def test_any_number_type_holds_labels(kind):
    samples, raters = (m.to(getattr(torch, kind)) for m in (batch(A, C), batch(A, B, E)))
    assert metrics.ged(samples, raters) == pytest.approx(1 / 3)


def test_more_than_255_samples_do_not_overflow_the_vote():
    assert metrics.soft_dice(batch(*[A] * 256).byte(), batch(A)) == 1


def test_pieces_join_diagonals_and_skip_empty_masks():
    diagonal, apart = np.eye(3), np.diag([1, 0, 1])
    assert metrics.pieces(np.array([[diagonal, apart, 0 * apart]])) == 1.5
    assert metrics.pieces(np.array([[[np.diag([1, 0, 0]), np.diag([0, 1, 0])]]])) == 1
    assert metrics.pieces(batch(E)).isnan()


GOOD = np.zeros((2, 3, 8, 9), int)


@pytest.mark.parametrize("metric", [*SET_METRICS, metrics.dice_matrix])
@pytest.mark.parametrize(
    ("samples", "raters", "message"),
    [
        (GOOD + 0.3, GOOD, "probabilities"),
        (GOOD, GOOD + 0.3, "raters holds 0.3"),
        (GOOD * np.nan, GOOD, "nan"),
        (GOOD + np.inf, GOOD, "inf"),
        (GOOD.swapaxes(2, 3), GOOD, "swapped"),
        (GOOD.swapaxes(0, 1), GOOD, "swapped"),
        (np.moveaxis(GOOD, 1, -1), GOOD, "swapped"),
        (np.zeros((1, 64, 64, 4)), np.zeros((1, 64, 64, 4)), "swapped"),
        (GOOD[0], GOOD[0], "two or three spatial axes"),
        (GOOD + 2, GOOD, "label 2"),
        (GOOD, (GOOD + 255).astype(np.uint8), "label 255"),
        (GOOD - 1, GOOD, "label -1"),
        (GOOD, GOOD - np.eye(8, 9, dtype=int), "label -1"),
        (GOOD, GOOD - 1, "every rater is missing"),
        (GOOD[:, :0], GOOD, "zero"),
        (GOOD, GOOD[:, :0], "zero raters"),
        (GOOD[..., :0], GOOD[..., :0], "no pixels"),
        ("masks", GOOD, "tensor or an array"),
    ],
)
def test_bad_masks_get_an_error_and_never_a_number(metric, samples, raters, message):
    with pytest.raises(DiffosegError, match=message):
        metric(samples, raters)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.ged(GOOD, GOOD, convention="standart"), "Did you mean 'standard'"),
        (lambda: metrics.ged(GOOD, GOOD, num_classes=1), "num_classes"),
        (lambda: metrics.ged(GOOD[:, :1], GOOD, unbiased=True), "two or more"),
        (lambda: metrics.soft_dice(GOOD, GOOD, thresholds=[50]), "thresholds"),
        (lambda: metrics.rater_dice(GOOD[:, :2], GOOD), "one mask per rater"),
    ],
)
def test_bad_options_get_an_error(call, message):
    with pytest.raises(DiffosegError, match=message):
        call()
