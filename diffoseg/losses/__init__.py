"""Training losses."""

from diffoseg.losses.diffusion import CategoricalDiffusionLoss

__all__ = ["CategoricalDiffusionLoss"]
