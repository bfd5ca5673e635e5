"""MONAI dictionary transforms."""

from diffoseg.transforms.consensus import RandConsensusd
from diffoseg.transforms.loading import LoadCased

__all__ = ["LoadCased", "RandConsensusd"]
