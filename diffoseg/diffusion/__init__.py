"""Categorical diffusion. A noise level is `alpha_bar`, the share of signal kept."""
