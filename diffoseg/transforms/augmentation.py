"""Augmentation: of a whole batch on its device, and the consensus target for any network."""

import math
from collections.abc import Hashable, Mapping
from typing import Annotated, Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Randomizable
from pydantic import Field, NonNegativeFloat
from torch import Tensor
from torch.nn import functional

from diffoseg.consensus import (
    DEFAULT_ALPHA,
    DEFAULT_LAW,
    Law,
    check_law,
    checked_classes,
    draw_mask,
    draw_weights,
    mix_masks,
)
from diffoseg.networks.layers import over_space
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.labels import MISSING
from diffoseg.utils.rng import seeded, uniform
from diffoseg.utils.settings import Proportion, Section, setting

_CONTRAST, _CONTRAST_OF_CROPS, _FULL_SPREAD = 0.15, 0.1, 0.15


def _symmetric(data: Any, config: Any) -> bool:
    return config.input.position != "axes" and not data.paired


def _contrast(data: Any, config: Any) -> float:
    """Less for dim images, in which the usual offset would drown the objects' own brightness."""
    if data.few_objects or data.few_crops:
        return 2 * _CONTRAST if data.few_objects else _CONTRAST_OF_CROPS
    if (window := config.input.window) is None or not data.scarce:
        return _CONTRAST * data.scarce
    spread = np.median([max(case.std) for case in data.cases]) / (window[1] - window[0])
    return round(_CONTRAST * min(spread / _FULL_SPREAD, 1) ** 2, 2)


def _rotation(data: Any, config: Any) -> float:
    is_free = (data.few_objects or data.few_crops) and config.augment.turns
    return 180 if is_free else 15 * data.scarce


class AugmentSettings(Section):
    """All in plane. Cases are scarce if there are under 1,000. Objects are few in under 30
    pictures of one each, or in scarce LIDC crops."""

    flips: bool = setting(False, "On unless `input.position=axes`", auto=_symmetric)
    turns: bool = setting(False, "Quarter turns, likewise", auto=_symmetric)
    # Interpolation roughens the masks of tiny lesions, so it pays only where cases are scarce.
    rotation: Annotated[float, Field(ge=0, le=180)] = setting(
        0, "Largest angle: 15 degrees if cases are scarce, 180 if objects are few", auto=_rotation
    )
    zoom: Annotated[float, Field(ge=0, lt=1)] = setting(
        0,
        "Largest change of size: 0.1 or 0.2, likewise",
        auto=lambda data, _: 0.2 if data.few_objects or data.few_crops else 0.1 * data.scarce,
    )
    warped_share: Proportion = setting(
        1,
        "Patches that are rotated and zoomed: all, or half for LIDC or many or thin objects",
        auto=lambda data, _: 0.5 if data.many_objects or data.few_crops else 1,
        needs=("augment.rotation or augment.zoom", lambda c: c.augment.rotation or c.augment.zoom),
    )
    contrast: Proportion = setting(
        0, "Largest change of gain and offset: up to 0.15, or 0.3, likewise", auto=_contrast
    )
    noise: NonNegativeFloat = setting(0.0, "Deviation of Gaussian noise")


class RandAugmentd(Randomizable, MapTransform):
    """Flips, turns, rotation, zoom, contrast and noise, on one patch's "image" and "raters".

    The arguments are the `augment.` settings. The trainer does the same to a whole batch at once.
    The results are plain tensors, since they no longer lie where the patch did.

    Example:
        >>> import torch
        >>> from diffoseg.transforms import RandAugmentd
        >>> patch = {"image": torch.rand(1, 8, 8), "raters": torch.ones(4, 8, 8)}
        >>> RandAugmentd(flips=True, rotation=15)(patch)["raters"].shape
        torch.Size([4, 8, 8])
    """

    def __init__(self, **settings: Any) -> None:
        MapTransform.__init__(self, ("image", "raters"))
        self.settings = AugmentSettings().updated(settings).without_data()

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        image, raters = (torch.as_tensor(data[key]).as_subclass(Tensor)[None] for key in self.keys)
        image, raters = augment(
            image.float(),
            raters,
            self.settings,
            image_channels=image.shape[1],
            generator=seeded(int(self.R.randint(2**31 - 1))),
        )
        return {**data, "image": image[0], "raters": raters[0]}


def augment(
    inputs: Tensor,
    raters: Tensor,
    settings: AugmentSettings,
    *,
    image_channels: int,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """Move inputs (B, C, *S) and masks (B, M, *S) alike in plane, then vary the intensities.

    Channels after `image_channels` hold positions. They move with the image and get no noise.
    """
    grid = _moved_grid(inputs, settings, generator)
    # Linear interpolation would blur the training patches, and no image later. MPS has no other.
    is_cubic = (settings.rotation or settings.zoom) and not inputs.is_mps
    inputs = _warp(inputs, grid, "bicubic" if is_cubic else "bilinear")
    raters = _warp(raters.float(), grid, "nearest").to(torch.int8)
    image = inputs[:, :image_channels]
    if contrast := settings.contrast:
        gain, offset = contrast * (2 * uniform((2, *image.shape[:2]), generator, image.device) - 1)
        image.mul_(1 + over_space(gain, image)).add_(over_space(offset, image))
    if settings.noise:
        noise = torch.randn(image.shape, generator=generator, device=generator.device)
        image.add_(noise.to(image.device), alpha=settings.noise)
    return inputs, raters


def _moved_grid(inputs: Tensor, settings: AugmentSettings, generator: torch.Generator) -> Tensor:
    count, (rows, columns) = len(inputs), inputs.shape[-2:]
    turn, tilt, zoom, flip_x, flip_y, warp = uniform((6, count), generator, inputs.device)
    warped = warp < settings.warped_share
    angle = warped * (2 * tilt - 1) * math.radians(settings.rotation)
    if settings.turns:
        # A quarter turn of an oblong patch would fill it with mirrored copies.
        ways = 4 if rows == columns else 2
        angle = angle + (turn * ways).floor() * 2 * math.pi / ways
    scale = 1 + warped * (2 * zoom - 1) * settings.zoom
    flip_chance = 0.5 if settings.flips else 0
    x, y = (torch.where(flip < flip_chance, -scale, scale) for flip in (flip_x, flip_y))
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    aspect = rows / columns
    matrix = torch.stack([x * cos, -y * sin * aspect, zero, x * sin / aspect, y * cos, zero], 1)
    size = [count, 1, rows, columns]
    return functional.affine_grid(matrix.view(count, 2, 3), size, align_corners=False)


def _warp(maps: Tensor, grid: Tensor, mode: str) -> Tensor:
    planes = maps.flatten(1, -3)
    moved = functional.grid_sample(planes, grid, mode, "reflection", align_corners=False)
    return moved.view(maps.shape)


class RandConsensusd(Randomizable, MapTransform):
    """Add one mask (1, *S) that the panel might have drawn, from the raters' masks (M, *S).

    Args:
        keys: The key of the stacked masks, or several keys whose masks together are the panel.
            A mask that holds -1 is a rater who did not read the case, and gets no weight.
        label_key: Where the result goes.
        law: How the raters are weighted: "subset", "single", "full" or "dirichlet".
        alpha: The concentration of the Dirichlet law.
        num_classes: Counting the background. Needed only for `soft` with more than two.
        soft: Give the class probabilities (K, *S), and not a mask drawn from them.

    Example:
        >>> import torch
        >>> from diffoseg.transforms import RandConsensusd
        >>> raters = torch.tensor([[[1, 1, 0]], [[1, 0, 0]]])
        >>> RandConsensusd(law="full", soft=True)({"raters": raters})["label"][1]
        tensor([[1.0000, 0.5000, 0.0000]])
    """

    def __init__(
        self,
        keys: KeysCollection = "raters",
        *,
        label_key: str = "label",
        law: Law = DEFAULT_LAW,
        alpha: float = DEFAULT_ALPHA,
        num_classes: int | None = None,
        soft: bool = False,
        allow_missing_keys: bool = False,
    ) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        check_law(law, alpha)
        self.label_key, self.law, self.alpha, self.soft = label_key, law, alpha, soft
        # A soft target's channels must not vary with the classes that one case happens to hold.
        self.num_classes = num_classes or (2 if soft else None)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item = dict(data)
        sources = [item[key] for key in self.key_iterator(item)]
        if not sources:
            return item
        masks = torch.cat([torch.as_tensor(source).as_subclass(Tensor) for source in sources])
        if masks.ndim not in (3, 4):
            raise DiffosegError(
                f"the masks have the shape {tuple(masks.shape)}.",
                "Stack them as (raters, *spatial).",
            )
        # Any -1 counts, because padding and rotation put zeros around a missing rater's mask.
        masks = masks[~(masks.long() == MISSING).flatten(1).any(1)].unsqueeze(0)
        if masks.shape[1] == 0:
            raise DiffosegError("no rater read this case.", "Leave it out of the data set.")
        generator = seeded(int(self.R.randint(2**31 - 1)))
        num_classes = self.num_classes or max(int(masks.max()) + 1, 2)
        present = masks.new_ones(masks.shape[:2], dtype=torch.bool)
        weights = draw_weights(present, law=self.law, alpha=self.alpha, generator=generator)
        target = mix_masks(checked_classes(masks, num_classes), weights, num_classes)
        label = target[0] if self.soft else draw_mask(target, generator=generator)
        if isinstance(sources[0], MetaTensor):
            label = MetaTensor(label).copy_meta_from(sources[0])
        item[self.label_key] = label
        return item
