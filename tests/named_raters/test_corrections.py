"""The parts of a prompt, on masks whose right answer is known."""

from functools import reduce
from itertools import pairwise
from operator import add

import numpy as np
import pytest
import torch
from scipy import ndimage

from diffoseg.adaptation import fitting
from diffoseg.data.phantoms import make_phantom
from diffoseg.metrics.fusion import best_expected_dice
from diffoseg.named_raters.blending import blend_masks, blend_samples
from diffoseg.named_raters.correction import RaterCorrection, WorkingGrid, signed_distance
from diffoseg.named_raters.rater import Outline, empty_probability, marks, with_misses


def working_grid(dims=2, classes=2, spacing=None):
    return WorkingGrid(spacing or (1,) * dims, 1, classes)


def phantom(index, rater="tight", shape=(32, 32), classes=2):
    return torch.from_numpy(make_phantom(index, shape=shape, num_classes=classes).masks[rater])


def painted(correction, mask, grid, shape=None):
    target = torch.zeros(shape or mask.shape, dtype=torch.uint8)
    correction.paint(target, mask, torch.zeros(1, *mask.shape), grid)
    return target


def test_signed_distance_by_brute_force():
    region, pixel = np.random.default_rng(0).random((5, 7)) < 0.6, np.array([2.0, 1.0])
    for point in np.ndindex(region.shape):
        gaps = np.linalg.norm((np.argwhere(region != region[point]) - point) * pixel, axis=1)
        wanted = (gaps.min() - 0.5) * (1 if region[point] else -1)
        assert signed_distance(region, pixel)[point] == pytest.approx(wanted)


@pytest.mark.parametrize(("dims", "shape", "classes"), [(2, (4, 24, 24), 2), (3, (10, 16, 16), 3)])
def test_no_correction_changes_nothing(dims, shape, classes):
    mask = phantom(0, "generous", shape, classes)
    assert torch.equal(painted(RaterCorrection(), mask, working_grid(dims, classes)), mask)


def test_a_margin_and_a_shift_are_a_dilation_and_a_move():
    mask = phantom(1)
    wanted = np.roll(ndimage.binary_dilation(mask), (2, -1), (0, 1))
    assert np.array_equal(
        painted(RaterCorrection(margin=0.75, shift=(2, -1)), mask, working_grid()), wanted
    )


def test_a_margin_does_not_cross_thick_slices_or_open_gaps_between_classes():
    mask = phantom(0, "generous", (8, 24, 24), 3)
    wider = painted(RaterCorrection(margin=1.5), mask, working_grid(3, 3, (4, 1, 1)))
    assert wider.count_nonzero() > mask.count_nonzero()
    assert torch.equal(wider.any((1, 2)), mask.any((1, 2)))
    assert torch.equal(wider[mask > 0], mask[mask > 0])


@pytest.mark.parametrize(("dims", "shape"), [(2, (32, 32)), (2, (4, 32, 32)), (3, (14, 20, 20))])
def test_the_table_holds_the_dice_of_each_correction(dims, shape):
    grid, rng = working_grid(dims), np.random.default_rng(0)
    mask, truth = phantom(2, "generous", shape), phantom(2, "halo", shape).numpy()
    table = fitting.dice_table(mask.numpy(), truth, grid)
    for _ in range(8):
        sigma, margin, shift = rng.integers((0, 24, 0), (3, 44, table.shape[2]))
        move = tuple(fitting.shifts(grid)[shift])
        correction = RaterCorrection(fitting.SMOOTHINGS[sigma], fitting.MARGINS[margin], move)
        drawn = painted(correction, mask, grid).numpy()
        dice = 2 * (drawn & truth).sum() / (drawn.sum() + truth.sum())
        assert table[sigma, margin, shift] == pytest.approx(dice, abs=0.015)


def fitted(truths, empty=0.0):
    def evidence(rater):
        outlines = [Outline(phantom(index, rater), 0.9, empty) for index in range(len(truths))]
        pairs = zip(outlines, truths, strict=True)
        return reduce(add, (fitting.evidence(o, np.asarray(t), working_grid()) for o, t in pairs))

    return fitting.fit([evidence("halo"), evidence("generous")], working_grid())


@pytest.mark.parametrize(
    "correction",
    [RaterCorrection(), RaterCorrection(margin=-1.75), RaterCorrection(shift=(1, -2))],
    ids=str,
)
def test_a_correction_is_recovered_from_five_masks(correction):
    truths = [painted(correction, phantom(index, "generous"), working_grid()) for index in range(5)]
    start, found, misses = fitted(truths)
    assert (start, found.shift, misses) == (1, correction.shift, 0)
    assert found.margin == pytest.approx(correction.margin, abs=0.3)


def test_the_miss_rate_follows_the_empty_masks():
    truths = [phantom(index, "generous") for index in range(6)]
    assert fitted(truths, empty=0.4)[2] < 0
    assert fitted([truth * (index > 1) for index, truth in enumerate(truths)])[2] == 0.3


@pytest.mark.parametrize("stratified", [False, True])
@pytest.mark.parametrize("misses", [-2, 0.3])
def test_samples_are_empty_as_often_as_the_prompt_says(misses, stratified):
    def known():
        return (torch.arange(4000) % 5 > 1).to(torch.uint8).view(-1, 1)

    changed = with_misses(known(), misses, known(), 0, stratified=stratified)
    assert 1 - marks(changed).float().mean() == pytest.approx(
        empty_probability(0.4, misses), abs=0.02
    )


@pytest.mark.parametrize("empty", [0, 2, 5, 8])
def test_an_outline_decides_as_the_best_mask_does(empty):
    samples = torch.stack([phantom(index) * (index >= empty) for index in range(8)])
    assert np.array_equal(Outline.of(samples, 2).best(0), best_expected_dice(samples.numpy(), 2))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("first", ["tight", "halo", "nothing"])
def test_each_pixel_of_a_blend_changes_sides_once_and_the_area_is_linear(first, classes):
    last = phantom(3, "generous", classes=classes)
    start = 0 * last if first == "nothing" else phantom(3, first, classes=classes)
    weights = np.linspace(0, 1, 21)
    between = [blend_masks([start, last], [1 - w, w], classes) for w in weights[1:-1]]
    path = torch.stack([start, *between, last])
    marked = path > 0
    areas = marked.sum((1, 2)).numpy()
    assert np.abs(areas - (areas[0] + weights * (areas[-1] - areas[0]))).max() <= 0.5 + 1e-6
    assert (marked[1:] != marked[:-1]).sum(0).max() == 1
    if first == "tight":
        assert all((later >= earlier).all() for earlier, later in pairwise(path))
        assert between[9].max() == classes - 1


def test_a_blended_sample_is_missed_whole_with_the_weight_of_those_who_miss():
    full = phantom(0).expand(10, -1, -1)
    blended = blend_samples([0 * full, full], [0.3, 0.7], 2, key=0, stratified=True)
    assert marks(blended).sum() == 7
    assert torch.equal(blended[marks(blended)], full[:7])
