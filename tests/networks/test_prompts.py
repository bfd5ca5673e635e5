import pytest
import torch

from diffoseg import DiffosegError
from diffoseg.networks import ExpertPromptBlock
from diffoseg.utils.rng import global_seed
from tests.networks.test_networks import network


@pytest.mark.parametrize("shape", [(8, 8), (5, 7), (1, 1), (3, 4, 5)])
def test_the_block_starts_as_the_identity_and_learns_to_tell_raters_apart(shape):
    with global_seed(0, device=torch.device("cpu")):
        block, features = ExpertPromptBlock(len(shape), 3, num_raters=2), torch.randn(1, 3, *shape)
    features, raters = features.expand(3, -1, *shape), torch.tensor([[1, 0], [0, 1], [0, 0]])
    assert torch.equal(block(features, raters), features)
    wanted = features * torch.tensor([2, 0, 1]).view(3, 1, *[1] * len(shape))
    optimiser = torch.optim.Adam(block.parameters(), 0.01)
    for _ in range(80):
        optimiser.zero_grad()
        (block(features, raters) - wanted).square().mean().backward()
        optimiser.step()
    torch.testing.assert_close(block(features, raters), wanted, atol=0.15, rtol=0)
    assert torch.equal(block(features, raters)[2], features[2])


def test_a_raters_number_is_not_taken_for_weights():
    with pytest.raises(DiffosegError, match=r"\(2, 4\), one-hot"):
        ExpertPromptBlock(2, 8, num_raters=4)(torch.zeros(2, 8, 4, 4), torch.tensor([1, 3]))


@pytest.mark.parametrize("kind", ["fast", "paper"])
def test_both_diffusion_networks_are_built_on_it(kind):
    assert isinstance(network(kind, raters=2).prompt_block, ExpertPromptBlock)
