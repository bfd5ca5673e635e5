"""The default method: one pass over the image, and a small denoiser for each sample."""

from typing import Any

from diffoseg.networks.base import NetworkOptions
from diffoseg.networks.fast.local import LocalFastNetwork
from diffoseg.networks.fast.network import FastNetwork
from diffoseg.networks.methods import register_method


@register_method("fast")
class Fast(FastNetwork):
    """Makes the network that `network.latent` names."""

    def __new__(cls, options: NetworkOptions) -> Any:
        return (LocalFastNetwork if options.local else FastNetwork)(options)
