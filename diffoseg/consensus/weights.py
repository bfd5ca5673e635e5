"""Laws for the raters' weights on the simplex."""

from typing import Literal, get_args

import torch
from torch import Tensor

from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.rng import uniform

Law = Literal["subset", "single", "full", "dirichlet"]
DEFAULT_LAW: Law = "subset"
DEFAULT_ALPHA = 1.0


def check_law(law: str, alpha: float) -> None:
    if law not in get_args(Law):
        raise DiffosegError(f"{law!r} is not a consensus law.", suggest(law, get_args(Law)))
    if not 0 < alpha < float("inf"):
        raise DiffosegError(f"alpha is {alpha}.", "Give a positive Dirichlet concentration.")


def draw_weights(
    present: Tensor, *, law: Law, alpha: float = DEFAULT_ALPHA, generator: torch.Generator
) -> Tensor:
    """w >= 0 with sum_m w_m = 1, and w_m = 0 for a rater who is not present.

    `single` picks one rater. `full` weighs all alike. `subset` picks a size uniformly, then a
    subset of that size uniformly. `dirichlet` is Dirichlet(alpha).

    Args:
        present: Which raters read each case, (B, M), at least one per row.
    """
    check_law(law, alpha)
    if law == "full":
        chosen = present.float()
    elif law == "dirichlet":
        logs = _log_gamma(present.shape, alpha, generator).to(present.device)
        chosen = logs.masked_fill(~present, -torch.inf).softmax(1)
    else:
        uniforms = uniform(present.shape, generator, present.device).masked_fill(~present, 2)
        places = uniforms.argsort(1).argsort(1)
        count = present.sum(1, keepdim=True)
        last = 0 if law == "single" else uniform(count.shape, generator, count.device) * count
        chosen = ((places <= last) & present).float()
    return chosen / chosen.sum(1, keepdim=True)


def _log_gamma(shape: tuple[int, ...], alpha: float, generator: torch.Generator) -> Tensor:
    """log Gamma(alpha) = log Gamma(alpha + 1) + log(U) / alpha, which cannot underflow."""
    concentration = torch.full(shape, alpha + 1.0, device=generator.device)
    # PyTorch's public gamma sampler takes no generator.
    gamma = torch._standard_gamma(concentration, generator)
    return gamma.log() + (1 - uniform(shape, generator, generator.device)).log() / alpha
