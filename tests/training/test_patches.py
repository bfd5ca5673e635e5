"""Training patches must be what sampling shows the network."""

import numpy as np
import pytest
import torch

from diffoseg.bundle.spec import ModelSpec
from diffoseg.training.patches import cut_batch
from diffoseg.transforms.resampling import network_input


class OneCase:
    """An image whose pixels number themselves, with a mark in the middle and a missing rater."""

    def __init__(self, shape):
        self.image = np.arange(np.prod(shape), dtype=np.float16).reshape(1, *shape)
        self.raters = np.zeros((2, *shape), np.int8)
        self.raters[0, *(slice(n // 2 - 2, n // 2 + 2) for n in shape)], self.raters[1] = 1, -1
        self.points = [np.argwhere(self.raters[0])]

    def __len__(self):
        return 1

    def arrays(self, index):
        return self.image, self.raters


def cut(trained, store, position, count, negatives):
    config = trained.config.updated({"input.position": position, "train.patch_size": [16, 16]})
    spec = ModelSpec(config, trained.spec.fingerprint)
    options = {"count": count, "decoys": negatives, "device": torch.device("cpu")}
    return spec, *cut_batch(store, spec, np.random.default_rng(0), **options)


@pytest.mark.parametrize("position", ["none", "centre", "axes"])
@pytest.mark.parametrize("shape", [(40, 45), (11, 30)])
def test_a_patch_equals_the_input_that_sampling_makes_of_its_box(trained, position, shape):
    store = OneCase(shape)
    spec, inputs, raters = cut(trained, store, position, 20, 0)
    for patch, masks in zip(inputs, raters, strict=True):
        corner = np.unravel_index(int(patch[0, 0, 0]), shape)
        box = tuple(slice(at, min(at + 16, n)) for at, n in zip(corner, shape, strict=True))
        expected = network_input(torch.from_numpy(store.image), box, (16, 16), spec)
        torch.testing.assert_close(patch, expected)
        assert masks[0].sum() == store.raters[0][box].sum()
        assert (masks[1] == -1).all()


def test_a_decoy_has_its_centre_clear_of_the_marks_and_no_mask(trained):
    store = OneCase((44, 44))
    _, inputs, raters = cut(trained, store, "centre", 0, 50)
    pixels = inputs[:, 0].flatten(1).gather(1, inputs[:, 1].flatten(1).argmax(1, keepdim=True))
    centres = np.column_stack(np.unravel_index(pixels.long().flatten().numpy(), (44, 44)))
    assert np.abs(centres[:, None] - store.points[0]).max(2).min() >= 7
    assert len(np.unique(centres, axis=0)) > 25
    assert raters.max() == 0
