"""Matching two scans' resolutions, and the interval of a doubling time, without a network."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from diffoseg.nodules.growth import Block, Growth, at_one_resolution, doubling_days

SPACING, CENTRE = np.array([1.0, 0.7, 0.7]), np.array([20.0, 40.0, 40.0])


@pytest.fixture(scope="module")
def fine():
    """Tissue and lung in irregular patches, with edges in every direction."""
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(41, 80, 80)), 5 / SPACING)
    values = ndimage.gaussian_filter(np.where(field > 0, 40.0, -850.0), 0.6)
    return Block(values.astype(np.float32), SPACING, np.eye(3), CENTRE, is_ct=True)


def test_more_noise_is_no_other_resolution(fine):
    noisy = replace(fine, values=fine.values + np.random.default_rng(1).normal(0, 30, (41, 80, 80)))
    first, second = at_one_resolution(fine, noisy)
    assert first is fine
    assert second is noisy


@pytest.mark.parametrize("sigmas", [(0, 1.0, 1.0), (1.5, 0, 0)], ids=["kernel", "overlap"])
def test_the_sharper_scan_gets_the_blur_of_the_other(fine, sigmas):
    smooth = replace(fine, values=ndimage.gaussian_filter(fine.values, sigmas / SPACING))
    same, matched = at_one_resolution(smooth, fine)
    assert same is smooth
    assert np.std(matched.values - smooth.values) < 0.25 * np.std(fine.values - smooth.values)


def test_a_thickness_in_the_headers_is_matched_even_if_no_edge_shows_it(fine):
    flat = replace(fine, values=np.zeros_like(fine.values))
    pair = replace(flat, thickness=5.0), replace(flat, thickness=1.0)
    for blocks in (at_one_resolution(*pair), at_one_resolution(*pair[::-1])[::-1]):
        assert [block.blur for block in blocks] == pytest.approx([0, (25 - 1) / 12])


@pytest.mark.parametrize("first", range(4))
def test_thin_slices_are_cut_where_the_thick_ones_are(fine, first):
    slabs = fine.values[first : first + 36].reshape(9, 4, 80, 80).mean(1)
    # The lesion's place in a thick scan is known only to within a slice.
    centre = np.array([round((CENTRE[0] - first - 1.5) / 4), 40, 40])
    thick = replace(fine, values=slabs, spacing=SPACING * [4, 1, 1], centre=centre)
    matched, same = at_one_resolution(fine, thick)
    assert same is thick
    own = matched.values[round(matched.centre[0])]
    np.testing.assert_allclose(own, slabs[int(centre[0])], atol=1)


def test_scans_that_are_thick_in_different_directions_both_get_coarser(fine):
    axial = fine.coarser(0, 3.0, 0)
    coronal = fine.coarser(1, 3.0, 0)
    order = [1, 0, 2]
    coronal = replace(
        coronal,
        values=coronal.values.transpose(order),
        spacing=coronal.spacing[order],
        centre=coronal.centre[order],
        directions=np.eye(3)[:, order],
    )
    first, second = at_one_resolution(axial, coronal)
    assert first.spacing.tolist() == second.spacing.tolist() == [3.0, 3.0, 0.7]
    rows = (block.values[*np.rint(block.centre[:2]).astype(int)] for block in (first, second))
    assert np.corrcoef(*rows)[0, 1] > 0.98


@given(st.floats(0.3, 3), st.floats(1.01, 2))
def test_the_doubling_interval_holds_the_time_of_every_ratio_on_its_side_of_1(ratio, width):
    low, high = Growth(ratio, ratio / width, ratio * width).doubling_range(100)
    ratios = np.geomspace(ratio / width, ratio * width, 50)
    times = [
        doubling_days(each, 100) for each in ratios if each != 1 and (each > 1) == (ratio >= 1)
    ]
    assert low <= min(times) + 1e-6 * abs(min(times))
    assert high >= max(times) - 1e-6 * abs(max(times))
    assert math.isinf(high - low) == (ratio / width <= 1 <= ratio * width)
