"""Cutting training batches out of the cached cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffoseg.training.cache import CaseCache, marked_areas
from diffoseg.training.patch_transform import transform_patches
from diffoseg.transforms.preprocessing import Position, pixel_indices, position_maps
from diffoseg.utils.devices import sent
from diffoseg.utils.labels import MISSING

_SHARE_ON_CENTRE = 0.9
_NEGATIVE_TRIES = 48
_NEGATIVE_CLEARANCE = 8
_RING = np.array([(r, c) for r in (-6, 0, 6) for c in (-6, 0, 6) if r or c])


class RaterQuantiles:
    """How generous each rater is over a whole image, as a rank by what they marked.

    The patch is left out, so that a rank holds only what distant places share. In its place
    stands each rater's usual share, which decides where the patch is all of the image.
    """

    def __init__(self, areas: Sequence[np.ndarray]) -> None:
        self._areas = np.array(areas)
        panel = np.nanmean(self._areas, axis=1, keepdims=True) + 0 * self._areas
        self._usual = (np.nansum(self._areas, axis=0) + 1) / (np.nansum(panel, axis=0) + 1)

    def __call__(self, case: int, patch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(M,) numbers, of which a random present rater's is uniform on [0, 1)."""
        inside = marked_areas(patch)
        areas = self._areas[case] - inside + self._usual * np.nanmean(inside)
        # NaN sorts last, and ties fall at random.
        ranks = np.lexsort((rng.random(len(areas)), areas)).argsort()
        present = ~np.isnan(areas)
        return present * (ranks + rng.random(len(areas))) / present.sum()


@dataclass
class PatchBatches:
    """`batches(key, size)` is a batch of patches of that size. `key` decides all its randomness.

    A batch has "image" (B, C, *S) and "raters" (B, M, *S).
    "boxes" and, after a transform, "affine" say where each patch lies in its image.

    Attributes:
        negatives: How many patches with a false centre follow the `count` real ones.
        foreground_share: Of the patches. The others fall anywhere, and teach what is no lesion.
        quantiles: With these, a batch has "rater_quantiles" too, (B, M).
    """

    cache: CaseCache
    centred: bool
    count: int
    negatives: int = 0
    transform: Callable[[Any], Any] | None = None
    size_multiple: int = 1
    foreground_share: float = 0
    quantiles: RaterQuantiles | None = None

    def __call__(self, key: tuple[int, ...], size: tuple[int, ...]) -> dict[str, Tensor]:
        rng, patch = np.random.default_rng(key), np.array(size)
        cases = rng.integers(len(self.cache), size=self.count + self.negatives).tolist()
        cuts = [self._cut(case, patch, rng, n >= self.count) for n, case in enumerate(cases)]
        images = np.zeros((len(cuts), len(cuts[0][0]), *size), np.float16)
        raters = np.zeros((len(cuts), len(cuts[0][1]), *size), np.int8)
        for n, (image, masks, _) in enumerate(cuts):
            inside = tuple(map(slice, image.shape[1:]))
            images[n][:, *inside] = image
            # Padding is background, except for a missing rater, who is missing there too.
            raters[n, masks.reshape(len(masks), -1)[:, 0] < 0] = MISSING
            raters[n][:, *inside] = masks
        boxes = np.array([box for *_, box in cuts], np.float32)
        batch = {"image": torch.from_numpy(images), "raters": torch.from_numpy(raters)}
        if self.transform is not None:
            batch = transform_patches(batch, self.transform, key, self.size_multiple)
        if self.quantiles is not None:
            ranks = [self.quantiles(*each, rng) for each in zip(cases, raters, strict=True)]
            batch["rater_quantiles"] = torch.from_numpy(np.array(ranks, np.float32))
        return batch | {"boxes": torch.from_numpy(boxes)}

    def _cut(
        self, index: int, patch: np.ndarray, rng: np.random.Generator, negative: bool
    ) -> tuple:
        """Image, masks and box: its offset from the (false) centre, the case's size and its own."""
        image, raters = self.cache.arrays(index)
        shape, points = np.array(image.shape[1:]), self.cache.points[index]
        centre = (rng.random(len(shape)) * shape).astype(int)
        origin = (shape - 1) / 2
        if self.centred:
            if negative:
                plane = (0, *centre[:-2])
                origin[-2:] = _negative_point(image[plane], raters[:, *plane[1:]], rng) - 0.5
            if negative or rng.random() < _SHARE_ON_CENTRE:
                jitter = np.rint((rng.random(2) - 0.5) * patch[-2:] / 4)
                centre[-2:] = origin[-2:] + 0.5 + jitter
        elif len(points) and rng.random() < self.foreground_share:
            centre = points[rng.integers(len(points))].copy()
            centre[-len(patch) :] += rng.integers(-patch // 4, patch // 4 + 1)
        if len(shape) > len(patch):
            image, raters = image[:, centre[0]], raters[:, centre[0]]
            shape, centre, origin = shape[1:], centre[1:], origin[1:]
        start = np.maximum(np.minimum(centre - patch // 2, shape - patch), 0)
        box = tuple(map(slice, start.tolist(), (start + patch).tolist()))
        masks = np.minimum(raters[:, *box], 0) if negative else raters[:, *box]
        return image[:, *box], masks, (start - origin, shape, masks.shape[1:])


def on_device(
    batch: dict[str, Tensor], position: Position, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The network's inputs, with their position channels, and the raters' classes."""
    images, raters = sent(batch["image"], device).float(), sent(batch["raters"], device)
    if position == "none":
        return images, raters
    size = images.shape[2:]
    boxes = sent(batch["boxes"], device)
    first, _, filled = boxes.view(*boxes.shape, *[1] * len(size)).unbind(1)
    places = pixel_indices(size, device).unsqueeze(0)
    if "affine" in batch:
        affine = sent(batch["affine"], device)
        moved = affine[:, :, :-1] @ places.flatten(2) + affine[:, :, -1:]
        places = moved.unflatten(2, size)
    inside = ((places > -0.5) & (places < filled - 0.5)).all(1, keepdim=True)
    positions = position_maps(places + first, boxes[:, 1], position) * inside
    return torch.cat([images, positions], 1), raters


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
