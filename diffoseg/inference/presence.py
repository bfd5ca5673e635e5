"""Whether there is a lesion at the centre of a crop at all."""

import torch
from torch import Tensor

from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import derived
from diffoseg.inferers.diffusion import encode_box
from diffoseg.inferers.tiling import centre_view
from diffoseg.networks.base import MultiRaterNetwork


@torch.no_grad()
def presence_probability(network: MultiRaterNetwork, spec: ModelSpec, image: Tensor) -> Tensor:
    """A normalised image (C, *S) -> one chance, or one for each slice if a 2-D model gets a volume.

    Samples cannot tell this: their network has met hardly a crop that nobody marked.
    """
    working = image.shape[-spec.dims :]
    view = centre_view(working, derived(spec.config.train.patch_size))
    logits = []
    for plane in image.reshape(len(image), -1, *working).unbind(1):
        inputs, features = encode_box(network, spec, plane, view)
        logits.append(network.spot(features, inputs))
    return torch.cat(logits).sigmoid().cpu().view(image.shape[1 : -spec.dims])
