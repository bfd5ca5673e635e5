"""Training patches must be what sampling shows the network."""

import numpy as np
import pytest
import torch
from monai.transforms import Compose, RandFlipd, RandRotate90d, RandSpatialCropd

from diffoseg.config import Config
from diffoseg.inferers.tiling import pad_to
from diffoseg.training.patches import PatchBatches, on_device
from diffoseg.training.readings import Readings
from diffoseg.transforms import AddPositiond


class OneCase:
    """An image whose pixels number themselves, with a mark in the middle and a missing rater."""

    ids = ("one",)

    def __init__(self, shape):
        self.image = np.arange(np.prod(shape), dtype=np.float16).reshape(1, *shape)
        self.raters = np.zeros((2, *shape), np.int8)
        self.raters[0, *(slice(n // 2 - 2, n // 2 + 2) for n in shape)], self.raters[1] = 1, -1
        self.points = [np.argwhere(self.raters[0])]

    def arrays(self, index):
        return self.image, self.raters


def cut(cache, position, count, negatives, transform=None):
    config = Config().updated({"input.position": position, "train.foreground_share": 0.7})
    batches = PatchBatches(
        cache,
        Readings(np.array([[True, False]]), np.zeros((1, 2), int), [1]),
        config,
        count,
        negatives,
        transform,
    )
    return on_device(batches((0, 1, 0, 0), (16, 16)), position, torch.device("cpu"))


@pytest.mark.parametrize("position", ["none", "centre", "axes"])
@pytest.mark.parametrize("shape", [(40, 45), (11, 30)])
def test_a_patch_equals_the_input_that_sampling_makes_of_its_box(position, shape):
    cache = OneCase(shape)
    inputs, raters = cut(cache, position, 20, 0)
    whole = AddPositiond("image", position, 2)({"image": cache.image})["image"].as_tensor()
    for patch, masks in zip(inputs, raters, strict=True):
        corner = np.unravel_index(int(patch[0, 0, 0]), shape)
        box = tuple(slice(at, min(at + 16, n)) for at, n in zip(corner, shape, strict=True))
        expected = pad_to(whole[:, *box], (16, 16))
        torch.testing.assert_close(patch, expected)
        assert masks[0].sum() == cache.raters[0][box].sum()
        assert (masks[1] == -1).all()


def test_a_negative_patch_has_its_centre_clear_of_the_marks_and_no_mask():
    cache = OneCase((44, 44))
    inputs, raters = cut(cache, "centre", 0, 50)
    pixels = inputs[:, 0].flatten(1).gather(1, inputs[:, 1].flatten(1).argmax(1, keepdim=True))
    centres = np.column_stack(np.unravel_index(pixels.long().flatten().numpy(), (44, 44)))
    assert np.abs(centres[:, None] - cache.points[0]).max(2).min() >= 7
    assert len(np.unique(centres, axis=0)) > 25
    assert raters.max() == 0


@pytest.mark.parametrize("position", ["centre", "axes"])
def test_position_channels_follow_the_pixels_through_a_users_transform(position):
    cache, keys = OneCase((40, 45)), ["image", "raters"]
    moves = [RandFlipd(keys, 0.5, 0), RandRotate90d(keys, 0.5), RandSpatialCropd(keys, (8, 8))]
    inputs, raters = cut(cache, position, 20, 0, Compose(moves))
    whole = AddPositiond("image", position, 2)({"image": cache.image})["image"].as_tensor()
    assert inputs.shape[2:] == (8, 8)
    torch.testing.assert_close(inputs, whole.flatten(1)[:, inputs[:, 0].long()].transpose(0, 1))
    assert (raters[:, 1] == -1).all()
