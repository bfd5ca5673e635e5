"""The `auto` settings of patches, augmentation and losses, which a continued run may change."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffoseg.bundle.spec import DatasetFingerprint, ModelSpec
from diffoseg.config import Config, ResolvedConfig
from diffoseg.consensus.weights import DEFAULT_LAW
from diffoseg.data.validation.statistics import CaseStats
from diffoseg.networks.backbones import BackboneFactory, is_users
from diffoseg.networks.methods import build_network, method_named
from diffoseg.training.auto_values import (
    case_zooms,
    check_axes,
    filled,
    lesion_extents,
    where_possible,
)
from diffoseg.training.object_settings import (
    can_miss,
    has_many_objects,
    is_crowded,
)
from diffoseg.training.patches import FOREGROUND_SHARE
from diffoseg.transforms.position import position_channels
from diffoseg.utils.boxes import round_up
from diffoseg.utils.errors import DiffosegError

# By number of spatial axes.
_PATCH_SIDES = {2: (48, 96), 3: (32, 48)}
_WHOLE_IMAGE_SIDE = {2: 256, 3: 64}
_LEAST_FIRST_SIDE = 32
_PIXELS_PER_BATCH = 32 * 48 * 48
_FEW_CASES = 1000
_MISS_WEIGHT = 7
_CONTRAST, _FULL_SPREAD = 0.15, 0.15


def with_training_settings(
    config: Config,
    fingerprint: DatasetFingerprint,
    cases: Sequence[CaseStats],
    backbone: BackboneFactory | None,
) -> ModelSpec:
    method = method_named(config.network.kind)
    whole = method.whole_images or _normalises_per_image(config, fingerprint, backbone)
    local = config.network.latent == "local"
    misses = any(can_miss(case, config.input.spatial_dims) for case in cases)
    many = not fingerprint.profile.centred_crops and has_many_objects(cases)
    # A picture that is cropped to its object is taken whole, which shows where its middle is.
    whole = whole or max(config.flat()["input.size"] or [math.inf]) <= max(_PATCH_SIDES[2])
    config = _with_patch_sizes(config, cases, case_zooms(config, fingerprint, cases), whole=whole)
    patch = config.flat()["train.patch_size"]
    # Where each patch holds many decisions, more steps do more than larger ones.
    pixels = _PIXELS_PER_BATCH // (2 if local or many else 1)
    symmetric = config.input.position != "axes"
    # Interpolation roughens the masks of tiny lesions, so it pays only where cases are scarce.
    scarce = len(cases) < _FEW_CASES and not fingerprint.profile.centred_crops
    settings = {
        "train.batch_size": min(max(pixels // math.prod(patch), 2), 32),
        "train.noisy_draws": 1 if local else 2,
        "train.miss_weight": _MISS_WEIGHT if misses and not local else 0,
        "train.foreground_share": 0 if many and is_crowded(cases) else FOREGROUND_SHARE,
        # A subset of raters who are not nested has level sets that none of them would draw.
        "consensus.law": DEFAULT_LAW if fingerprint.profile.centred_crops else "single",
        "augment.flips": symmetric,
        "augment.turns": symmetric,
        "augment.rotation": 15 if scarce else 0,
        "augment.zoom": 0.1 if scarce else 0,
        "augment.contrast": _contrast(config, cases) if scarce else 0,
        "prompts.conditioning": method.default_conditioning,
    }
    possible = method.can_condition_on_mask and any(len(case.raters) > 1 for case in cases)
    config = where_possible(filled(config, settings), "prompts.given", possible)
    return ModelSpec(ResolvedConfig.of(config), fingerprint)


def _contrast(config: Config, cases: Sequence[CaseStats]) -> float:
    """Less for dim images, in which the usual offset would drown the objects' own brightness."""
    if (window := config.flat()["input.window"]) is None:
        return _CONTRAST
    spread = np.median([max(case.std) for case in cases]) / (window[1] - window[0])
    return round(_CONTRAST * min(spread / _FULL_SPREAD, 1) ** 2, 2)


def _normalises_per_image(
    config: Config, fingerprint: DatasetFingerprint, backbone: BackboneFactory | None
) -> bool:
    """A backbone that does would see other statistics in a whole image than in a small patch."""
    settings, dims = config.network, config.input.spatial_dims
    if settings.backbone is None:
        return False
    own: dict[str, Any] = {"backbone": backbone} if is_users(settings.backbone) else {}
    network = build_network(
        **settings.model_dump() | own,
        spatial_dims=dims,
        in_channels=fingerprint.channels + position_channels(config.flat()["input.position"], dims),
        num_classes=len(fingerprint.labels),
        num_raters=0,
    )
    return bool(network.get_submodule("encoder").normalises_per_image)


def _with_patch_sizes(
    config: Config, cases: Sequence[CaseStats], zooms: np.ndarray, *, whole: bool
) -> Config:
    dims, multiple = zooms.shape[1], method_named(config.network.kind).size_multiple
    lesions = lesion_extents(cases, dims) * zooms[[case.box is not None for case in cases]]
    image = np.median([case.shape[-dims:] for case in cases] * zooms, axis=0)

    def holding(share: float, least: int, most: int) -> tuple[int, ...]:
        wanted = np.clip(np.quantile(lesions, share, axis=0) + 8, least, most)
        wanted[-2:] = wanted[-2:].max()
        return tuple(round_up(round(side), multiple) for side in np.minimum(wanted, image))

    least, most = (_WHOLE_IMAGE_SIDE[dims],) * 2 if whole else _PATCH_SIDES[dims]
    patch = holding(0.95, least, most)
    first = holding(0.75, least if whole else _LEAST_FIRST_SIDE, most)
    grows = config.train.patch_size == "auto" and 2 * math.prod(first) <= math.prod(patch)
    sizes = {"train.patch_size": patch, "train.first_patch_size": first if grows else None}
    config = filled(config, sizes)
    for key in sizes:
        check_axes(key, size := config.flat()[key], dims)
        if any(side % multiple for side in size or ()):
            raise DiffosegError(f"{key} is {list(size)}.", f"Give multiples of {multiple}.")
    return config
