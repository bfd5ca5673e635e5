"""The `fast` and `paper` networks, behind the interface in `base`."""

from diffoseg.networks.methods import build_network

__all__ = ["build_network"]
