"""The Stage I target: weights over raters, their soft mixture, and a hard mask drawn from it."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from diffoseg.diffusion.process import most_likely, one_hot
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.labels import MISSING
from diffoseg.utils.rng import uniform

Law = Literal["subset", "single", "full", "dirichlet"]
DEFAULT_LAW: Law = "subset"
DEFAULT_ALPHA = 1.0
Hardening = Literal["shared", "per-pixel", "truncated"]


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
        concentration = torch.full(present.shape, alpha + 1.0, device=generator.device)
        # PyTorch's public gamma sampler takes no generator.
        gamma = torch._standard_gamma(concentration, generator)
        # log Gamma(alpha) = log Gamma(alpha + 1) + log(U) / alpha, which cannot underflow.
        logs = gamma.log() + (1 - uniform(present.shape, generator, generator.device)).log() / alpha
        chosen = logs.to(present.device).masked_fill(~present, -torch.inf).softmax(1)
    else:
        uniforms = uniform(present.shape, generator, present.device).masked_fill(~present, 2)
        places = uniforms.argsort(1).argsort(1)
        count = present.sum(1, keepdim=True)
        last = 0 if law == "single" else uniform(count.shape, generator, count.device) * count
        chosen = ((places <= last) & present).float()
    return chosen / chosen.sum(1, keepdim=True)


def consensus_target(raters: Any, weights: Any, num_classes: int = 2) -> Tensor:
    """z = sum_m w_m * onehot(y_m), with `weights` normalised to the simplex.

    Args:
        raters: Integer labels, (B, M, *S). A mask filled with -1 is a rater who did not read
            the case, and gets no weight.
        weights: (B, M), not negative, and not all zero in any row.

    Returns:
        Class probabilities, (B, K, *S).

    Example:
        >>> diffoseg.consensus_target([[[1, 1], [1, 0]]], weights=[[3, 1]])[0, 1]
        tensor([1.0000, 0.7500])
    """
    raters = torch.as_tensor(raters)
    weights = torch.as_tensor(weights).cpu().double()
    if raters.ndim < 3 or weights.shape != raters.shape[:2]:
        raise DiffosegError(
            f"raters is {tuple(raters.shape)} and weights is {tuple(weights.shape)}.",
            "Pass masks as (batch, raters, *spatial) and weights as (batch, raters).",
        )
    if not weights.isfinite().all() or (weights < 0).any():
        raise DiffosegError("a weight is negative or not finite.", "Pass weights of 0 or more.")
    classes = checked_classes(raters, num_classes)
    weights = weights * present_raters(classes).cpu()
    if (weights.sum(1) == 0).any():
        raise DiffosegError(
            "a case has all-zero weights on the raters who read it.",
            "Give at least one of its raters a positive weight.",
        )
    weights = weights / weights.amax(1, keepdim=True)
    simplex = (weights / weights.sum(1, keepdim=True)).float().to(classes.device)
    return mix_masks(classes, simplex, num_classes)


def checked_classes(raters: Tensor, num_classes: int) -> Tensor:
    """(B, M, *S) masks as integers, each either within the classes or wholly MISSING."""
    classes = raters.long()
    per_mask = classes.flatten(2)
    valid = ((per_mask >= 0) & (per_mask < num_classes)).all(2) | (per_mask == MISSING).all(2)
    if not valid.all() or (raters.is_floating_point() and (classes != raters).any()):
        raise DiffosegError(
            f"the masks hold values other than the whole numbers 0 to {num_classes - 1}.",
            "Pass integer labels, and set num_classes to their count, background included.",
        )
    return classes


def present_raters(raters: Tensor) -> Tensor:
    """(B, M, *S) -> (B, M): which raters read each case."""
    return raters.flatten(2)[:, :, 0] != MISSING


def mix_masks(raters: Tensor, weights: Tensor, num_classes: int) -> Tensor:
    """`consensus_target` for weights already on the simplex, with no checks to wait for.

    T rows of weights per case, (B * T, M), give T targets per case, (B * T, K, *S).
    """
    masks = one_hot(raters.flatten(0, 1), num_classes).reshape(*raters.shape[:2], -1)
    mixed = weights.view(len(raters), -1, weights.shape[1]) @ masks
    return mixed.view(-1, num_classes, *raters.shape[2:])


def draw_mask(
    target: Tensor, *, generator: torch.Generator, hardening: Hardening = "shared"
) -> Tensor:
    """x_0 = argmax_k (log z_k + g_k), with one Gumbel number per class for the whole image.

    Each pixel has exactly the probabilities z, and neighbours agree, where a draw per pixel
    would give speckle. (B, K, *S) -> (B, *S).

    The other ways of `hardening` are there to be compared with. `truncated` casts z to integers,
    as the paper's code does, which keeps only what every weighted rater marked.
    """
    if hardening == "truncated":
        most, label = target.max(1)
        return label * (most > 1 - 1e-5)
    shape = (*target.shape[:2], *[1] * (target.ndim - 2))
    if hardening == "per-pixel":
        shape = tuple(target.shape)
    # exp(g) = 1 / E for an exponential E, so no logarithm of z is needed.
    exponential = -uniform(shape, generator, target.device).clamp_min(1e-12).log()
    return most_likely(target / exponential).long()
