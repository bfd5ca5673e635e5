"""Cutting a training batch out of the stored cases."""

import numpy as np
import torch
from torch import Tensor

from diffoseg.config import derived
from diffoseg.inference.description import Description
from diffoseg.inference.grids import network_input, pad_to
from diffoseg.training.store import CaseStore

# The other patches fall anywhere, and teach the network what is not a lesion.
_SHARE_ON_LESION = 0.7
_SHARE_ON_CENTRE = 0.9


def cut_batch(
    store: CaseStore, description: Description, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Network inputs (B, C, *patch) and raters' classes (B, M, *patch)."""
    indices = rng.integers(len(store), size=derived(description.config.train.batch_size))
    inputs, raters = zip(*(_cut(store, int(i), description, rng) for i in indices), strict=True)
    return torch.stack(inputs), torch.stack(raters)


def _cut(
    store: CaseStore, index: int, description: Description, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    image, raters = store[index]
    patch = np.array(derived(description.config.train.patch_size))
    shape, points = np.array(image.shape[1:]), store.points[index]
    centre = rng.integers(shape)
    if description.config.input.position == "centre":
        if rng.random() < _SHARE_ON_CENTRE:
            centre[-2:] = shape[-2:] // 2 + rng.integers(-patch[-2:] // 8, patch[-2:] // 8 + 1)
    elif len(points) and rng.random() < _SHARE_ON_LESION:
        centre = points[rng.integers(len(points))].copy()
        centre[-len(patch) :] += rng.integers(-patch // 4, patch // 4 + 1)
    if len(shape) > len(patch):
        image, raters = image[:, centre[0]], raters[:, centre[0]]
        shape, centre = shape[1:], centre[1:]
    start = np.clip(centre - patch // 2, 0, np.maximum(shape - patch, 0))
    box = tuple(map(slice, start.tolist(), np.minimum(start + patch, shape).tolist()))
    masks = raters[:, *box]
    if masks.shape[1:] != tuple(patch):
        # Padding is background, except for a missing rater, who is missing there too.
        fill = masks.flatten(1)[:, 0].clamp_max(0).view(-1, *[1] * len(patch))
        masks = pad_to(masks - fill, patch.tolist()) + fill
    return network_input(image, box, patch.tolist(), description), masks
