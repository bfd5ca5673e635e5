"""Crops, the rules that follow a lesion, and its diameter, each without a network."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import diffoseg
from diffoseg.data.case import Case
from diffoseg.io.geometry import Geometry
from diffoseg.nodules.measuring import longest_diameter
from diffoseg.nodules.outlining import Locator, whole_lesion
from diffoseg.transforms.lesion_crops import Crops

LUNG = np.random.default_rng(0).integers(-1000, 100, (14, 150, 150))


def crops_of(values, spacing=(2.0, 0.7, 0.7)):
    scan = Case("", "", values[None], {}, Geometry(spacing, True), Path())
    return Crops(scan, diffoseg.load("lidc").spec.fingerprint)


@pytest.mark.parametrize("padding", [-2048, -3024])
def test_padding_counts_as_air(padding):
    outside = np.indices(LUNG.shape)[2] < 30
    padded, air = (crops_of(np.where(outside, value, LUNG)) for value in (padding, -1024))
    np.testing.assert_array_equal(padded.cut(range(2), (70, 70)), air.cut(range(2), (70, 70)))


@pytest.mark.parametrize("spacing", [(0.3, 0.3, 0.3), (2.0, 1.6, 1.6), (2.0, 0.5, 0.9)])
def test_a_mask_of_a_resampled_crop_lands_where_it_was_cut(spacing):
    shape = np.rint(np.array([20, 60, 60]) / spacing).astype(int)
    middle = np.array([9, 25, 33]) / spacing
    ball = np.linalg.norm((np.indices(shape).T - middle) * spacing, axis=-1).T < 6
    crops = crops_of(np.where(ball, 0, -900), spacing)
    slices, centre = range(1, crops.slices), (30, 50)
    mask = (crops.cut(slices, centre) > 90).astype(np.uint8)
    box, (placed,) = crops.on_scan(mask, (1, *crops.corner(centre)))
    assert (placed != ball[box]).sum() < 0.1 * ball.sum()
    corner = [side.start for side in box]
    assert corner + np.argwhere(placed).mean(0) == pytest.approx(np.argwhere(ball).mean(0), abs=0.3)


def find(click, radii, shares=1.0, chances=1.0):
    """The lesion for a panel that marks a disc at (80, 60) in each slice, wherever the crop is."""
    radii, shares, chances = np.broadcast_arrays(radii, shares, chances)
    crops = crops_of(LUNG[: len(radii)])

    def look(index, centre):
        rows, columns = np.indices((128, 128)) + crops.corner(centre)[:, None, None]
        return shares[index] * (np.hypot(rows - 80, columns - 60) < radii[index]), chances[index]

    return Locator(crops, look).find(np.array(click, float))


@pytest.mark.parametrize("click", [(3, 80, 60), (4, 83, 57), (2, 80, 60), (5.2, 80, 65)])
def test_any_click_on_a_lesion_gives_the_same_crops(click):
    lesion = find(click, [0, 0, 3, 6, 7, 4, 0, 5, 5])
    assert (lesion.slices, lesion.centre) == (range(2, 6), (80, 60))


@pytest.mark.parametrize(
    ("index", "slices"), [(n, range(4) if n < 4 else range(4, 9)) for n in range(9)]
)
def test_lesions_that_touch_part_at_the_neck(index, slices):
    assert find((index, 80, 60), [4, 7, 5, 2, 3, 8, 9, 8, 3]).slices == slices


def test_a_lesion_ends_where_nobody_would_mark_it():
    unsure = [1, 0.05, 1, 1, 1, 0.05, 1]
    assert find((3, 80, 60), [5] * 7, shares=unsure).slices == range(2, 5)
    assert find((3, 80, 60), [5] * 7, chances=unsure).slices == range(2, 5)


def test_nothing_is_found_far_from_a_lesion_or_where_the_model_is_unsure():
    assert find((1, 80, 70), [5] * 3) is None
    assert find((4, 80, 60), [5, 5, 0, 0, 0, 0]) is None
    assert find((1, 80, 60), [5] * 3, chances=0.2) is None


def test_a_sample_skips_no_slice_and_keeps_no_stray():
    typical = np.zeros((5, 12, 12), np.uint8)
    typical[:, 2:5, 2:5] = 1
    mask = np.zeros_like(typical)
    mask[[1, 3], 2:4, 2:4] = mask[1, 7:, 7:] = 1
    whole = whole_lesion(mask, typical)
    assert whole.sum((1, 2)).tolist() == [0, 4, 9, 4, 0]
    assert ndimage.label(whole)[1] == 1


def test_the_diameter_is_the_longest_chord_of_the_outline_in_any_slice():
    mask = np.random.default_rng(0).random((3, 7, 9)) < 0.2
    pixel, edges = np.array([0.6, 0.9]), np.array([(0.5, 0), (-0.5, 0), (0, 0.5), (0, -0.5)])
    longest = max(
        np.linalg.norm((one - other) * pixel)
        for plane in mask
        for one, other in combinations([at + e for at in np.argwhere(plane) for e in edges], 2)
    )
    assert longest_diameter(mask, Geometry((9.0, *pixel), True)) == pytest.approx(longest, abs=1e-3)
