import numpy as np
import pytest
import torch
from scipy import ndimage

import diffoseg
from diffoseg import DiffosegError
from diffoseg.data.phantoms import make_phantom
from diffoseg.diffusion.clicks import obeying, weights_given

CASES = [make_phantom(index, seed=4, shape=(32, 32)) for index in range(6)]
IMAGES = np.stack([case.image for case in CASES])


def unknown(*shape):
    return np.full(shape, -1, np.int8)


@pytest.mark.parametrize("shape", [(24, 20), (6, 10, 12)])
@pytest.mark.parametrize("share", [0.01, 0.3, 1])
def test_every_click_is_obeyed_however_they_crowd(shape, share):
    random = np.random.default_rng(0)
    logits = torch.from_numpy(random.normal(0, 8, (3, 4, *shape))).float()
    clicks = np.where(random.random(shape) < share, random.integers(4, size=shape), -1)
    labels = obeying(logits, clicks).argmax(1).numpy()
    assert (labels[:, clicks >= 0] == clicks[clicks >= 0]).all()


def test_a_click_that_a_sample_agrees_with_changes_nothing():
    logits, clicks = torch.randn(1, 2, 9, 9), unknown(9, 9)
    logits[0, :, 4, 4], clicks[4, 4] = torch.tensor([0, 5.0]), 1
    assert torch.equal(obeying(logits, clicks), logits)


def test_a_click_moves_weight_to_the_components_that_agree():
    logits = torch.zeros(2, 2, 1, 3)
    logits[:, 1, 0] = torch.tensor([[30, -30, -30], [30, 30, -30.0]])

    def weights(*clicks):
        return (
            weights_given(torch.full((3,), 1 / 3).log(), logits, np.array([clicks])).exp().tolist()
        )

    assert weights(-1, 1, -1) == pytest.approx([0, 1 / 7, 6 / 7])
    assert weights(-1, 0, -1) == pytest.approx([1 / 3, 4 / 7, 2 / 21])
    assert weights(0, -1, -1) == pytest.approx([3 / 4, 1 / 8, 1 / 8])


def test_clicks_move_their_neighbourhood_towards_the_rater_who_clicked(trained):
    truth = np.stack([case.masks["halo"] > 0 for case in CASES])
    masks, clicks = [trained.segment(IMAGES, "tight").numpy() > 0], unknown(*truth.shape)
    for _ in range(3):
        for own, wanted, mask in zip(clicks, truth, masks[-1], strict=True):
            place = ndimage.distance_transform_edt(wanted ^ mask).argmax()
            own.flat[place] = wanted.flat[place]
        masks.append(trained.segment(IMAGES, "tight", clicks=clicks).numpy() > 0)
    errors = [(mask ^ truth).sum() for mask in masks]
    assert errors[0] - errors[-1] > 5 * (clicks >= 0).sum()
    samples = trained.sample(IMAGES, clicks=clicks).numpy().swapaxes(0, 1)
    assert (samples[:, clicks >= 0] == clicks[clicks >= 0]).all()


def test_masks_depend_on_their_own_clicks_alone_and_the_image_is_encoded_once(trained):
    model, calls = diffoseg.load(trained.path), []
    clicks = unknown(2, 32, 32)
    plain = model.sample(IMAGES[:2])
    assert torch.equal(model.sample(IMAGES[:2], clicks=clicks), plain)
    model.network.encoder.register_forward_hook(lambda *_: calls.append(1))
    clicks[0, *np.argwhere(CASES[0].masks["generous"])[0]] = 1
    near = model.sample(IMAGES[:2], clicks=clicks)
    assert (calls, torch.equal(near[1], plain[1])) == ([], True)
    far = clicks.copy()
    far[1, 1, 1] = 1
    assert (model.sample(IMAGES[:2], clicks=far)[1, :, :3, :3].sum((1, 2)) > 1).all()
    assert torch.equal(model.sample(IMAGES[:2], clicks=clicks), near)
    model.network.head.vote.bias.data += 3
    assert model.sample(IMAGES[:2], clicks=clicks).sum() > near.sum()


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("fast", {"network.latent": "local", "input.size": [16, 16]}),
        ("fast", {"network.edits": "all"}),
        ("fast", {"input.spatial_dims": 3}),
        ("unet", {}),
        ("phiseg", {"input.size": [32, 32]}),
    ],
)
def test_any_method_obeys_in_a_volume_with_several_classes(tmp_path, preset, settings):
    data = diffoseg.data.write_phantoms(
        tmp_path / "data", cases=3, shape=(8, 26, 26), num_classes=3
    )
    small = {"network.width": 4, "train.batch_size": 2} | settings
    model = diffoseg.train(data, tmp_path / "run", preset=preset, iterations=2, overrides=small)
    image, clicks = (
        make_phantom(0, shape=(8, 26, 26), num_classes=3).image[None],
        unknown(1, 8, 26, 26),
    )
    clicks[0, 1, 25, 25], clicks[0, 4, 12, 12:14], clicks[0, 7, 3, 20] = 2, (1, 0), 1
    masks = torch.cat(
        [model.sample(image, 2, clicks=clicks)[0], model.segment(image, "tight", clicks=clicks)]
    )
    assert (masks.numpy()[:, clicks[0] >= 0] == clicks[clicks >= 0]).all()
    assert ((masks[:, 1, 23:, 23:] == 2).sum((1, 2)) > 1).all()


@pytest.mark.parametrize(
    ("clicks", "cause"),
    [
        (unknown(1, 32, 33), r"shape \(1, 32, 33\), and not \(1, 32, 32\)"),
        (unknown(1, 32, 32) + 3, "holds 2"),
        (unknown(1, 32, 32) / 2, "holds -0.5"),
        (np.zeros((1, 32, 32), np.uint8), "cannot hold -1"),
    ],
)
def test_clicks_that_make_no_sense_are_refused(trained, clicks, cause):
    with pytest.raises(DiffosegError, match=cause):
        trained.segment(IMAGES[:1], clicks=clicks)


def test_a_click_that_changes_a_lesions_class_takes_no_background():
    lesion = np.hypot(*(np.indices((40, 40)) - 20)) <= 4
    logits = np.stack([0 * lesion, np.where(lesion, 12, -4), np.where(lesion, -12, -4)])
    clicks = np.full(lesion.shape, -1)
    clicks[20, 20] = 2
    mask = obeying(torch.tensor(logits[None]), clicks)[0].argmax(0).numpy()
    assert np.array_equal(mask > 0, lesion)
    assert (mask[18:23, 18:23] == 2).all()
