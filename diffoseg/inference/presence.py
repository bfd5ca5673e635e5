"""Whether there is a lesion at the centre of a crop at all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffoseg.inferers.tiling import centre_view
from diffoseg.inferers.windows import encode_planes
from diffoseg.networks.base import MultiRaterNetwork


@torch.no_grad()
def encode_middles(
    network: MultiRaterNetwork, planes: Tensor, patch: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The middles of (B, C, *S) inputs, where sampling looks first too, and their features."""
    return encode_planes(network, planes[:, :, *centre_view(planes.shape[2:], patch)], patch)


@torch.no_grad()
def presence_probabilities(
    network: MultiRaterNetwork, inputs: Tensor, features: Tensor
) -> list[float]:
    """The presence classifier's answer for each of the middles that `encode_middles` gave.

    Samples cannot tell this: their network has met hardly a crop that nobody marked.
    """
    return network.presence_logit(features, inputs).sigmoid().tolist()
