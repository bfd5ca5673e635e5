import numpy as np
import pytest
import torch
from torch.distributions import Normal, kl_divergence

import diffoseg
from diffoseg import metrics
from diffoseg.data.phantoms import make_phantom
from diffoseg.networks.baselines import gaussian_kl
from diffoseg.networks.baselines.unet import level_sets
from diffoseg.networks.foreground import with_background
from diffoseg.utils.rng import seeded
from tests.diffusion.test_noise import noise_at

EVEN = (torch.arange(200) + 0.5) / 200


@pytest.mark.parametrize("classes", [2, 4])
def test_level_sets_are_nested_and_mark_each_pixel_as_often_as_its_map_says(classes):
    logits = 2 * torch.randn(1, classes - 1, 5, 6, generator=seeded(0))
    masks = level_sets(logits, EVEN[None]).argmax(1)
    marked = (masks > 0).float()
    assert (marked.diff(dim=0) >= 0).all()
    expected = 1 - with_background(logits).softmax(1)[0, 0]
    torch.testing.assert_close(marked.mean(0), expected, atol=0.003, rtol=0)
    assert ((masks == 0) | (masks == 1 + logits.argmax(1))).all()


@torch.no_grad()
def test_a_models_own_level_sets_allow_for_the_raters_who_mark_nothing(trained):
    network = trained.network.without_diffusion().cpu()
    network.options.edits = "all"  # As in a model that was stored without a threshold.
    features = network.encode(torch.randn(1, 1, 16, 16, generator=seeded(1)))
    network.head.vote.bias.add_(8)
    marked = network.sample(features, None, noise_at(EVEN)).argmax(1).float().mean(0)
    expected = network.foreground(features)[0, 0] * (1 - network.empty_probability(features, None))
    torch.testing.assert_close(marked, expected, atol=0.003, rtol=0)
    assert trained.network.prompt_block is not None
    assert network.prompt_block is None


def test_the_latents_divergence_is_pytorchs():
    mean, log, to_mean, to_log = torch.randn(4, 3, 6, generator=seeded(3))
    expected = kl_divergence(Normal(mean, log.exp()), Normal(to_mean, to_log.exp())).sum(1)
    torch.testing.assert_close(gaussian_kl(mean, log, to_mean, to_log), expected)


@pytest.mark.parametrize("preset", ["unet", "prob-unet"])
def test_a_baseline_learns_the_panel_and_its_raters(phantoms, tmp_path, preset):
    settings = {"train.batch_size": 8, "network.width": 8, "train.stage2_share": 0.3}
    model = diffoseg.train(phantoms, tmp_path, preset=preset, iterations=300, overrides=settings)
    cases = [make_phantom(index, seed=9, shape=(32, 32)) for index in range(12)]
    images = np.stack([case.image for case in cases])
    raters = np.stack([case.stack(model.raters, model.labels) for case in cases])
    majority = raters.mean(1, keepdims=True) >= 0.5
    assert (
        metrics.ged(model.sample(images), raters).mean()
        < 0.7 * metrics.ged(majority, raters).mean()
    )
    assert model.segment(images, "generous").sum() > 1.5 * model.segment(images, "tight").sum()


@pytest.mark.parametrize("preset", ["unet", "prob-unet"])
def test_a_baseline_takes_volumes_with_several_classes(tmp_path, preset):
    data = diffoseg.data.write_phantoms(tmp_path / "data", cases=3, shape=(8, 8, 8), num_classes=3)
    settings = {"input.spatial_dims": 3, "network.width": 4, "train.batch_size": 2}
    model = diffoseg.train(data, tmp_path / "run", preset=preset, iterations=2, overrides=settings)
    image = make_phantom(0, shape=(8, 8, 8), num_classes=3).image[None]
    assert model.sample(image, 3, rater="tight", representative=True).shape == (1, 3, 8, 8, 8)
