import math

import pytest
import torch
from monai.data import MetaTensor

from diffoseg import DiffosegError
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.utils.rng import seeded

CPU = torch.device("cpu")
GEOMETRIC = CategoricalScheduler(schedule="geometric", lowest_level=0.002)


def test_the_cosine_schedule_is_the_papers():
    def f(step):
        return math.cos((step / 250 + 0.008) / 1.008 * math.pi / 2) ** 2

    expected = torch.tensor([f(step) / f(0) for step in range(251)])
    scheduler, timesteps = CategoricalScheduler(), torch.arange(250)
    torch.testing.assert_close(scheduler.alpha_bar(timesteps), expected[1:])
    torch.testing.assert_close(scheduler.previous_alpha_bar(timesteps), expected[:-1])
    torch.testing.assert_close(
        torch.tensor(scheduler.sampling_alpha_bars(250)), expected[1:].flip(0)
    )


@pytest.mark.parametrize("scheduler", [GEOMETRIC, CategoricalScheduler()])
def test_timesteps_and_noise_levels_invert_each_other(scheduler):
    timesteps = torch.arange(250.0)
    found = scheduler.timesteps_at(scheduler.alpha_bar(timesteps))
    torch.testing.assert_close(found, timesteps, atol=0.03, rtol=0)


@pytest.mark.parametrize("scheduler", [GEOMETRIC, CategoricalScheduler()])
@pytest.mark.parametrize("steps", [1, 2, 7, 250, 1000])
def test_sampling_rises_from_near_zero_and_stays_below_one(scheduler, steps):
    alpha_bars = scheduler.sampling_alpha_bars(steps)
    assert len(alpha_bars) == steps
    assert alpha_bars == sorted(set(alpha_bars))
    assert 0 <= alpha_bars[0] <= 0.002 + 1e-12
    assert alpha_bars[-1] < 1


def test_a_batch_of_training_timesteps_covers_the_range_evenly():
    drawn = CategoricalScheduler().training_timesteps(250, CPU, seeded(0))
    assert drawn.sort().values.tolist() == list(range(250))


def test_a_first_level_moves_sampling_but_not_training():
    scheduler = CategoricalScheduler(schedule="geometric", lowest_level=0.006, first_level=0.05)
    visited = scheduler.sampling_alpha_bars(scheduler.default_steps)
    assert visited == pytest.approx([0.05, 0.1, 0.2, 0.4, 0.8])
    trained = scheduler.alpha_bar(scheduler.training_timesteps(1000, CPU, seeded(0)))
    assert [trained.min(), trained.max()] == pytest.approx([0.006, 0.95], rel=0.01)


@pytest.mark.parametrize("shape", [(160, 160), (30, 30, 30)])
def test_noise_is_one_hot_and_grows_with_the_timestep(shape):
    scheduler, timesteps = CategoricalScheduler(3), torch.tensor([0, 124, 249])
    noisy = scheduler.add_noise(MetaTensor(torch.full((3, 1, *shape), 2.0)), timesteps, seeded(0))
    assert noisy.shape == (3, 3, *shape)
    assert (noisy.sum(1) == 1).all() and (noisy.amax(1) == 1).all()
    kept = scheduler.alpha_bar(timesteps)
    torch.testing.assert_close(
        noisy[:, 2].flatten(1).mean(1), kept + (1 - kept) / 3, atol=0.01, rtol=0
    )


def test_without_a_generator_the_global_seed_decides():
    def noisy(seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return CategoricalScheduler().add_noise(torch.zeros(1, 1, 9, 9), torch.tensor([200]))

    assert torch.equal(noisy(1), noisy(1))
    assert not torch.equal(noisy(1), noisy(2))


@pytest.mark.parametrize(
    ("label", "timesteps", "message"),
    [
        (torch.zeros(2, 4, 4), [0, 0], r"\(batch, 1, \*spatial\)"),
        (torch.zeros(2, 1, 4, 4), [0], "one timestep per image"),
        (torch.full((1, 1, 4, 4), 255), [0], "0 to 1"),
        (torch.full((1, 1, 4, 4), 0.5), [0], "0 to 1"),
        (torch.zeros(1, 1, 4, 4), [250], "0 to 249"),
    ],
)
def test_bad_labels_and_timesteps_are_refused(label, timesteps, message):
    with pytest.raises(DiffosegError, match=message):
        CategoricalScheduler().add_noise(label, torch.tensor(timesteps))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"num_classes": 1}, "1 as num_classes"), ({"schedul": "cosine"}, "Did you mean 'schedule'")],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(DiffosegError, match=message):
        CategoricalScheduler(**options)
