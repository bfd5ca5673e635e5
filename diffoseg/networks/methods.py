"""Making a network from plain values, as bundle configs do."""

import torch

from diffoseg.networks.base import MultiRaterNetwork, PromptOptions
from diffoseg.networks.baselines.prob_unet import ProbabilisticUNet
from diffoseg.networks.baselines.unet import LevelSetUNet
from diffoseg.networks.fast import FastNetwork
from diffoseg.networks.paper import PaperNetwork
from diffoseg.utils.errors import DiffosegError, suggest

KINDS: dict[str, type[MultiRaterNetwork]] = {
    "fast": FastNetwork,
    "paper": PaperNetwork,
    "unet": LevelSetUNet,
    "prob-unet": ProbabilisticUNet,
}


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
    spotter: bool = False,
    conditioning: str = "auto",
    given: bool = False,
) -> MultiRaterNetwork:
    """An untrained network. With `num_raters` of 0 it has no prompt block.

    The other arguments are the `network.` and `prompts.` settings of the same names.
    """
    if kind not in KINDS:
        raise DiffosegError(f"{kind!r} is not a kind of network.", suggest(kind, KINDS))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network: MultiRaterNetwork
        sizes = (spatial_dims, in_channels, num_classes)
        if kind == "paper":
            network = PaperNetwork(*sizes)
        elif kind == "fast":
            network = FastNetwork(*sizes, width=width, readings=readings, spotter=spotter)
        else:
            network = KINDS[kind](*sizes, width=width)
        if num_raters:
            network.add_prompts(num_raters, PromptOptions(conditioning, given))
    return network
