import numpy as np
import pytest
import torch
from torch.distributions import MultivariateNormal, kl_divergence

import diffoseg
from diffoseg import DiffosegError, metrics
from diffoseg.data.phantoms import make_phantom
from diffoseg.diffusion.process import one_hot
from diffoseg.networks import build_network
from diffoseg.networks.base import Targets
from diffoseg.networks.baselines.d_persona import bound_loss
from diffoseg.networks.baselines.pionono import standard_kl
from diffoseg.networks.baselines.ssn import RANK, log_likelihood
from diffoseg.networks.foreground import with_background
from diffoseg.utils.rng import seeded
from tests.diffusion.test_noise import noise_at
from tests.networks.test_networks import network

RIVALS = ["ssn", "phiseg", "d-persona", "pionono", "cm-pixel"]


def noise(count):
    return noise_at(torch.rand(count, generator=seeded(0)))


@pytest.mark.parametrize("preset", RIVALS)
def test_a_rival_learns_the_panel_and_its_raters_and_reloads(phantoms, tmp_path, preset):
    settings = {"train.batch_size": 8, "network.width": 8}
    # PHiSeg's latent maps take up most of what tells raters apart, so its prompts learn slowly.
    settings |= {"train.stage2_share": 0.5} if preset == "phiseg" else {}
    model = diffoseg.train(phantoms, tmp_path, preset=preset, iterations=250, overrides=settings)
    cases = [make_phantom(index, seed=9, shape=(32, 32)) for index in range(12)]
    images = np.stack([case.image for case in cases])
    raters = np.stack([case.stack(model.raters, model.labels) for case in cases])
    majority = raters.mean(1, keepdims=True) >= 0.5
    samples = model.sample(images)
    assert metrics.ged(samples, raters).mean() < metrics.ged(majority, raters).mean()
    assert model.segment(images, "generous").sum() > 1.3 * model.segment(images, "tight").sum()
    assert torch.equal(diffoseg.load(tmp_path).sample(images), samples)
    batch = torch.randn(3, model.network.options.in_channels, 24, 40)
    torch.testing.assert_close(torch.jit.script(model.network)(batch), model.network(batch))


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("volumes")
    return diffoseg.data.write_phantoms(folder, cases=3, shape=(8, 8, 8), num_classes=3)


@pytest.mark.parametrize("preset", RIVALS)
def test_a_rival_takes_volumes_with_several_classes(volumes, tmp_path, preset):
    settings = {"input.spatial_dims": 3, "network.width": 4, "train.batch_size": 2}
    model = diffoseg.train(volumes, tmp_path, preset=preset, iterations=2, overrides=settings)
    image = make_phantom(0, shape=(8, 8, 8), num_classes=3).image[None]
    for rater in (None, "tight"):
        assert model.sample(image, 3, rater=rater, representative=True).shape == (1, 3, 8, 8, 8)


def test_a_method_without_a_loss_weight_refuses_one():
    sizes = {"spatial_dims": 2, "in_channels": 1, "num_classes": 2, "num_raters": 0, "readings": 2}
    assert build_network(kind="ssn", width=4, loss_weight=0, **sizes).options.loss_weight == 0
    with pytest.raises(DiffosegError, match="no setting loss_weight"):
        build_network(kind="unet", width=4, loss_weight=1, **sizes)


def test_ssns_likelihood_is_the_mean_over_draws_of_the_product_over_pixels():
    logits = torch.randn(1, 4, 2, 2, 3, generator=seeded(0))
    labels = torch.randint(3, (1, 2, 3), generator=seeded(1))
    each = with_background(logits[0]).softmax(1).gather(1, labels.expand(4, 1, 2, 3))
    found = log_likelihood(logits, one_hot(labels, 3)[None, :, 1:])
    torch.testing.assert_close(found[0, 0], each.flatten(1).prod(1).mean().log())


@torch.no_grad()
def test_ssns_logits_have_a_low_rank_plus_diagonal_covariance():
    net, features = network("ssn"), torch.randn(1, 8, 4, 4, generator=seeded(2)) / 2
    drawn = net.sample(features, None, noise(20_000)).log().diff(dim=1).flatten(1)
    factor = net.factor(features).view(RANK, -1)
    expected = factor.T @ factor + (2 * net.log_deviation(features)).exp().flatten().diag()
    torch.testing.assert_close(drawn.T.cov(), expected, atol=0.05 * expected.max(), rtol=0)


@torch.no_grad()
def test_phiseg_has_a_latent_map_at_three_resolutions_and_each_moves_the_mask():
    net, shapes = network("phiseg", disturbed=True), []
    features = torch.randn(1, 8, 32, 32, generator=seeded(3))

    def logits(moved):
        def draw(like):
            shapes.append(like.shape[-1])
            return torch.full_like(like, like.shape[-1] == moved)

        return net._descend(features, 1, draw)[0]

    still = logits(None)
    assert shapes == [4, 8, 16]
    for level, side in enumerate((4, 8, 16)):
        same = [torch.equal(a, b) for a, b in zip(still, logits(side), strict=True)]
        assert same == [earlier < level for earlier in range(3)]


def test_d_personas_bound_loss_sees_only_the_intersection_and_the_union():
    def loss(*samples):
        raters = torch.tensor([[[1.0, 0.5, 0.5, 0]]]).repeat_interleave(100, 2)
        return bound_loss(torch.tensor(samples).repeat_interleave(100, 1)[None, :, None], raters)

    assert loss([1.0, 1, 0, 0], [1, 0, 1, 0]) == loss([1.0, 0, 0, 0], [1, 1, 1, 0]) == 0
    assert loss([1.0, 1, 0, 0], [1, 1, 0, 0]) == pytest.approx(1 / 3 + 1 / 5, abs=0.01)


def test_piononos_divergence_is_pytorchs():
    mean, raw = torch.randn(3, 8, generator=seeded(4)), torch.randn(3, 8, 8, generator=seeded(5))
    factor = raw.tril(-1) + raw.diagonal(dim1=1, dim2=2).exp().diag_embed()
    prior = MultivariateNormal(torch.zeros(8), torch.eye(8))
    expected = kl_divergence(MultivariateNormal(mean, scale_tril=factor), prior)
    torch.testing.assert_close(standard_kl(mean, factor), expected)


@pytest.mark.parametrize("settings", [{"loss_weight": 0}, {}], ids=["no penalty", "default"])
def test_cm_pixel_recovers_known_confusion_matrices_up_to_the_traces_penalty(settings):
    # By rater, drawn class and true class.
    known = torch.tensor([[[0.95, 0.3], [0.05, 0.7]], [[0.8, 0.05], [0.2, 0.95]]])
    truth = (torch.arange(16) >= 8).long().expand(2, 16, 16)
    features = 2 * one_hot(truth, 2).repeat(1, 4, 1, 1)
    mean = known[:, :, truth[0]]
    targets = Targets(truth[:, None], mean, mean, torch.zeros(2), torch.eye(2))
    net = network("cm-pixel", raters=2, **settings)
    # The truth is known, and only the matrices learn.
    net.truth.weight.data.zero_()[0, :2, 0, 0] = torch.tensor([-10, 10])
    optimiser = torch.optim.Adam(net.prompt_block.parameters(), 0.01)
    for _ in range(200):
        optimiser.zero_grad()
        net.training_output(features, targets, 1).loss.backward()
        optimiser.step()
    found = net.prompt_block(features, torch.eye(2)).exp()[..., 8, :]
    # A rater who agrees with probability p gets the a that minimises
    # w * a - p * log(a) - (1 - p) * log(1 - a). That is p itself where w is 0.
    w = settings.get("loss_weight", 0.1)
    for label, column in enumerate((3, 12)):
        p = known[:, label, label]
        expected = 2 * p / (1 + w + ((1 + w) ** 2 - 4 * w * p).sqrt())
        torch.testing.assert_close(found[:, label, label, column], expected, atol=0.003, rtol=0)
