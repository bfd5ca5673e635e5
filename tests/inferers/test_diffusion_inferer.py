"""The public inferer, on networks that are not diffoseg's."""

import pytest
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer

from diffoseg import DiffosegError
from diffoseg.data import MultiRaterDataset
from diffoseg.diffusion import CategoricalScheduler
from diffoseg.inferers import CategoricalDiffusionInferer

SCHEDULER = CategoricalScheduler()


def exact(inputs, timesteps):
    """The whole image is marked with the probability that its pixels hold."""
    noisy, prior = inputs[:, :2], inputs[:, 2:].flatten(1)[:, 0]
    a = SCHEDULER.alpha_bar(timesteps)
    evidence = (noisy[:, 1] - noisy[:, 0]).flatten(1).sum(1) * torch.log1p(2 * a / (1 - a))
    logit = (prior.logit() + evidence).view(-1, *[1] * (inputs.ndim - 1))
    return noisy * 0 + torch.cat([0 * logit, logit], 1)


def coin(inputs, timesteps):
    return inputs[:, :2]


@pytest.mark.parametrize("shape", [(3, 3), (2, 2, 2)])
def test_an_exact_denoiser_gives_each_image_its_own_frequency(shape):
    images = torch.tensor([0.25, 0.6]).view(2, 1, *[1] * len(shape)).expand(-1, -1, *shape)
    inferer = CategoricalDiffusionInferer(SCHEDULER, num_samples=2000, seed=0)
    samples = inferer(images, exact)
    assert isinstance(inferer, Inferer)
    assert (samples.shape, samples.dtype) == ((2, 2000, *shape), torch.uint8)
    assert samples.float().flatten(1).mean(1).tolist() == pytest.approx([0.25, 0.6], abs=0.035)


def test_the_network_gets_whole_timesteps_from_the_noisiest_and_the_rater_if_there_is_one():
    seen = []

    def network(inputs, timesteps, rater):
        seen.append((timesteps.tolist(), rater.tolist()))
        return inputs[:, :2]

    inferer = CategoricalDiffusionInferer(SCHEDULER, num_samples=1, steps=5)
    inferer(torch.zeros(2, 1, 4, 4), network, torch.eye(2))
    assert seen == [([t, t], [[1, 0], [0, 1]]) for t in (249, 199, 149, 99, 49)]


def test_a_seed_ties_the_masks_to_the_image_and_none_to_the_global_state():
    images = torch.rand(3, 1, 8, 8)
    seeded = CategoricalDiffusionInferer(SCHEDULER, 2, 2, seed=1)
    assert torch.equal(seeded(images, coin)[2], seeded(images[2:], coin)[0])
    free = CategoricalDiffusionInferer(SCHEDULER, 2, 2)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        first, second = free(images, coin), free(images, coin)
        torch.manual_seed(0)
        assert torch.equal(free(images, coin), first)
    assert not torch.equal(first, second)


def test_a_network_is_run_for_evaluation_and_left_in_the_modes_that_it_had():
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.frozen = torch.nn.BatchNorm2d(2), torch.nn.Dropout().eval()

        def forward(self, inputs, timesteps):
            return self.norm(inputs[:, :2])

    network = Network()
    CategoricalDiffusionInferer(SCHEDULER, 2, 2)(torch.zeros(1, 1, 4, 4), network)
    assert network.norm.num_batches_tracked == 0
    assert (network.training, network.norm.training, network.frozen.training) == (True, True, False)


def test_masks_keep_the_place_of_their_images():
    affine = torch.diag(torch.tensor([2.0, 3.0, 1.0, 1.0])).double()
    image = MetaTensor(torch.zeros(1, 4, 4), affine)
    samples = CategoricalDiffusionInferer(SCHEDULER, 2, 2)(image[None], coin)
    assert torch.equal(samples[0].affine, affine)


def test_a_network_of_the_wrong_shape_is_told_what_was_expected():
    with pytest.raises(DiffosegError, match=r"returned \(2, 1, 4, 4\), but \(2, 2, 4, 4\)"):
        CategoricalDiffusionInferer(SCHEDULER, 2)(torch.zeros(1, 1, 4, 4), lambda x, t: x[:, :1])


@pytest.mark.parametrize("representative", [False, True])
def test_a_models_parts_give_the_models_masks(trained, phantoms, representative):
    item = MultiRaterDataset(phantoms, split="test")[0]
    inputs = trained.preprocessing({"image": item["image"]})["image"][None]
    inferer = trained.inferer.replace(num_samples=4, seed=3, representative=representative)
    expected = trained.sample(item["image"][None], 4, seed=3, representative=representative)
    assert expected.any()
    assert torch.equal(inferer(inputs, trained.network), expected)
