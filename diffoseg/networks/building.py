"""Making a network from plain values, as bundle configs do."""

import torch

from diffoseg.errors import DiffosegError, suggest
from diffoseg.networks.base import DiffusionNetwork
from diffoseg.networks.fast import FastNetwork
from diffoseg.networks.paper import PaperNetwork

KINDS: dict[str, type[DiffusionNetwork]] = {"fast": FastNetwork, "paper": PaperNetwork}


def build_network(
    *,
    kind: str,
    spatial_dims: int,
    in_channels: int,
    num_classes: int,
    num_raters: int,
    width: int,
    readings: int,
    seed: int = 0,
) -> DiffusionNetwork:
    """An untrained network. With `num_raters` of 0 it has no prompt block.

    `width` and `readings` size the fast network. The paper's sizes are fixed.
    """
    if kind not in KINDS:
        raise DiffosegError(f"{kind!r} is not a kind of network.", suggest(kind, KINDS))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network: DiffusionNetwork
        if kind == "paper":
            network = PaperNetwork(spatial_dims, in_channels, num_classes)
        else:
            network = FastNetwork(
                spatial_dims, in_channels, num_classes, width=width, readings=readings
            )
        if num_raters:
            network.add_prompts(num_raters)
    return network
