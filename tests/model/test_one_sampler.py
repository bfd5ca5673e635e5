"""The parts that users can swap are the parts that run, and they are batched as ours are."""

import copy
import inspect
from pathlib import Path

import numpy as np
import pytest
import torch

import diffoseg
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.inferers import CategoricalDiffusionInferer
from diffoseg.networks import EncoderNetwork, build_network
from diffoseg.networks.methods import METHODS
from tests.networks.test_networks import disturb

SIZES = {"spatial_dims": 2, "in_channels": 1, "num_classes": 2, "width": 8, "readings": 4}
IMAGES = torch.randn(3, 1, 16, 16, generator=torch.Generator().manual_seed(0))


class Noting(CategoricalScheduler):
    """Notes diffoseg's frames at each step, its own `step` included."""

    def step(self, *arguments):
        package = Path(diffoseg.__file__).parent
        outer = [f.function for f in inspect.stack(0) if package in Path(f.filename).parents]
        self.stacks = [*getattr(self, "stacks", []), ["step", *outer]]
        return super().step(*arguments)


class OwnNoise(CategoricalScheduler):
    def step(self, logits, noisy, alpha_bar, next_alpha_bar, generator=None):
        return (50 * torch.randn(noisy.shape, generator=generator)).softmax(1)


@pytest.fixture(scope="module")
def shipped():
    return diffoseg.load("lidc", device="cpu")


@pytest.fixture
def lidc(shipped):
    model = copy.copy(shipped)
    model.inferer = copy.deepcopy(shipped.inferer)
    return model


@pytest.fixture(scope="module")
def crops():
    distance = np.hypot(*(np.indices((128, 128)) - 63.5))
    return 30 + 150 * (distance < np.array([5, 6, 7]).reshape(3, 1, 1, 1))


def with_scheduler(model, kind):
    scheduler = model.inferer.scheduler
    levels = {"lowest_level": scheduler.lowest_level, "first_level": scheduler.first_level}
    model.inferer.scheduler = kind(schedule=scheduler.schedule, **levels)
    return model


def test_a_sample_reaches_the_schedulers_step_within_seven_frames(lidc, crops):
    with_scheduler(lidc, Noting).sample(crops)
    assert {stack[-1] for stack in lidc.inferer.scheduler.stacks} == {"sample"}
    assert max(map(len, lidc.inferer.scheduler.stacks)) <= 7


def test_a_subclass_that_changes_nothing_changes_no_mask(lidc, crops):
    expected = lidc.sample(crops)
    assert torch.equal(with_scheduler(lidc, Noting).sample(crops), expected)


def test_a_subclass_with_noise_of_its_own_runs_and_keeps_the_images_apart(lidc, crops):
    plain = lidc.sample(crops)
    masks = with_scheduler(lidc, OwnNoise).sample(crops)
    assert not torch.equal(masks, plain)
    assert torch.equal(masks, torch.cat([lidc.sample(crop[None]) for crop in crops]))


def test_the_inferers_steps_take_effect(lidc, crops):
    expected = lidc.sample(crops[:1], steps=6)
    with_scheduler(lidc, Noting).inferer.steps = 6
    assert torch.equal(lidc.sample(crops[:1]), expected)
    assert len(lidc.inferer.scheduler.stacks) == 5


def test_a_subclass_of_the_inferer_may_change_the_images(lidc, crops):
    class Blind(CategoricalDiffusionInferer):
        def __call__(self, inputs, *arguments, **options):
            return super().__call__(-torch.ones_like(inputs), *arguments, **options)

    batch = lidc.prepare(next(diffoseg.batches.each_image(crops, None)))
    assert lidc.segment_case(batch).any()
    lidc.inferer.__class__ = Blind
    assert not lidc.segment_case(batch).any()


def batch_sizes(network, images, **options):
    """Of the calls of `sample` that returned. The masks must be those of each image alone."""
    scheduler = Noting(schedule="geometric")
    inferer = CategoricalDiffusionInferer(scheduler, 4, steps=2, seed=0)
    network.candidates = lambda features: torch.ones_like(features[:, 0], dtype=bool)
    drawn, sample = [], network.sample

    def noting(features, prompt, noise):
        drawn.append(sample(features, prompt, noise))
        return drawn[-1]

    network.sample = noting
    alone = torch.cat([inferer(image[None], network, **options) for image in images])
    assert torch.equal(inferer(images, network, **options), alone)
    torch.testing.assert_close(torch.cat(drawn[3:]), torch.cat(drawn[:3]))
    assert torch.cat(drawn).std(0).max() > 0
    assert hasattr(scheduler, "stacks") == network.diffuses
    return [len(call) // 4 for call in drawn[3:]]


@pytest.mark.parametrize(
    "options",
    [
        *({"kind": kind} for kind in METHODS),
        {"kind": "fast", "latent": "local"},
        {"kind": "unet", "latent": "local", "field_rho": 0.5},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_every_method_samples_a_batch_in_one_call(options):
    network = build_network(**SIZES, num_raters=2, **options)
    disturb(network)
    for name, bias in network.named_parameters():
        if name.endswith("bias") and (bias == -3).all():  # Or it would mark nothing.
            bias.data.fill_(0.5)
    assert batch_sizes(network, IMAGES, rater=torch.tensor([0.0, 1])) == [3]


class Batched(EncoderNetwork):
    def sample(self, features, prompt, noise):
        logits = torch.einsum("bnr,br...->bn...", noise.normal(self.width), features).flatten(0, 1)
        return torch.stack([-logits, logits], 1).softmax(1)


class WithOneGenerator(EncoderNetwork):
    def sample(self, features, prompt, noise):
        latent = torch.randn(len(noise.quantiles), self.width, generator=noise.generator)
        logits = torch.einsum("nr,br...->bn...", latent, features).flatten(0, 1)
        return torch.stack([-logits, logits], 1).softmax(1)


@pytest.mark.parametrize(("method", "sizes"), [(Batched, [3]), (WithOneGenerator, [1, 1, 1])])
def test_a_users_method_is_batched_as_far_as_its_noise_allows(monkeypatch, method, sizes):
    monkeypatch.setitem(METHODS, "own", method)
    network, encoded = build_network(kind="own", num_raters=0, **SIZES), []
    network.encoder.register_forward_hook(lambda *call: encoded.append(len(call[2])))
    assert batch_sizes(network, IMAGES) == sizes
    assert encoded == [1, 1, 1, 3]
    assert network(IMAGES).shape == (3, 2, 16, 16)
