"""The raters that a user asks for by name, and blends: masks between several raters' masks.

A blend's size is the weighted mean of theirs. Between two raters, each disputed pixel changes sides
once as the weight moves. So a blend grows steadily whatever the network has learnt.
"""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diffoseg.named_raters.correction import box_around, class_distances, signed_distance
from diffoseg.named_raters.rater import marks
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.rng import seeded

# None for the panel, a name, or weights by name.
Rater = str | Mapping[str, float] | None

_GOLDEN = (5**0.5 - 1) / 2


def rater_weights(rater: Rater, names: Sequence[str], model: Path) -> Tensor | None:
    """Weights on the `names` of a model's raters that sum to 1, or None for the panel."""
    if rater is None:
        return None
    if not names:
        raise DiffosegError(
            "this model has Stage I only, so it cannot draw as one rater.",
            "Leave the rater out, or run `diffoseg train` on it with --stage 2.",
            model,
        )
    blend = rater if isinstance(rater, Mapping) else {rater: 1.0}
    for name in blend:
        if name not in names:
            raise DiffosegError(
                f"the model has no rater {name!r}.", suggest(str(name), names), model
            )
    weights = [blend.get(name, 0.0) for name in names]
    if not all(isinstance(w, Real) and 0 <= w < math.inf for w in weights) or not any(weights):
        raise DiffosegError(
            f"{dict(blend)} is not a blend.", "Give weights of 0 or more, not all of them 0."
        )
    scaled = torch.tensor([float(weight / max(weights)) for weight in weights])
    return scaled / scaled.sum()


def raters_by_name(
    wanted: Rater | Sequence[Rater], names: Sequence[str], model: Path
) -> dict[str, Rater]:
    """What a command line asks for, by a name for each. It may say "all", or "a=0.3,b=0.7"."""
    several = wanted if isinstance(wanted, Sequence) and not isinstance(wanted, str) else [wanted]
    named: dict[str, Rater] = {}
    for rater in several:
        if rater == "all" and names and "all" not in names:
            named |= {name: name for name in names}
        elif rater is not None:
            if isinstance(rater, str) and "=" in rater and rater not in names:
                rater = _parse_blend(rater)
            elif isinstance(rater, str) and "," in rater and rater not in names:
                raise DiffosegError(
                    f"the model has no rater {rater!r}.", "For several raters, repeat --rater."
                )
            rater_weights(rater, names, model)
            blend = rater.items() if isinstance(rater, Mapping) else ()
            named[",".join(f"{name}={weight:g}" for name, weight in blend) or str(rater)] = rater
    return named


def _parse_blend(text: str) -> dict[str, float]:
    try:
        pairs = [part.rsplit("=", 1) for part in text.split(",")]
        blend = {name.strip(): float(weight) for name, weight in pairs}
    except ValueError:
        blend = {}
    if len(blend) != len(text.split(",")):
        raise DiffosegError(
            f"{text!r} is not a blend.",
            "Name each rater once, as in a=0.3,b=0.7. Names with commas blend only in Python.",
        )
    return blend


def blend_masks(masks: Sequence[Tensor], weights: Sequence[float], num_classes: int) -> Tensor:
    """(*S) masks, with positive weights that sum to 1 -> (*S)."""
    if len(masks) == 1:
        return masks[0]
    blended = np.zeros(masks[0].shape, np.uint8)
    anyone = np.logical_or.reduce([mask.numpy() > 0 for mask in masks])
    if anyone.any():
        box = box_around(anyone, [1] * anyone.ndim)
        parts = [mask.numpy()[box] for mask in masks]
        blended[box] = _foreground(parts, weights) * _classes(parts, weights, num_classes)
    return torch.from_numpy(blended)


def blend_samples(
    samples: Sequence[Tensor],
    weights: Sequence[float],
    num_classes: int,
    key: object,
    *,
    stratified: bool,
) -> Tensor:
    """Each rater's (N, *S) samples, drawn with the same randomness -> (N, *S).

    A sample is missed with the weight of the raters who miss it, by its own uniform number.
    Shrinking it instead would give outlines that nobody draws.
    """
    if len(samples) == 1:
        return samples[0]
    if stratified:
        uniforms = (0.5 + _GOLDEN * torch.arange(len(samples[0]))) % 1
    else:
        uniforms = torch.rand(len(samples[0]), generator=seeded(key, "blend"))
    blended = torch.from_numpy(np.zeros(samples[0].shape, np.uint8))
    marking = torch.stack([marks(own) for own in samples], 1).numpy() * np.array(weights)
    for index, (shares, uniform_draw) in enumerate(zip(marking, uniforms, strict=True)):
        if shares.all() or uniform_draw < shares.sum():
            masks = [samples[rater][index] for rater in np.flatnonzero(shares).tolist()]
            blended[index] = blend_masks(
                masks, list(shares[shares > 0] / shares.sum()), num_classes
            )
    return blended


def _foreground(masks: list[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    """The pixels with the most depth inside the masks for their distance outside them."""
    inside, total, size = np.zeros(masks[0].shape), np.zeros(masks[0].shape), 0.0
    for mask, weight in zip(masks, weights, strict=True):
        distance = np.nan_to_num(signed_distance(mask > 0), posinf=1, neginf=-1).astype(float)
        inside += weight * distance.clip(min=0)
        total += weight * np.abs(distance)
        size += weight * np.count_nonzero(mask)
    # Rounded, so that pixels which tie keep one order at every weight.
    order = np.argsort(-(inside / total).astype(np.float32), axis=None, kind="stable")
    chosen = np.zeros(masks[0].shape, bool)
    chosen.flat[order[: round(size)]] = True
    return chosen


def _classes(
    masks: list[np.ndarray], weights: Sequence[float], num_classes: int
) -> np.ndarray | int:
    """The class that each pixel would have as foreground."""
    if num_classes == 2:
        return 1
    limit = float(np.linalg.norm(masks[0].shape))
    mixed = np.zeros((num_classes - 1, *masks[0].shape))
    for mask, weight in zip(masks, weights, strict=True):
        mixed += weight * class_distances(mask, num_classes, limit)[1:]
    return 1 + mixed.argmax(0)
