import math
from itertools import islice

import pytest
import torch

from diffoseg.diffusion.noise import NoiseSource, OneImageOnlyError, SamplingNoise
from diffoseg.utils.boxes import whole_box


def noise_at(quantiles, shape=(1, 1), keys=(0,), **options):
    """The noise of images that all have these (N,) rater quantiles."""
    sources = [NoiseSource(key, range(len(quantiles)), whole_box(shape)) for key in keys]
    return SamplingNoise(quantiles.expand(len(keys), -1), sources, **options)


def field(samples, *box, sigma=4, key="key"):
    sides = tuple(slice(*side) for side in box)
    noise = SamplingNoise(torch.zeros(1, len(samples)), [NoiseSource(key, samples, sides)])
    return noise.smooth_normal(sigma)[0]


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


def test_a_chains_numbers_are_uniform_follow_their_key_and_never_repeat():
    def steps(*keys):
        noise = noise_at(torch.zeros(3), (33, 37), keys, alpha_bars=[0.5] * 20)
        return torch.stack(list(islice(noise.uniforms(), 20)))

    both = steps("a", "b")
    assert torch.equal(both[:, 3:], steps("b"))
    others = torch.corrcoef(both.flatten(2).flatten(0, 1)) - torch.eye(20 * 6)
    assert others.abs().max() < 0.15
    assert both.histc(8, 0, 1).tolist() == pytest.approx([both.numel() / 8] * 8, rel=0.05)


def test_stratified_normals_have_each_quantile_once_on_each_axis():
    drawn = noise_at(torch.zeros(8), keys="ab", stratified=True).normal(3)
    ranks = 8 * torch.special.ndtr(drawn).sort(1).values - 0.5
    torch.testing.assert_close(ranks, torch.arange(8.0).view(1, 8, 1).expand(2, 8, 3))
    assert not torch.equal(drawn[0], drawn[1])


def test_later_samples_of_an_image_do_not_repeat_its_first():
    first, later = (SamplingNoise(torch.zeros(1, 1), [NoiseSource(0, [n], ())]) for n in (0, 1))
    assert not torch.equal(first.normal(3), later.normal(3))


@pytest.mark.parametrize("name", ["quantiles", "generator"])
def test_a_batch_has_no_one_generator(name):
    with pytest.raises(OneImageOnlyError):
        getattr(noise_at(torch.zeros(2), keys="ab"), name)
