"""A mask between several raters' masks.

Its size is the weighted mean of theirs. Between two raters, each disputed pixel changes sides once
as the weight moves. So a blend grows steadily whatever the network has learnt.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from diffoseg.named_raters.distances import box_around, class_distances, signed_distance
from diffoseg.named_raters.misses import marks


def blend_masks(masks: Sequence[Tensor], weights: Sequence[float], num_classes: int) -> Tensor:
    """(*S) masks, with positive weights that sum to 1 -> (*S)."""
    blended = np.zeros(masks[0].shape, np.uint8)
    anyone = np.logical_or.reduce([mask.numpy() > 0 for mask in masks])
    if anyone.any():
        box = box_around(anyone, [1] * anyone.ndim)
        parts = [mask.numpy()[box] for mask in masks]
        blended[box] = _foreground(parts, weights) * _classes(parts, weights, num_classes)
    return torch.from_numpy(blended)


def blend_samples(
    samples: Sequence[Tensor], weights: Sequence[float], uniforms: Tensor, num_classes: int
) -> Tensor:
    """Each rater's (N, *S) samples, drawn with the same randomness -> (N, *S).

    A sample is missed with the weight of the raters who miss it, by its own uniform number.
    Shrinking it instead would give outlines that nobody draws.
    """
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
