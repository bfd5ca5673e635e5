"""Categorical diffusion. A noise level is `alpha_bar`, the fraction of the signal that is kept."""

from diffoseg.diffusion.scheduler import CategoricalScheduler

__all__ = ["CategoricalScheduler"]
