"""The moving average of the weights, which is what a run keeps."""

import copy

import torch

from diffoseg.networks.base import MultiRaterNetwork


class MovingAverage:
    """average <- d * average + (1 - d) * weights, with d = min(decay, (1 + t) / (10 + t)).

    The second term averages over about the last tenth of the run so far. With `decay` alone, a
    short run would keep mostly its random starting weights.
    """

    def __init__(self, network: MultiRaterNetwork, decay: float) -> None:
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
        self._decay = decay
        self._own, self._followed = (
            [tensor for tensor in net.state_dict().values() if tensor.is_floating_point()]
            for net in (self.network, network)
        )

    def update(self, iteration: int) -> None:
        decay = min(self._decay, (1 + iteration) / (10 + iteration))
        torch._foreach_lerp_(self._own, self._followed, 1 - decay)
