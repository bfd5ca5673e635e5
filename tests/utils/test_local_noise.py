import math

import pytest
import torch

from diffoseg.utils.local_noise import LocalNoise


def field(samples, *box, sigma=4, key="key"):
    sides = tuple(slice(*side) for side in box)
    return LocalNoise(key, samples, sides, torch.device("cpu")).smooth_normal(sigma)


@pytest.mark.parametrize("dims", [2, 3])
def test_a_value_depends_on_its_sample_and_place_alone(dims):
    whole = field([0, 1, 2], *[(0, 70)] * dims, sigma=2)
    part = field([2], *[(37, 66)] * dims, sigma=2)
    torch.testing.assert_close(part[0], whole[2][(slice(37, 66),) * dims], atol=2e-3, rtol=0)
    assert not torch.allclose(whole[0], whole[1], atol=0.5)
    assert not torch.allclose(whole, field([0, 1, 2], *[(0, 70)] * dims, sigma=2, key="other"))


@pytest.mark.parametrize("lag", [0, 3, 8, 30])
def test_the_field_is_standard_normal_with_a_gaussian_correlation(lag):
    values = field(range(12), (0, 200), (0, 230))
    product = (values[..., :200] * values[..., lag : lag + 200]).mean()
    assert product == pytest.approx(math.exp(-(lag**2) / (4 * 4**2)), abs=0.05)
    assert (values > 1).float().mean() == pytest.approx(0.1587, abs=0.015)
