"""Cutting a training batch out of the stored cases."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import derived
from diffoseg.training.cache import CaseCache
from diffoseg.transforms.resampling import position_maps
from diffoseg.utils.devices import sent
from diffoseg.utils.labels import MISSING

# The other patches fall anywhere, and teach the network what is not a lesion.
_SHARE_ON_LESION = 0.7
_SHARE_ON_CENTRE = 0.9
_PATCHES_PER_NEGATIVE = 4
_NEGATIVE_TRIES = 48
_NEGATIVE_CLEARANCE = 8
_RING = np.array([(r, c) for r in (-6, 0, 6) for c in (-6, 0, 6) if r or c])


@dataclass(frozen=True)
class _Cut:
    """`first` is the offset of the patch's first pixel from the centre, true or false."""

    image: np.ndarray
    raters: np.ndarray
    first: np.ndarray
    lengths: np.ndarray


def negative_count(spec: ModelSpec, count: int) -> int:
    """How many patches with a false centre go with `count` real ones, to teach the spotter."""
    return -(-count // _PATCHES_PER_NEGATIVE) if derived(spec.config.network.spotter) else 0


def cut_batch(
    store: CaseCache,
    spec: ModelSpec,
    rng: np.random.Generator,
    *,
    count: int,
    negatives: int,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Network inputs (B, C, *patch) and raters' classes (B, M, *patch). The decoys come last."""
    patch = np.array(derived(spec.config.train.patch_size))
    cuts = [
        _cut(store, int(index), spec, patch, rng, negative=number >= count)
        for number, index in enumerate(rng.integers(len(store), size=count + negatives))
    ]
    images = np.zeros((len(cuts), len(cuts[0].image) + 1, *patch), np.float16)
    raters = np.zeros((len(cuts), len(cuts[0].raters), *patch), np.int8)
    for cut, image, masks in zip(cuts, images, raters, strict=True):
        inside = tuple(map(slice, cut.image.shape[1:]))
        image[:-1, *inside], image[-1, *inside] = cut.image, 1
        # Padding is background, except for a missing rater, who is missing there too.
        masks[cut.raters.reshape(len(masks), -1)[:, 0] < 0] = MISSING
        masks[:, *inside] = cut.raters
    places = np.array([(cut.first, cut.lengths) for cut in cuts], np.float32)
    first, lengths = sent(torch.from_numpy(places), device).unbind(1)
    padded = sent(torch.from_numpy(images), device).float()
    positions = position_maps(first, lengths, patch.tolist(), spec) * padded[:, -1:]
    return torch.cat([padded[:, :-1], positions], 1), sent(torch.from_numpy(raters), device)


def _cut(
    store: CaseCache,
    index: int,
    spec: ModelSpec,
    patch: np.ndarray,
    rng: np.random.Generator,
    *,
    negative: bool,
) -> _Cut:
    image, raters = store.arrays(index)
    shape, points = np.array(image.shape[1:]), store.points[index]
    centre = (rng.random(len(shape)) * shape).astype(int)
    origin = (shape - 1) / 2
    if spec.config.input.position == "centre":
        if negative:
            plane = (0, *centre[:-2])
            origin[-2:] = _negative_point(image[plane], raters[:, *plane[1:]], rng) - 0.5
        if negative or rng.random() < _SHARE_ON_CENTRE:
            jitter = np.rint((rng.random(2) - 0.5) * patch[-2:] / 4)
            centre[-2:] = origin[-2:] + 0.5 + jitter
    elif len(points) and rng.random() < _SHARE_ON_LESION:
        centre = points[rng.integers(len(points))].copy()
        centre[-len(patch) :] += rng.integers(-patch // 4, patch // 4 + 1)
    if len(shape) > len(patch):
        image, raters = image[:, centre[0]], raters[:, centre[0]]
        shape, centre, origin = shape[1:], centre[1:], origin[1:]
    start = np.maximum(np.minimum(centre - patch // 2, shape - patch), 0)
    box = tuple(map(slice, start.tolist(), (start + patch).tolist()))
    masks = raters[:, *box]
    return _Cut(image[:, *box], np.minimum(masks, 0) if negative else masks, start - origin, shape)


def _negative_point(plane: np.ndarray, raters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A point clear of every mark. Half are bright spots such as vessels, which mislead most."""
    shape = np.array(plane.shape)
    points = (shape * (0.15 + 0.7 * rng.random((_NEGATIVE_TRIES, 2)))).astype(int)
    appeal = rng.random(len(points))
    if appeal[0] < 0.5:
        ring = np.clip(points[:, None] + _RING, 0, shape - 1)
        around = plane[ring[..., 0], ring[..., 1]].astype(np.float32).mean(1)
        appeal = plane[points[:, 0], points[:, 1]] - around
    for point in points[np.argsort(-appeal)]:
        near = tuple(
            slice(max(at - _NEGATIVE_CLEARANCE, 0), at + _NEGATIVE_CLEARANCE) for at in point
        )
        if raters[:, *near].max() <= 0:
            return point
    return np.zeros(2, int)
