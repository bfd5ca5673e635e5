import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from diffoseg import DiffosegError, consensus_target
from diffoseg.consensus import draw_mask
from diffoseg.utils.rng import seeded


@given(
    weights=st.lists(st.floats(0, 1e300), min_size=1, max_size=6).filter(any),
    num_classes=st.integers(2, 5),
    shape=st.sampled_from([(3, 4), (2, 3, 4)]),
)
def test_rows_sum_to_one_for_any_weights(weights, num_classes, shape):
    raters = torch.randint(num_classes, (1, len(weights), *shape), generator=seeded(0))
    target = consensus_target(raters, torch.tensor([weights], dtype=torch.float64), num_classes)
    assert target.shape == (1, num_classes, *shape)
    assert (target >= 0).all()
    torch.testing.assert_close(target.sum(1), torch.ones(1, *shape))


def test_all_ones_give_the_share_of_votes_and_not_their_count():
    raters = torch.tensor([[[[1, 1, 0]], [[1, 0, 0]], [[1, 1, 0]], [[1, 1, 0]]]])
    target = consensus_target(raters, torch.ones(1, 4))
    assert target[0, :, 0].tolist() == [[0, 0.25, 1], [1, 0.75, 0]]


def test_target_equals_a_plain_loop():
    raters = torch.randint(3, (2, 4, 3, 3), generator=seeded(1))
    weights = torch.rand(2, 4, generator=seeded(2))
    expected = torch.zeros(2, 3, 3, 3)
    for b, m, row, column in torch.ones_like(raters).nonzero().tolist():
        expected[b, raters[b, m, row, column], row, column] += weights[b, m] / weights[b].sum()
    torch.testing.assert_close(consensus_target(raters.numpy(), weights.numpy(), 3), expected)


def test_a_missing_rater_has_no_weight_but_an_empty_mask_has():
    marked = torch.ones(2, 2, dtype=torch.long)
    missing = consensus_target(torch.stack([marked, -marked])[None], [[1, 1]])
    empty = consensus_target(torch.stack([marked, 0 * marked])[None], [[1, 1]])
    assert (missing[0, 1] == 1).all()
    assert (empty[0, 1] == 0.5).all()


@pytest.mark.parametrize(
    ("value", "weights", "message"),
    [
        (1, [[1, -1]], "negative"),
        (1, [[0, 0]], "all-zero"),
        (1, [[1, float("nan")]], "not finite"),
        (1, [[1, 1, 1]], "weights is"),
        (-1, [[1, 1]], "all-zero"),
        (255, [[1, 1]], "whole numbers 0 to 1"),
        (0.5, [[1, 1]], "whole numbers 0 to 1"),
    ],
)
def test_bad_input_is_refused(value, weights, message):
    with pytest.raises(DiffosegError, match=message):
        consensus_target(torch.full((1, 2, 3, 3), value), weights)


@pytest.mark.parametrize("num_classes", [2, 4])
def test_hard_draws_have_the_frequencies_of_the_soft_target(num_classes):
    raters = torch.randint(num_classes, (1, 4, 4, 4), generator=seeded(3))
    target = consensus_target(raters, [[1, 2, 3, 4]], num_classes)
    masks = draw_mask(target.expand(20_000, -1, -1, -1), generator=seeded(4))
    frequencies = torch.stack([(masks == k).float().mean(0) for k in range(num_classes)])
    torch.testing.assert_close(frequencies, target[0], atol=0.015, rtol=0)
    assert (frequencies[target[0] == 0] == 0).all()


def test_a_draw_from_nested_masks_is_one_of_them_and_stays_in_one_piece():
    axis = torch.arange(21) - 10
    discs = torch.stack([torch.hypot(axis[:, None] * 1.0, axis * 1.0) < r for r in (3, 6, 9)])
    target = consensus_target(discs[None], [[1, 1, 1]])
    masks = draw_mask(target.expand(50, -1, -1, -1), generator=seeded(5))
    assert {int(mask.sum()) for mask in masks} == {int(disc.sum()) for disc in discs}
    assert all(ndimage.label(mask.numpy())[1] == 1 for mask in masks)


def test_a_draw_per_pixel_has_the_same_chances_but_neighbours_do_not_agree():
    target = torch.tensor([0.7, 0.3]).view(1, 2, 1, 1).expand(200, 2, 10, 10)
    masks = draw_mask(target, generator=seeded(6), hardening="per-pixel").float()
    assert float(masks.mean()) == pytest.approx(0.3, abs=0.01)
    assert masks.flatten(1).std(1).min() > 0.3


def test_truncating_keeps_only_what_every_weighted_rater_marked():
    raters = torch.tensor([[[1, 1, 2, 0], [1, 0, 2, 0], [1, 1, 2, 2], [0, 0, 0, 0]]])
    target = consensus_target(raters, [[1, 1, 1, 0]], num_classes=3)
    assert draw_mask(target, generator=seeded(7), hardening="truncated").tolist() == [[1, 0, 2, 0]]
