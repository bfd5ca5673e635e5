import math

import pytest
import torch

from benchmarks.sampler_bias import frequency
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.diffusion.chain import reverse_chain
from diffoseg.diffusion.schedules import default_steps, lowest_level
from diffoseg.utils.rng import pick
from tests.diffusion.test_noise import noise_at


def exact_denoiser(shares):
    """The whole region has one label, drawn with these shares."""
    shares = torch.tensor(shares, dtype=torch.float64)

    def denoise(x_a, a):
        counts = x_a.flatten(2).sum(2)
        evidence = counts.double() * torch.log1p(a * len(shares) / (1 - a))[:, None]
        logits = (shares.log() + evidence).log_softmax(1)
        return logits.view(*logits.shape, *[1] * (x_a.ndim - 2)).expand_as(x_a)

    return denoise


def drawn(shares, shape, draws, steps, seed=0):
    lowest = lowest_level(math.prod(shape))
    scheduler = CategoricalScheduler(len(shares), schedule="geometric", lowest_level=lowest)
    chain = {"scheduler": scheduler, "alpha_bars": scheduler.sampling_alpha_bars(steps)}
    last = reverse_chain(
        exact_denoiser(shares), noise_at(torch.zeros(draws), shape, [seed], **chain)
    )
    return last.flatten(2)[:, :, 0].argmax(1)


def error_of(share, draws):
    return math.sqrt(share * (1 - share) / draws)


@pytest.mark.parametrize(
    ("shape", "draws"), [((2, 5), 4000), ((10, 10), 2000), ((10, 10, 10), 600), ((100, 100), 150)]
)
def test_a_disputed_region_is_drawn_at_its_true_frequency(shape, draws):
    share = drawn([0.75, 0.25], shape, draws, steps=128).float().mean()
    assert share == pytest.approx(0.25, abs=3 * error_of(0.25, draws))


def test_a_region_of_100_000_pixels_is_drawn_at_its_true_frequency():
    # Starting too high would draw it in nearly half of the samples.
    labels = torch.cat([drawn([0.9, 0.1], (250, 400), 2, 128, seed) for seed in range(24)])
    assert labels.float().mean() == pytest.approx(0.1, abs=3 * error_of(0.1, len(labels)))


def test_the_chain_on_counts_is_the_sampler_and_few_steps_under_draw_a_minority():
    steps = default_steps(lowest_level(100))
    expected = frequency(100, 0.25, steps)
    share = drawn([0.75, 0.25], (10, 10), 20_000, steps).float().mean()
    assert share == pytest.approx(expected, abs=3 * error_of(0.25, 20_000))
    assert 0.18 < expected < 0.24


@pytest.mark.parametrize("size", [10, 100_000])
def test_128_steps_are_within_a_point_of_the_truth_on_counts(size):
    assert frequency(size, 0.25, 128, draws=50_000) == pytest.approx(0.25, abs=0.01)


def test_three_classes_are_drawn_at_their_frequencies():
    shares = [0.6, 0.1, 0.3]
    found = drawn(shares, (4, 5), 3000, steps=128).bincount() / 3000
    assert found.tolist() == pytest.approx(shares, abs=3 * error_of(0.5, 3000))


def test_the_chain_starts_from_uniform_labels_and_one_step_works():
    seen = []

    def denoise(x_a, a):
        seen.append(x_a)
        return x_a

    chain = {"scheduler": CategoricalScheduler(3), "alpha_bars": [0.01]}
    reverse_chain(denoise, noise_at(torch.zeros(4), (50, 50), **chain))
    (start,) = seen
    assert start.mean((0, 2, 3)).tolist() == pytest.approx([1 / 3] * 3, abs=0.02)


def test_the_seed_decides_the_masks_and_the_global_state_is_untouched():
    before = torch.get_rng_state()
    first, again, other = (drawn([0.5, 0.5], (4, 4), 64, 8, seed) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_a_class_of_probability_zero_is_never_picked():
    probabilities = torch.tensor([[0.0, 0.3, 0.6999, 0.0]]).expand(2, -1)
    assert pick(probabilities, torch.tensor([0.0, 0.99999]), dim=1).tolist() == [1, 2]
