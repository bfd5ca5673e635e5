"""Cutting training batches out of the cached cases, and the user's transform of each patch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, Randomizable
from torch import Tensor

from diffoseg.bundle.pipeline import transformed
from diffoseg.config import Config
from diffoseg.consensus import present_raters
from diffoseg.training.cases import CaseCache, marked_areas
from diffoseg.training.readings import Readings
from diffoseg.transforms.preprocessing import Position, pixel_indices, position_maps
from diffoseg.utils.devices import sent
from diffoseg.utils.errors import DiffosegError, unwrapped
from diffoseg.utils.labels import MISSING
from diffoseg.utils.rng import all_global_seeds, seeded

_SHARE_ON_CENTRE = 0.9
_NEGATIVE_TRIES = 48
_NEGATIVE_CLEARANCE = 8
_RING = np.array([(r, c) for r in (-6, 0, 6) for c in (-6, 0, 6) if r or c])
_CONTRACT = (
    'A transform takes one patch as {"image": (C, *S), "raters": (M, *S)}, and returns both with '
    "their channels as they were and one size for every patch."
)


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
    "undrawn" (B, M) has the structures to impute, as bits.

    Attributes:
        negatives: How many patches with a false centre follow the `count` real ones.
        quantiles: With these, a batch has "rater_quantiles" too, (B, M).
        by_name: The raters are learnt apart, as in Stage II.
    """

    cache: CaseCache
    readings: Readings
    config: Config
    count: int
    negatives: int = 0
    transform: Callable[[Any], Any] | None = None
    quantiles: RaterQuantiles | None = None
    by_name: bool = False

    def __call__(self, key: tuple[int, ...], size: tuple[int, ...]) -> dict[str, Tensor]:
        rng, patch = np.random.default_rng(key), np.array(size)
        cases = self.readings.cases(self.count + self.negatives, rng)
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
            batch = transform_patches(batch, self.transform, key, self.config.method.size_multiple)
        if self.quantiles is not None:
            ranks = [self.quantiles(*each, rng) for each in zip(cases, raters, strict=True)]
            batch["rater_quantiles"] = torch.from_numpy(np.array(ranks, np.float32))
        batch["raters"][torch.from_numpy(~self.readings.shown(cases, rng))] = MISSING
        batch["undrawn"] = self.readings.unknown(cases, by_name=self.by_name)
        return batch | {"boxes": torch.from_numpy(boxes)}

    def _cut(
        self, index: int, patch: np.ndarray, rng: np.random.Generator, negative: bool
    ) -> tuple:
        """Image, masks and box: its offset from the (false) centre, the case's size and its own."""
        image, raters = self.cache.arrays(index)
        shape, points = np.array(image.shape[1:]), self.cache.points[index]
        centre = (rng.random(len(shape)) * shape).astype(int)
        origin = (shape - 1) / 2
        if self.config.input.position == "centre":
            if negative:
                plane = (0, *centre[:-2])
                origin[-2:] = _negative_point(image[plane], raters[:, *plane[1:]], rng) - 0.5
            if negative or rng.random() < _SHARE_ON_CENTRE:
                jitter = np.rint((rng.random(2) - 0.5) * patch[-2:] / 4)
                centre[-2:] = origin[-2:] + 0.5 + jitter
        # The other patches fall anywhere, and teach what is no lesion.
        elif len(points) and rng.random() < self.config.train.foreground_share:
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
        near = map(slice, np.maximum(point - _NEGATIVE_CLEARANCE, 0), point + _NEGATIVE_CLEARANCE)
        if raters[:, *near].max() <= 0:
            return point
    return np.zeros(2, int)


def transform_name(transform: object) -> str:
    """Enough to notice that a resumed run was given another transform."""
    if isinstance(transform, Compose):
        return "+".join(map(transform_name, transform.transforms))
    return getattr(transform, "__name__", type(transform).__name__)


def transform_patches(
    batch: dict[str, Tensor], transform: Callable[[Any], Any], key: tuple, size_multiple: int
) -> dict[str, Tensor]:
    """The new "image" and "raters", and an "affine" from each new pixel to its old place."""
    images, raters = batch["image"].float(), batch["raters"]
    missing = ~present_raters(raters)
    largest = int(raters.max())
    with all_global_seeds(*key, "transform", also=Randomizable.R):
        if isinstance(transform, Randomizable):
            transform.set_random_state(seeded(*key, "transform").initial_seed() % 2**32)
        patches = [_transformed(transform, *patch) for patch in zip(images, raters, strict=True)]
    size = patches[0][0].shape[1:]
    wanted = (images.shape[1], *size), (raters.shape[1], *size)
    for image, masks in patches:
        shapes = tuple(image.shape), tuple(masks.shape)
        if shapes != wanted or len(size) != images.ndim - 2:
            raise DiffosegError(
                f"the transform turned an image of {tuple(images.shape[1:])} into {shapes[0]}, and "
                f"masks of {tuple(raters.shape[1:])} into {shapes[1]}.",
                _CONTRACT,
            )
    if any(side % size_multiple for side in size):
        cause = f"the transform gives patches of {tuple(size)}."
        raise DiffosegError(cause, f"Make each side a multiple of {size_multiple}.")
    new_images = torch.stack([image.as_subclass(Tensor).float() for image, _ in patches])
    new_raters = torch.stack([masks.as_subclass(Tensor).float() for _, masks in patches])
    # Padding and rotation put zeros around a missing rater's mask.
    new_raters[missing] = MISSING
    read = new_raters[~missing]
    if (read - read.round().clamp(0, max(largest, 0))).abs().gt(1e-3).any():
        raise DiffosegError(
            'the transform left values in "raters" that are not class indices.',
            'Move masks with mode="nearest", and change the intensities of "image" alone.',
        )
    # MONAI's spatial transforms keep these up to date.
    affines = [getattr(image, "affine", torch.eye(4)) for image, _ in patches]
    affine = torch.stack([each[: len(size), [*range(len(size)), -1]].float() for each in affines])
    return {"image": new_images, "raters": new_raters.round().to(torch.int8), "affine": affine}


def _transformed(transform: Callable[[Any], Any], image: Tensor, masks: Tensor) -> list[Tensor]:
    try:
        result = transformed(transform, {"image": MetaTensor(image), "raters": MetaTensor(masks)})
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        first = unwrapped(error)
        cause = f"the transform failed on a patch ({type(first).__name__}: {first})."
        raise DiffosegError(cause, _CONTRACT) from error
    # MONAI's random crops return a list, even of one.
    item = result[0] if isinstance(result, list) and len(result) == 1 else result
    if not (isinstance(item, Mapping) and {"image", "raters"} <= item.keys()):
        got = list(item) if isinstance(item, Mapping) else f"a {type(item).__name__}"
        raise DiffosegError(f"the transform returned {got}.", _CONTRACT)
    arrays = item["image"], item["raters"]
    return [each if isinstance(each, Tensor) else torch.tensor(each.copy()) for each in arrays]
