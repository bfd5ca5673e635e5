import json
import shutil
from itertools import product

import numpy as np
import pytest
import torch

import diffoseg
from diffoseg import DiffosegError, metrics
from diffoseg.data.phantoms import make_phantom
from diffoseg.inferers import tiling as tiles
from diffoseg.metrics.fusion import best_expected_dice
from diffoseg.utils.boxes import intersection


@pytest.fixture(scope="module")
def images():
    return np.stack([make_phantom(index, seed=9, shape=(32, 32)).image for index in range(3)])


def test_the_seed_decides_the_masks_and_the_global_state_is_untouched(trained, images):
    before = torch.get_rng_state()
    masks = trained.sample(images, num_samples=8, seed=1)
    assert masks.shape == (3, 8, 32, 32)
    assert not masks.is_floating_point()
    assert torch.equal(masks, trained.sample(torch.tensor(images).double(), num_samples=8, seed=1))
    assert not torch.equal(masks, trained.sample(images, num_samples=8, seed=2))
    assert torch.equal(before, torch.get_rng_state())


def test_batched_equals_one_by_one_but_copies_get_their_own_draws(trained, images):
    batched = trained.sample(images[[0, 1, 1]])
    assert torch.equal(batched[1], trained.sample(images[1:2])[0])
    assert not torch.equal(batched[1], batched[2])


@pytest.mark.parametrize("shape", [(1, 1), (7, 50), (33, 31), (3, 9, 20)])
def test_any_spatial_size_is_taken(trained, images, shape):
    image = np.resize(images, (1, 1, *shape))
    assert trained.sample(image, 2, steps=1).shape == (1, 2, *shape)


def test_only_the_ratio_of_a_blends_weights_counts(trained, images):
    sizes = (0.5, np.float64(3), 1e308)
    masks = [trained.segment(images[:1], {"tight": size, "halo": size}) for size in sizes]
    assert all(torch.equal(mask, masks[0]) for mask in masks)


def dice(first, second):
    return float(metrics.rater_dice(first[:, None], second[:, None]).mean())


def test_an_image_with_finer_pixels_gets_the_same_outline_on_its_own_grid(trained, images):
    finer = images.repeat(2, axis=2).repeat(3, axis=3)
    mask = trained.segment(finer, rater="generous", spacing=(1 / 2, 1 / 3))
    coarse = trained.segment(images, rater="generous")
    assert dice(mask, coarse.repeat_interleave(2, 1).repeat_interleave(3, 2)) > 0.9


def test_tiles_join_into_the_mask_of_the_whole_image(trained, images, monkeypatch):
    whole = trained.segment(images, rater="generous")
    monkeypatch.setitem(tiles.TILE_SIDE, 2, 16)
    assert dice(trained.segment(images, rater="generous"), whole) > 0.97


def test_each_sample_of_a_volume_keeps_one_style_through_its_slices(trained, images):
    volume = np.stack([np.roll(images[0], shift, axis=-1) for shift in (-2, -1, 0, 1, 2)], axis=1)
    areas = trained.sample(volume[None], 64)[0].sum((2, 3)).float()
    assert torch.corrcoef(areas.T).min() > 0.8


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x: x[0], {}, "batch, channels"),
        (lambda x: x.repeat(3, axis=1), {}, "3 channel.*takes 1"),
        (lambda x: np.where(x == x.max(), np.nan, x), {}, "NaN"),
        (lambda x: x * 1e4, {}, "trained on"),
        (lambda x: "image.png", {}, "diffoseg.predict"),
        (lambda x: x, {"rater": "tigt"}, "Did you mean 'tight'"),
        (lambda x: x, {"rater": {"tight": -1, "halo": 2}}, "not a blend"),
        (lambda x: x, {"rater": {}}, "not a blend"),
        (lambda x: x, {"num_samples": 0}, "num_samples"),
        (lambda x: x, {"steps": 2.5}, "steps"),
        (lambda x: x, {"spacing": (1,)}, "per spatial axis"),
    ],
)
def test_bad_calls_are_refused(trained, images, change, options, message):
    with pytest.raises(DiffosegError, match=message):
        trained.sample(change(images), **options)


@pytest.mark.parametrize("seed", range(20))
def test_the_best_mask_is_the_best_level_set_by_brute_force(seed):
    rng = np.random.default_rng(seed)
    samples = (rng.random((6, 3, 4)) < rng.random((6, 1, 1)) * 1.5 - 0.5).astype(np.uint8)

    def expected_dice(mask):
        sizes = samples.sum((1, 2)) + mask.sum()
        return np.mean(
            [2 * (s & mask).sum() / n if n else 1 for s, n in zip(samples, sizes, strict=True)]
        )

    best = max(expected_dice(samples.sum(0) >= level) for level in range(1, 8))
    assert expected_dice(best_expected_dice(samples, 2)) == pytest.approx(best)


def test_the_best_mask_keeps_classes_apart():
    samples = np.array([[[1, 2, 2, 0]], [[1, 1, 2, 0]], [[1, 2, 2, 0]]], np.uint8)
    assert best_expected_dice(samples, 3).tolist() == [[1, 2, 2, 0]]


@pytest.mark.parametrize("shape", list(product((1, 96, 97, 300), repeat=2)))
def test_tiles_cover_each_voxel_once(shape):
    covered = np.zeros((5, *shape), int)
    for own, seen in tiles.tiles(covered.shape):
        covered[own] += 1
        assert intersection(own, seen) == own
    assert (covered == 1).all()


class RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


def test_loading_runs_no_code_from_the_weights(trained, tmp_path):
    run = shutil.copytree(trained.path, tmp_path / "run")
    torch.save({"weight": RunsCode(tmp_path / "ran")}, run / "models/model.pt")
    with pytest.raises(DiffosegError, match="could run code"):
        diffoseg.load(run)
    assert not (tmp_path / "ran").exists()


def edit_record(run, **changes):
    path = run / "configs/diffoseg.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: shutil.rmtree(run), "no such model"),
        (lambda run: (run / "configs/diffoseg.json").unlink(), "not a trained model"),
        (lambda run: (run / "models/model.pt").write_bytes(b"PK"), "model.pt: is damaged"),
        (lambda run: torch.save({"a": torch.ones(1)}, run / "models/model.pt"), "weights of"),
        (lambda run: edit_record(run, format=99), "Upgrade diffoseg"),
        (lambda run: edit_record(run, adapted=["tight"]), "names a rater twice"),
        (lambda run: edit_record(run, facts={}), "diffoseg.json: facts"),
    ],
)
def test_a_broken_model_folder_is_explained(trained, tmp_path, damage, message):
    run = shutil.copytree(trained.path, tmp_path / "run")
    damage(run)
    with pytest.raises(DiffosegError, match=message):
        diffoseg.load(run)
