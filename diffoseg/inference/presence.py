"""Whether there is a lesion at the centre of a crop at all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffoseg.inferers.tiling import centre_view
from diffoseg.inferers.windows import encode_box
from diffoseg.networks.base import MultiRaterNetwork


@torch.no_grad()
def presence_probability(network: MultiRaterNetwork, plane: Tensor, patch: Sequence[int]) -> float:
    """The presence classifier's answer for one (C, *S) input.

    Samples cannot tell this: their network has met hardly a crop that nobody marked.
    """
    inputs, features = encode_box(network, plane, centre_view(plane.shape[1:], patch), patch)
    return float(network.presence_logit(features, inputs).sigmoid())
