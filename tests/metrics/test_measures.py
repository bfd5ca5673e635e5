"""The measures behind the reports, against brute force, MONAI and known answers."""

import itertools

import numpy as np
import pytest
import SimpleITK as sitk
import surface_distance
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.metrics import compute_average_surface_distance, compute_hausdorff_distance
from scipy import ndimage, stats

from diffoseg.metrics.agreement import fleiss_kappa, staple
from diffoseg.metrics.fusion import majority, most_frequent
from diffoseg.metrics.mask_sets import MaskSets
from diffoseg.metrics.packing import align, pack
from diffoseg.metrics.shapes import added_path_lengths, surface_scores

seeds = st.integers(0, 2**31)


def random_masks(seed, count, classes=3, shape=(7, 5, 9)):
    masks = np.random.default_rng(seed).integers(classes, size=(count, *shape))
    masks[:, 1:5] = 0
    return masks


def blob(seed, shape):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)
    return noise > np.quantile(noise, 0.8)


@given(seeds, st.integers(0, 6))
def test_packing_loses_nothing(seed, row):
    masks = random_masks(seed, 3)
    packed, _ = align([pack(masks, 3), pack(np.ones_like(masks), 3)])
    np.testing.assert_array_equal(packed.labels(2), masks[2])
    np.testing.assert_array_equal(packed.labels(1, slice(row, row + 1))[0], masks[1, row])


@given(seeds, st.integers(1, 5))
def test_fused_masks_follow_their_tie_rules(seed, count):
    masks = random_masks(seed, count)
    votes = np.stack([(masks == k).sum(0) for k in range(3)])
    half = np.where(2 * votes[2] >= count, 2, np.where(2 * votes[1] >= count, 1, 0))
    np.testing.assert_array_equal(majority(pack(masks, 3)).labels(0), half)
    np.testing.assert_array_equal(
        most_frequent(pack(masks, 3)).labels(0), 2 - votes[::-1].argmax(0)
    )


@given(seeds)
def test_calibration_equals_a_computation_on_every_pixel(seed):
    samples, raters = random_masks(seed, 10), random_masks(seed + 1, 4)
    votes = MaskSets(*align([pack(samples, 3), pack(raters, 3)]))
    for index, label in enumerate((1, 2)):
        p, q = ((masks == label).mean(0).ravel() for masks in (samples, raters))
        assert votes.brier()[index] == pytest.approx(np.mean((p - q) ** 2))
        entropies = [stats.entropy([v[p + q > 0], 1 - v[p + q > 0]]) for v in (p, q)]
        assert votes.uncertainty_correlation()[index] == pytest.approx(np.corrcoef(entropies)[0, 1])
        bins = np.minimum(np.rint(10 * p), 9).astype(int)
        expected = [np.bincount(bins, weights, minlength=10) for weights in (None, p, q)]
        np.testing.assert_allclose(votes.reliability()[index], expected)


def test_one_mask_has_no_uncertainty_to_correlate():
    votes = MaskSets(*align([pack(random_masks(0, 1), 3), pack(random_masks(1, 4), 3)]))
    assert np.isnan(votes.uncertainty_correlation()).all()


@given(seeds)
def test_crps_equals_the_integral_of_the_squared_gap_between_distributions(seed):
    samples, raters = np.split(np.random.default_rng(seed).integers(30, size=(1, 9)), [6], axis=1)
    grid = np.arange(30)[:, None]
    gaps = (samples <= grid).mean(1, keepdims=True) - (raters <= grid)
    masks = (pack(np.arange(30) < sizes.T[..., None], 2) for sizes in (samples, raters))
    assert MaskSets(*align(list(masks))).volume_crps() == pytest.approx((gaps**2).sum(0).mean())


@given(seeds)
def test_dice_max_shares_samples_and_dice_match_does_not(seed):
    samples, raters = random_masks(seed, 5, classes=2), random_masks(seed + 1, 3, classes=2)
    dice = np.array([[2 * (s & y).sum() / (s.sum() + y.sum()) for y in raters] for s in samples])
    best = max(dice[rows, range(3)].mean() for rows in itertools.permutations(range(5), 3))
    samples, raters = align([pack(samples, 2), pack(raters, 2)])
    assert MaskSets(samples, raters).dice_match().overall == pytest.approx(best)
    assert MaskSets(samples, raters).dice_max().overall == pytest.approx(dice.max(0).mean())
    assert np.isnan(MaskSets(samples[:2], raters).dice_match().overall)


def surfaces(a, b, spacing, tolerance):
    return tuple(
        surface_scores(pack(np.stack([a, b]), 2), [(1, 0)], spacing, tolerance)[:, 0, 0, 1]
    )


@pytest.mark.parametrize("spacing", [(0.7, 1.3), (2.5, 0.8, 0.6)])
@pytest.mark.parametrize("seed", range(3))
def test_distances_equal_monais(seed, spacing):
    a, b = (blob(s, (12, 20, 24)[-len(spacing) :]) for s in (seed, seed + 10))
    pair = [torch.from_numpy(mask)[None, None].float() for mask in (a, b)]
    options = {"include_background": True, "spacing": spacing}
    expected = [
        compute_hausdorff_distance(*pair, percentile=percentile, **options).item()
        for percentile in (95, None)
    ]
    expected.append(compute_average_surface_distance(*pair, symmetric=True, **options).item())
    assert surfaces(a, b, spacing, 2.0)[1:] == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("spacing", [(1, 1), (0.7, 1.3), (3, 1, 1), (2.5, 0.8, 0.6)])
@pytest.mark.parametrize("tolerance", [0, 1, 2, 3.3])
def test_surface_dice_equals_its_authors_package(spacing, tolerance):
    shape = (12, 20, 24)[-len(spacing) :]
    # Noise has every arrangement of pixels around a corner, and touches the array's edge.
    noise = np.random.default_rng(0).random(shape) < 0.5
    for a, b in itertools.combinations([blob(0, shape), blob(1, shape), noise], 2):
        distances = surface_distance.compute_surface_distances(a, b, spacing)
        expected = surface_distance.compute_surface_dice_at_tolerance(distances, tolerance)
        assert surfaces(a, b, spacing, tolerance)[0] == pytest.approx(expected, abs=1e-12)


def test_surface_scores_of_points_and_of_empty_masks():
    a, b, empty = np.zeros((3, 9, 9), bool)
    a[2, 4] = b[6, 4] = True
    assert surfaces(a, b, (2.5, 1), 2) == (0, 10, 10, 10)
    assert surfaces(a, a, (1, 1), 0) == (1, 0, 0, 0)
    np.testing.assert_equal(surfaces(a, empty, (1, 1), 2), (0, np.nan, np.nan, np.nan))
    np.testing.assert_equal(surfaces(empty, empty, (1, 1), 2), (np.nan,) * 4)


def test_added_path_is_what_lies_beyond_the_tolerance_on_its_own_slice():
    masks = np.zeros((4, 2, 14, 14), int)
    masks[0, 0, 3:11, 3:11] = masks[1, 0, 2:12, 2:12] = masks[2, 1, 3:11, 3:11] = 1
    exact, lenient = (added_path_lengths(pack(masks, 2), (0.1, 0.5, 0.5), t) for t in (0, 1))
    assert (exact[0, 1], exact[1, 0]) == (36 * 0.5, 28 * 0.5)
    assert lenient[0, 1] == lenient[1, 0] == 0
    assert lenient[0, 2] == lenient[3, 0] == 28 * 0.5 and lenient[0, 3] == 0


def textbook_kappa(masks):
    table = np.stack([(masks == k).sum(0).ravel() for k in range(masks.max() + 1)], axis=1)
    count = len(masks)
    agreement = (((table**2).sum(1) - count) / (count * (count - 1))).mean()
    chance = ((table.sum(0) / table.sum()) ** 2).sum()
    return (agreement - chance) / (1 - chance)


@given(seeds, st.integers(2, 5))
def test_fleiss_kappa_equals_the_textbook_formula(seed, count):
    masks = random_masks(seed, count)
    by_class, overall = fleiss_kappa(pack(masks, 3))
    assert overall == pytest.approx(textbook_kappa(masks))
    assert by_class == pytest.approx([textbook_kappa((masks == k) * 1) for k in (1, 2)])


def test_kappa_is_undefined_when_nobody_marks_anything():
    assert np.isnan(fleiss_kappa(pack(np.zeros((3, 4, 4)), 2))[1])


@pytest.mark.parametrize("raters", [3, 5, 30])
def test_staple_equals_itks(raters):
    random = np.random.default_rng(raters)
    masks = np.zeros((raters, 9, 30, 30), np.uint8)
    masks[:, 2:6, 5:20, 5:20] = random.random((4, 15, 15)) + random.random((raters, 4, 15, 15)) > 1
    solver = sitk.STAPLEImageFilter()
    solver.SetMaximumIterations(200)
    expected = sitk.GetArrayFromImage(solver.Execute([*map(sitk.GetImageFromArray, masks)]))
    found = staple(pack(masks, 2))
    np.testing.assert_array_equal(found.fused.labels(0), expected >= 0.5)
    np.testing.assert_allclose(found.sensitivity[0], solver.GetSensitivity(), atol=1e-5)
    np.testing.assert_allclose(found.specificity[0], solver.GetSpecificity(), atol=1e-5)


def test_staple_recovers_known_error_rates():
    random, truth = np.random.default_rng(0), blob(0, (160, 160))
    sensitivity, specificity = np.array([[0.95, 0.7, 0.9, 0.8], [0.9, 0.99, 0.95, 0.97]])
    chance = np.where(truth, sensitivity[:, None, None], 1 - specificity[:, None, None])
    found = staple(pack(random.random(chance.shape) < chance, 2))
    np.testing.assert_allclose(found.sensitivity[0], sensitivity, atol=0.02)
    np.testing.assert_allclose(found.specificity[0], specificity, atol=0.01)
    assert (found.fused.labels(0) == truth).mean() > 0.98


@pytest.mark.parametrize("label", [0, 1])
def test_staple_of_blank_and_of_full_masks(label):
    found = staple(pack(np.full((3, 6, 6), label), 2))
    assert (found.fused.labels(0) == label).all()
    assert ((found.specificity, found.sensitivity)[label] == 1).all()


@pytest.mark.parametrize("shift", range(5))
def test_staple_of_two_is_their_union_however_they_lie(shift):
    masks = np.zeros((2, 30, 30), int)
    masks[0, 4:8, 4:8] = masks[1, 4:10, 4 + shift : 10 + shift] = 1
    found = staple(pack(masks, 2))
    np.testing.assert_array_equal(found.fused.labels(0), masks.any(0))
    np.testing.assert_allclose(found.sensitivity[0], np.array([16, 36]) / masks.any(0).sum())
