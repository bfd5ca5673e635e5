from itertools import combinations

import pytest
import torch

from diffoseg.diffusion.process import one_hot
from diffoseg.networks import build_network
from diffoseg.networks.fast.mixture import Mixture
from diffoseg.networks.foreground import pixel_weight
from diffoseg.utils.rng import global_seed, seeded


def network(kind, *, dims=2, classes=2, raters=0, disturbed=False, **settings):
    built = build_network(
        kind=kind,
        spatial_dims=dims,
        in_channels=1,
        num_classes=classes,
        num_raters=raters,
        width=8,
        readings=6,
        **settings,
    ).eval()
    if disturbed:
        disturb(built)
    return built


def disturb(module):
    """Layers that start at zero would hide most faults."""
    generator = seeded(0)
    for parameter in module.parameters():
        if not parameter.any():
            parameter.data.normal_(std=0.1, generator=generator)


@torch.no_grad()
def logits(net, prompt=None, *, dims=2, classes=2):
    generator = seeded(1)
    image = torch.randn(2, 1, *[16] * dims, generator=generator)
    x_a = one_hot(torch.randint(classes, (2, *[16] * dims), generator=generator), classes)
    samples = 1 if net.options.kind == "paper" else torch.tensor([[0.9]])
    denoise = net.denoiser(net.encode(image), prompt, samples)
    return denoise(x_a, torch.tensor([0.1, 0.7]))


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_the_paper_network_has_the_released_models_sizes():
    assert count(network("paper")) == 5_699_138
    assert count(network("paper", raters=4)) == pytest.approx(13_134_284, rel=0.02)


@pytest.mark.parametrize("kind", ["fast", "paper"])
@pytest.mark.parametrize(("dims", "classes", "raters"), [(2, 2, 1), (3, 3, 7)])
def test_a_new_prompt_block_changes_nothing_and_a_trained_one_only_its_raters(
    kind, dims, classes, raters
):
    shape = {"dims": dims, "classes": classes}
    net = network(kind, disturbed=True, **shape)
    panel = logits(net, **shape)
    assert panel.shape == (2, classes, *[16] * dims)
    first_only = torch.zeros(2, raters)
    first_only[0, -1] = 1
    net.add_prompts(raters)
    torch.testing.assert_close(logits(net, first_only, **shape), panel)
    disturb(net.prompt_block)
    prompted = logits(net, first_only, **shape)
    assert not torch.allclose(prompted[0], panel[0])
    torch.testing.assert_close(prompted[1], panel[1])
    assert torch.equal(logits(net, **shape), panel)


@pytest.mark.parametrize("kind", ["fast", "paper"])
def test_each_way_of_conditioning_tells_the_raters_apart_in_its_own_way(kind):
    answers = []
    for way in ("one-hot", "block", "both"):
        net = network(kind, disturbed=True, conditioning=way)
        with global_seed(0, device=torch.device("cpu")):
            net.add_prompts(2)
        disturb(net.prompt_block)
        answers += [logits(net, torch.eye(2)), logits(net, torch.eye(2).flip(0))]
    assert not any(torch.allclose(*pair) for pair in combinations(answers, 2))


@torch.no_grad()
def test_exactly_the_samples_that_skip_denoising_would_have_been_empty():
    net, prompt = network("fast", raters=2, disturbed=True), torch.tensor([[0.0, 1.0]])
    features = net.encode(torch.randn(1, 1, 16, 16, generator=seeded(3)))
    quantile = net.empty_probability(features, prompt) + torch.tensor([[-1e-4, 1e-4]])
    blank = torch.zeros(2, 2, 16, 16)
    below, above = net.denoiser(features, prompt, quantile)(blank, torch.zeros(2)).softmax(1)[:, 1]
    assert below.max() == 0 < above.min()


def test_building_leaves_the_global_random_state_alone():
    before = torch.get_rng_state()
    network("fast", raters=2)
    assert torch.equal(before, torch.get_rng_state())


def mixture(areas, weights):
    masks = torch.stack([torch.arange(8) < area for area in areas]).float()
    logits = (10 * masks - 5).view(1, len(areas), 1, 8)
    return Mixture(logits.mean(1), logits, torch.tensor([weights]).log())


def test_quantiles_give_each_component_its_weight_from_the_smallest_to_the_largest():
    chosen = mixture([6, 2, 4], [0.1, 0.2, 0.3, 0.4]).at((torch.arange(10) + 0.5) / 10)
    assert chosen[0].tolist() == [0, 2, 2, 2, 3, 3, 3, 3, 1, 1]


def test_a_target_teaches_the_component_that_it_fits_and_an_empty_one_the_empty_component():
    targets = torch.stack([torch.arange(8) < area for area in (0, 1, 7)]).float()
    assigned = mixture([6, 2, 4], [0.25] * 4).assign(targets.view(1, 3, 1, 8))
    torch.testing.assert_close(assigned[0], torch.eye(4)[[0, 2, 1]], atol=1e-4, rtol=0)


@pytest.mark.parametrize("classes", [2, 4])
def test_the_mixtures_loss_equals_a_plain_loop_of_cross_entropies(classes):
    generator = seeded(2)
    x_0 = torch.randint(classes, (3, 8), generator=generator)
    x_0[0] = 0
    vote = one_hot(x_0[1:], classes).mean(0)
    found = Mixture(
        torch.randn(1, classes - 1, 8, generator=generator),
        torch.randn(1, 5, classes - 1, 8, generator=generator),
        torch.randn(1, 6, generator=generator).log_softmax(1),
    )
    targets = one_hot(x_0, classes)[None, :, 1:]
    assigned = found.assign(targets)

    def entropy(logits, target):
        full = torch.cat([torch.zeros(1, 8), logits])[None]
        return torch.nn.functional.cross_entropy(full, target[None], reduction="sum")

    own = sum(
        assigned[0, t, 1 + j] * entropy(found.logits[0, j], x_0[t]) / 2
        for t in range(3)
        for j in range(5)
    )
    expected = pixel_weight(found.vote_logits)[0] * (entropy(found.vote_logits[0], vote) + own / 2)
    expected -= (assigned[0] @ found.log_weights[0]).mean()
    torch.testing.assert_close(found.loss(targets, assigned, vote[None]), expected)
