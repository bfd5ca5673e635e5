"""The default sampler: a threshold draws the outline, and the denoiser changes only pieces."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ignite.engine import Events
from scipy import ndimage

import diffoseg
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.diffusion.process import one_hot
from diffoseg.inferers import CategoricalDiffusionInferer
from diffoseg.networks import build_network
from diffoseg.networks.encoder import LocalContrast
from diffoseg.networks.fast.thresholds import edited
from diffoseg.utils.rng import seeded
from tests.training.handlers import On


def pieces(mask):
    numbers, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
    return [numbers == number for number in range(1, count + 1)]


def one_by_one(before, after, classes, joins):
    result, around = before.copy(), np.ones((3,) * before.ndim)
    for label in range(1, classes):
        largest = max(found := pieces(before == label), key=np.sum, default=None)
        kept = [own for own in found if own is largest or (after[own] == label).any()]
        dropped = (before == label) & ~np.any([np.zeros(before.shape, bool), *kept], 0)
        result[dropped] = after[dropped]
        for added in pieces((after == label) & (before != label)) if joins else ():
            near = ndimage.binary_dilation(added, around)
            if sum((near & own).any() for own in kept) > 1:
                result[added] = label
    return result


@given(
    st.integers(0, 999), st.sampled_from([(12, 14), (4, 7, 8)]), st.integers(2, 3), st.booleans()
)
def test_edits_are_those_made_piece_by_piece(seed, shape, classes, joins):
    rng = np.random.default_rng(seed)
    masks = rng.integers(1, classes, (2, 3, *shape)) * (rng.random((2, 3, *shape)) < 0.2)
    masks[1] = np.where(rng.random(masks[0].shape) < 0.5, *masks)
    start, denoised = (one_hot(torch.from_numpy(own), classes) for own in masks)
    wanted = [one_by_one(*pair, classes, joins) for pair in zip(*masks, strict=True)]
    np.testing.assert_array_equal(edited(start, denoised, joins=joins).argmax(1), wanted)


def test_a_speck_goes_a_gap_closes_and_the_outline_stays():
    def edit(before, after, joins):
        masks = (one_hot(torch.tensor([[[c == "#" for c in own]]]), 2) for own in (before, after))
        return "".join(".#"[k] for k in edited(*masks, joins=joins).argmax(1).flatten())

    before, after = "#...###..###...", ".....#########."
    assert edit(before, after, False) == "....###..###..."
    assert edit(before, after, True) == "....########..."


def untrained(latent, classes=2):
    sizes = {"spatial_dims": 2, "in_channels": 1, "num_classes": classes, "num_raters": 0}
    own = {"latent": latent, "edits": "join", "field_sigma": 4, "class_fields": classes > 2}
    network = build_network(kind="fast", **sizes, **own).eval()
    network.head.vote.bias.data.zero_()
    scheduler = CategoricalScheduler(num_classes=classes, lowest_level=0.5)
    return network, CategoricalDiffusionInferer(scheduler, 64, 3, seed=0)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("latent", ["global", "local"])
def test_an_untrained_denoiser_gives_the_thresholds_masks(latent, classes):
    network, inferer = untrained(latent, classes)
    image = torch.randn(2, 1, 32, 32, generator=seeded(0))
    masks = inferer(image, network)
    assert 0.3 < (masks > 0).float().mean() < 0.8
    assert torch.equal(masks, inferer(image, network.without_diffusion()))


def test_a_denoiser_that_rejects_everything_leaves_the_share_of_empty_masks():
    network, inferer = untrained("global")
    image = torch.zeros(1, 1, 32, 32)
    masks = inferer(image, network)
    network.correct[-1].bias.data.fill_(-50)
    mended = inferer(image, network)
    assert mended.sum() < masks.sum()
    assert torch.equal(mended.flatten(2).any(2), masks.flatten(2).any(2))


def test_the_denoiser_learns_only_in_the_last_part_of_stage_one(phantoms, tmp_path):
    learnt = []
    note = On(
        lambda e: learnt.append(bool(e.network.correct[-1].weight.any())),
        Events.ITERATION_COMPLETED,
    )
    overrides = {"train.batch_size": 2, "train.denoiser_share": 0.25}
    diffoseg.train(phantoms, tmp_path, stage=1, iterations=10, overrides=overrides, handlers=[note])
    assert learnt == [False] * 7 + [True] * 3


@pytest.mark.parametrize("shape", [(24, 32), (8, 16, 16)])
def test_local_contrast_ignores_brightness_and_nearly_ignores_gain(shape):
    layer = LocalContrast(len(shape), 1).eval()
    image = torch.randn(2, 1, *shape, generator=seeded(0))
    plain, brighter, stronger = layer(image), layer(image + 3), layer(2 * image)
    torch.testing.assert_close(brighter[:, 1:], plain[:, 1:], atol=1e-4, rtol=0)
    torch.testing.assert_close(stronger[:, 2], plain[:, 2], atol=1e-4, rtol=0.02)
