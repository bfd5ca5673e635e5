"""From a network and an image to masks."""

from diffoseg.inferers.diffusion import CategoricalDiffusionInferer

__all__ = ["CategoricalDiffusionInferer"]
