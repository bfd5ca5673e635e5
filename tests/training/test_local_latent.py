"""Synthetic raters who keep or drop each of many spots, and differ in how many they keep."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import diffoseg
from diffoseg import DiffosegError, metrics
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.inferers import CategoricalDiffusionInferer, tiling
from diffoseg.networks import build_network
from diffoseg.training.patches import RaterQuantiles
from tests.config.test_settings import derived
from tests.data.builders import save

KEEPS = {"ann": 0.35, "bob": 0.75}


def spots(rng, side=64):
    """The image, and each spot's number. Every second spot is faint, and only those are dropped."""
    rows, columns = np.mgrid[:side, :side]
    labels = np.zeros((side, side), int)
    for number, corner in enumerate(np.ndindex(side // 16, side // 16), start=1):
        y, x = 16 * np.array(corner) + rng.uniform(6, 10, 2)
        labels[np.hypot(rows - y, columns - x) < 4] = number
    brightness = np.where(labels % 2, 110, 220) * (labels > 0)
    return (brightness + rng.uniform(0, 30, labels.shape)).astype(np.uint8), labels


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("spots"), np.random.default_rng(0)
    for case in range(40):
        image, labels = spots(rng)
        save(root / f"case{case}/image.png", image)
        for name, share in KEEPS.items():
            kept = (rng.random(17) < share) | (np.arange(17) % 2 == 0)
            save(root / f"case{case}/{name}.png", (kept[labels] & (labels > 0)).astype(np.uint8))
    return root


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    overrides = {"train.batch_size": 6, "train.patch_size": [32, 32], "train.stage2_share": 0.3}
    run = tmp_path_factory.mktemp("local")
    return diffoseg.train(data, run, iterations=330, overrides=overrides, device="cpu")


def covered(samples, labels):
    """(samples, spots): how much of each spot a sample marks."""
    numbers = np.arange(1, labels.max() + 1)
    return np.array([ndimage.mean(sample, labels, numbers) for sample in samples.numpy()])


def test_many_objects_get_the_local_latent_without_a_flag(data):
    config = derived(data)
    assert (config.network.latent, config.train.miss_weight) == ("local", 0)
    assert (config.train.foreground_share, config.diffusion.steps) == (0, 1)
    assert derived(data, **{"network.kind": "unet"}).network.field_rho == 0.3
    assert not derived(data, **{"network.kind": "prob-unet"}).network.local


@pytest.mark.parametrize(("waves", "latent"), [(0, "global"), (1, "global"), (5, "local")])
def test_one_lesion_is_local_only_where_outlines_cross_often(tmp_path, waves, latent):
    y, x = np.mgrid[-24:24, -24:24]
    for case in range(6):
        folder = tmp_path / f"case{case}"
        save(folder / "image.png", np.random.default_rng(case).integers(0, 200, x.shape, "u1"))
        for rater, sign in zip(KEEPS, (2, -2), strict=True):
            radius = 15 + sign * np.cos(waves * np.arctan2(y, x))
            save(folder / f"{rater}.png", (np.hypot(y, x) < radius).astype(np.uint8))
    assert derived(tmp_path).network.latent == latent


def test_crops_of_many_sizes_are_brought_to_one(tmp_path):
    for case, side in enumerate((60, 90, 120, 200, 260, 330, 400)):
        mask = np.pad(np.ones((side // 2,) * 2, np.uint8), side // 4)
        save(tmp_path / f"case{case}/image.png", 3000 * mask.astype(np.uint16) + case)
        save(tmp_path / f"case{case}/ann.png", mask)
    settings = derived(tmp_path).input
    assert (settings.size, settings.spacing, settings.normalisation) == ((96, 96), None, "mr")


def test_distant_spots_are_kept_whole_and_apart_and_no_sample_is_empty(model):
    image, labels = spots(np.random.default_rng(1), side=160)
    share = covered(model.sample(image[None, None], 32)[0], labels)
    faint = share[:, ::2]
    assert share[:, 1::2].mean() > 0.9 and share[:, 1::2].mean(1).min() > 0.7
    assert faint.mean() == pytest.approx(0.55, abs=0.15)
    assert ((faint < 0.15) | (faint > 0.85)).mean() > 0.85
    # With one threshold for the image, this would be 1.
    assert abs(np.corrcoef(faint[:, :5].T, faint[:, -5:].T)[:5, 5:].mean()) < 0.5


def test_each_prompt_keeps_its_raters_share_of_the_spots(model):
    image, labels = spots(np.random.default_rng(2), side=128)
    for name, share in KEEPS.items():
        found = covered(model.sample(image[None, None], rater=name)[0], labels)[:, ::2]
        assert found.mean() == pytest.approx(share, abs=0.15)


@pytest.mark.parametrize("rater", [None, "ann"])
def test_tiles_leave_no_seams(model, monkeypatch, rater):
    image = spots(np.random.default_rng(3), side=256)[0][None, None]
    whole = model.sample(image, 4, rater=rater)
    monkeypatch.setitem(tiling.TILE_SIDE, 2, 96)
    tiled = model.sample(image, 4, rater=rater)
    assert metrics.dice_matrix(whole, tiled)[0].diagonal().min() > 0.995


def test_it_reloads_exports_and_takes_a_given_mask(model):
    image, labels = spots(np.random.default_rng(4))
    image, given = image[None, None], torch.from_numpy(labels > 0)[None].long()
    assert torch.equal(diffoseg.load(model.path).sample(image, 3), model.sample(image, 3))
    batch = torch.randn(3, 1, 40, 48)
    torch.testing.assert_close(torch.jit.script(model.network)(batch), model.network(batch))
    drawn = model.segment(image, rater="bob", given=given, given_by="ann")
    assert metrics.dice_matrix(drawn[None], given[None]).item() > 0.7


@pytest.mark.parametrize("preset", ["fast", "unet"])
def test_it_trains_on_volumes_with_several_classes(tmp_path, preset):
    data = diffoseg.data.write_phantoms(tmp_path / "data", cases=4, shape=(16,) * 3, num_classes=3)
    overrides = {"network.latent": "local", "input.spatial_dims": 3, "train.batch_size": 2}
    model = diffoseg.train(data, tmp_path / "run", preset=preset, iterations=4, overrides=overrides)
    image = diffoseg.data.MultiRaterDataset(data)[0]["image"][None]
    assert model.sample(image, 2, rater="tight").shape == (1, 2, 16, 16, 16)


def test_a_network_without_a_local_latent_says_so(data, tmp_path):
    with pytest.raises(DiffosegError, match="latent would have no effect"):
        diffoseg.train(data, tmp_path, preset="paper", overrides={"network.latent": "local"})


def test_a_raters_quantile_is_the_rank_outside_the_patch():
    patch = np.zeros((3, 10, 10), np.int8)
    patch[0], patch[2] = 1, -1
    quantiles = RaterQuantiles([np.array([1050, 1000, np.nan]), np.array([500, 550, 70])])
    first, second, absent = quantiles(0, patch, np.random.default_rng(0))
    assert absent == 0 <= first < 0.5 <= second < 1


@pytest.mark.parametrize("kind", ["unet", "fast"])
def test_each_class_is_drawn_as_often_as_its_probability_says(kind):
    sizes = {"spatial_dims": 2, "in_channels": 1, "num_classes": 3, "num_raters": 0}
    own = {"field_rho": 0.3} if kind == "unet" else {"readings": 2}
    network = build_network(kind=kind, latent="local", class_fields=True, **sizes, **own)
    head, wanted = network.panel if kind == "unet" else network.head.vote, [0.2, 0.5, 0.3]
    head.weight.data.zero_()
    head.bias.data = torch.tensor(wanted[1:]).div(wanted[0]).log()
    network.diffuses = False
    inferer = CategoricalDiffusionInferer(CategoricalScheduler(num_classes=3), 1000, seed=0)
    masks = inferer(torch.zeros(1, 1, 16, 16), network)[0]
    assert [(masks == k).float().mean() for k in range(3)] == pytest.approx(wanted, abs=0.04)
    assert (masks[:, 1:] == masks[:, :-1]).float().mean() > 0.9


def test_with_views_a_turned_image_has_the_turned_features():
    sizes = {"spatial_dims": 2, "in_channels": 1, "num_classes": 2, "num_raters": 0}
    network, image = build_network(kind="unet", **sizes).eval(), torch.rand(1, 1, 16, 24)
    network.candidates = lambda features: torch.ones_like(features[:, 0], dtype=torch.bool)

    def gap(views):
        inferer = CategoricalDiffusionInferer(CategoricalScheduler(num_classes=2), views=views)
        plain, turned = (
            next(inferer.encoded(own, network).windows())[1]
            for own in (image, image.rot90(1, (2, 3)))
        )
        return (plain.rot90(1, (2, 3)) - turned).abs().max()

    assert gap(True) < 1e-5 < gap(False) / 100
