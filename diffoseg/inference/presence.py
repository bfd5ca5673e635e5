"""Whether there is a lesion at the centre of a crop at all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffoseg.inferers.tiling import centre_view
from diffoseg.inferers.windows import encode_planes
from diffoseg.networks.base import MultiRaterNetwork


@torch.no_grad()
def presence_probabilities(
    network: MultiRaterNetwork, planes: Tensor, patch: Sequence[int]
) -> list[float]:
    """The presence classifier's answer for each of (B, C, *S) inputs.

    Samples cannot tell this: their network has met hardly a crop that nobody marked.
    """
    middles = planes[:, :, *centre_view(planes.shape[2:], patch)]
    inputs, features = encode_planes(network, middles, patch)
    return network.presence_logit(features, inputs).sigmoid().tolist()
