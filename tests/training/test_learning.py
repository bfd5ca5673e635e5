"""What a briefly trained model has learnt about phantoms, whose answer is known."""

import pytest
import torch

from diffoseg import metrics
from diffoseg.data import MultiRaterDataset


@pytest.fixture(scope="module")
def unseen(phantoms):
    items = [*MultiRaterDataset(phantoms, split="val"), *MultiRaterDataset(phantoms, split="test")]
    return [torch.stack([torch.as_tensor(item[k]) for item in items]) for k in ("image", "raters")]


def test_the_panels_samples_beat_the_raters_own_majority(trained, unseen):
    images, raters = unseen
    majority = raters.float().mean(1, keepdim=True) >= 0.5
    ged = metrics.ged(trained.sample(images), raters).mean()
    assert ged < metrics.ged(majority, raters).mean() / 2


def test_each_prompt_is_closest_to_its_own_rater(trained, unseen):
    images, raters = unseen
    masks = torch.stack([trained.segment(images, rater=name) for name in trained.raters], 1)
    # Where the forgetful rater drew nothing, no outline can be close.
    dice = metrics.dice_matrix(masks, raters)[raters.flatten(2).any(2).all(1)].mean(0)
    assert dice.argmax(1).tolist() == dice.argmax(0).tolist() == [0, 1, 2, 3]
    assert dice.diagonal().min() > 0.8


def test_only_the_forgetful_raters_prompt_sometimes_draws_nothing(trained, unseen):
    for name in trained.raters:
        empty = 1 - trained.sample(unseen[0], rater=name).flatten(2).any(2).float().mean()
        assert 0.15 < empty < 0.55 if name == "forgetful" else empty < 0.05


def test_samples_are_in_one_piece(trained, unseen):
    assert metrics.pieces(trained.sample(unseen[0])).nanmean() < 1.2


def test_a_blend_lies_between_its_raters_and_its_ends_equal_them(trained, unseen):
    images = unseen[0][:8]
    masks = [trained.segment(images, rater={"tight": 2 - w, "generous": w}) for w in (0, 1, 2)]
    assert masks[0].sum() < masks[1].sum() < masks[2].sum()
    assert torch.equal(masks[0], trained.segment(images, rater="tight"))
