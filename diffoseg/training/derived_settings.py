"""Turning every `auto` setting into a value, from the training cases alone."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffoseg.bundle.pipeline import resampling
from diffoseg.bundle.spec import DatasetFingerprint, ModelSpec
from diffoseg.config import Config, ResolvedConfig
from diffoseg.consensus.weights import DEFAULT_LAW
from diffoseg.data.cohort import Cohort
from diffoseg.data.validation.survey import CaseStats, Survey
from diffoseg.diffusion.schedules import default_steps, lowest_level
from diffoseg.inference.model import Model
from diffoseg.networks.backbones import BackboneFactory, is_users
from diffoseg.networks.methods import LOCAL_KINDS, build_network, method_named
from diffoseg.training.object_settings import (
    can_miss,
    coarsening,
    common_size,
    differ_locally,
    has_many_objects,
    has_thin_objects,
    is_crowded,
)
from diffoseg.training.patches import FOREGROUND_SHARE
from diffoseg.transforms.intensity import check_window
from diffoseg.transforms.position import position_channels
from diffoseg.utils.boxes import round_up
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError

# By number of spatial axes.
_LESION_SIDE = {2: 48, 3: 32}
_PATCH_SIDES = {2: (48, 96), 3: (32, 48)}
_WHOLE_IMAGE_SIDE = {2: 256, 3: 64}
_PIXELS_PER_BATCH = 32 * 48 * 48
_FEW_CASES = 1000
_FIELD_RHO, _FIELD_SIGMA = 0.3, 16
_MISS_WEIGHT = 7
_CONTRAST, _FULL_SPREAD = 0.15, 0.15
_LOCAL_LEVEL = 0.5
_STEPS_FOR_THIN, _STEPS_FOR_SOLID = 5, 2


def derive_spec(
    config: Config, cohort: Cohort, survey: Survey, backbone: BackboneFactory | None = None
) -> ModelSpec:
    """The spec of a new model."""
    cases = training_cases(cohort, survey)
    dims = config.input.spatial_dims
    if dims > survey.spatial_dims:
        raise DiffosegError(
            "the images are 2-D, but input.spatial_dims is 3.", "Leave it at 2.", cohort.path
        )
    fingerprint = _fingerprint(cohort, survey, cases, dims)
    normalisation = config.input.normalisation
    if normalisation == "auto":
        normalisation = _normalisation(fingerprint, cases)
    centred_crops = cohort.profile.centred_crops
    many = not centred_crops and has_many_objects(cases)
    suits = many or (not centred_crops and differ_locally(cases, dims))
    latent = "local" if suits and config.network.kind in LOCAL_KINDS else "global"
    config = _filled(config, {"network.latent": latent})
    local = config.network.latent == "local"
    resizable = not (many or centred_crops) and config.input.spacing == "auto"
    config = _filled(config, {"input.size": common_size(cases, dims) if resizable else None})
    spacing = None if config.input.size else _spacing(fingerprint, cases, dims, many=many)
    config = _filled(
        config,
        {
            "input.normalisation": normalisation,
            "input.window": _window(normalisation, cases),
            "input.spacing": spacing,
            "input.position": "centre" if centred_crops else _position(cases),
        },
    )
    _check_input(config)
    method = method_named(config.network.kind)
    centred = method.can_classify_presence and config.input.position == "centre"
    needs = "the fast network, and input.position=centre"
    config = _where_possible(config, "network.spotter", centred, needs)

    zooms = _zooms(config, fingerprint, cases)
    if local:
        steps = _STEPS_FOR_THIN if has_thin_objects(cases) else _STEPS_FOR_SOLID
        chain = {"diffusion.lowest_level": _LOCAL_LEVEL, "diffusion.steps": steps}
        config = _filled(config, chain if method.diffuses else {})
    lowest = config.diffusion.lowest_level
    if lowest == "auto":
        disputes = [c.disputed_size if dims == 3 else c.largest_disputed_slice for c in cases]
        lowest = float(f"{lowest_level(math.ceil((disputes * zooms.prod(1)).max())):.2g}")
    steps = default_steps(max(lowest, config.diffusion.first_level or 0)) if method.diffuses else 1
    has_field = local and config.network.kind == "unet"
    settings = {
        "diffusion.lowest_level": lowest,
        "diffusion.steps": steps,
        "network.field_rho": _FIELD_RHO if has_field else 1,
        "network.field_sigma": _FIELD_SIGMA,
        "network.loss_weight": method.default_loss_weight,
    }
    config = _filled(config, settings)
    return _with_training_settings(config, fingerprint, cases, backbone)


def derive_continued_spec(
    config: Config, earlier: Model, cohort: Cohort, survey: Survey
) -> ModelSpec:
    """The spec of a model that starts from another one, on this data's raters."""
    cases = training_cases(cohort, survey)
    for section in ("input", "network", "diffusion"):
        asked, had = (
            dict(getattr(each, section)) for each in (config, earlier.config.as_request())
        )
        if changed := [key for key in asked if asked[key] != had[key]]:
            values = "; ".join(f"{section}.{k} is {asked[k]}, not {had[k]}" for k in changed)
            raise DiffosegError(
                f"the {section} settings differ from those of the model that training starts from "
                f"({values}).",
                "Leave them out, or train a new model.",
            )
    known = earlier.spec.fingerprint
    if survey.channels != known.channels or not set(survey.labels) <= set(known.labels):
        raise DiffosegError(
            f"has {survey.channels} channel(s) and the labels {list(survey.labels)}, but the model "
            f"that training starts from has {known.channels} and {list(known.labels)}.",
            "Train a new model on this data.",
            cohort.path,
        )
    fingerprint = known.model_copy(update={"raters": _raters(cohort, cases)})
    backbone = earlier.network.options.user_backbone
    return _with_training_settings(config, fingerprint, cases, backbone)


def training_cases(cohort: Cohort, survey: Survey) -> list[CaseStats]:
    cases = [case for case in survey.cases if case.split == "train"]
    if not cases:
        raise DiffosegError(
            "no patient is in the train split.", "Put some there in splits.csv.", cohort.path
        )
    if all(case.box is None for case in cases):
        raise DiffosegError(
            "every training mask is empty, so there is nothing to learn.",
            "Check that the masks were exported with their labels.",
            cohort.path,
        )
    return cases


def _filled(config: Config, values: dict[str, Any]) -> Config:
    current = config.flat()
    return config.updated({key: value for key, value in values.items() if current[key] == "auto"})


def _raters(cohort: Cohort, cases: Sequence[CaseStats]) -> tuple[str, ...]:
    seen = {rater for case in cases for rater in case.raters}
    return tuple(rater for rater in cohort.raters if rater in seen)


def _fingerprint(
    cohort: Cohort, survey: Survey, cases: Sequence[CaseStats], dims: int
) -> DatasetFingerprint:
    scaled = cohort.profile.centred_crops
    lows = [0.0] if scaled else [min(case.minimum) for case in cases]
    highs = [255.0] if scaled else [max(case.maximum) for case in cases]
    measured = [case for case in cases if case.physical]
    spacing = np.median([case.spacing[-dims:] for case in measured or cases], axis=0)
    return DatasetFingerprint(
        layout=cohort.layout,
        lidc=cohort.lidc,
        channels=survey.channels,
        raters=_raters(cohort, cases),
        labels=survey.labels,
        intensities=(min(lows), max(highs)),
        smallest_peak=min(max(-low, high) for low, high in zip(lows, highs, strict=True)),
        spacing=tuple(round(float(size), 6) for size in spacing),
        physical=bool(measured),
        largest_shape=np.max([case.shape[-dims:] for case in survey.cases], axis=0).tolist(),
    )


def _normalisation(fingerprint: DatasetFingerprint, cases: Sequence[CaseStats]) -> Any:
    low, high = fingerprint.intensities
    if fingerprint.profile.centred_crops or (low >= 0 and 64 <= high <= 255):
        return "8-bit"
    air = np.median([case.minimum[0] for case in cases]) < -500
    return "ct" if air and fingerprint.channels == 1 else "mr"


def _window(normalisation: str, cases: Sequence[CaseStats]) -> tuple[float, float] | None:
    if normalisation != "ct":
        return (0, 255) if normalisation == "8-bit" else None
    ranges = np.array([case.foreground_range[0] for case in cases if case.foreground_range])
    low, high = np.quantile(ranges[:, 0], 0.1), np.quantile(ranges[:, 1], 0.9)
    # The tissue next to the lesion has to show too.
    margin = max((high - low) / 4, 100)
    return round(low - margin), round(high + margin)


def _extents(cases: Sequence[CaseStats], dims: int) -> np.ndarray:
    """The sides of each lesion's bounding box, in its own pixels."""
    return np.array([[side.stop - side.start for side in c.box[-dims:]] for c in cases if c.box])


def _spacing(
    fingerprint: DatasetFingerprint, cases: Sequence[CaseStats], dims: int, *, many: bool
) -> tuple[float, ...] | None:
    """The median pixel size, coarsened until a solid lesion fits in the network's view."""
    if fingerprint.profile.centred_crops:
        return None
    marked = [case for case in cases if case.box]
    boxes = [_extents([case], len(case.shape)).prod() for case in marked]
    fill = np.median([case.union_size / box for case, box in zip(marked, boxes, strict=True)])
    # A thin or scattered structure fills little of its box, and needs every pixel.
    solid = fill > 0.7 ** len(marked[0].shape)
    pixel = np.array(fingerprint.spacing)
    wanted = np.median(_extents(marked, dims) * pixel, axis=0).max() / _LESION_SIDE[dims]
    if many:
        wanted = pixel[-2:].min() * coarsening(marked)
    if (solid or many) and wanted > 1.25 * pixel.min():
        pixel = np.maximum(pixel, float(f"{wanted:.2g}"))
    return tuple(pixel.tolist())


def _position(cases: Sequence[CaseStats]) -> str:
    """`axes` where lesions keep to one side, as when only the left kidney is outlined."""
    sides = np.array(
        [
            [
                int(side.start > n / 2) - int(side.stop < n / 2)
                for side, n in zip(case.box[-2:], case.shape[-2:], strict=True)
            ]
            for case in cases
            if case.box
        ]
    )
    return "axes" if len(sides) >= 8 and np.abs(sides.mean(0)).max() >= 0.9 else "none"


def _check_input(config: Config) -> None:
    settings = config.input
    for key in ("spacing", "size"):
        _check_axes(f"input.{key}", getattr(settings, key), settings.spatial_dims)
    check_window(settings.normalisation, config.flat()["input.window"])


def _where_possible(config: Config, key: str, possible: bool, needs: str) -> Config:
    """Switch on a part that is on `auto`. It may be on already, from a run on other data."""
    if config.flat()[key] is True and not possible:
        log.warning("%s is turned off, because it needs %s.", key, needs)
        return config.updated({key: False})
    return _filled(config, {key: possible})


def _check_axes(key: str, value: Sequence[float] | None, dims: int) -> None:
    if value is not None and len(value) != dims:
        raise DiffosegError(
            f"{key} is {list(value)}, but the model has {dims} spatial axes.",
            f"Give {dims} numbers, or change input.spatial_dims.",
        )


def _zooms(
    config: Config, fingerprint: DatasetFingerprint, cases: Sequence[CaseStats]
) -> np.ndarray:
    """(cases, axes): how much larger each case is on the model's grid."""
    shape_for = resampling(config.input, fingerprint).build().shape_for
    shapes = [shape_for(case.shape, case.spacing if case.physical else None) for case in cases]
    return np.divide(shapes, [case.shape for case in cases])[:, -config.input.spatial_dims :]


def _with_training_settings(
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
    patch = config.train.patch_size
    if patch == "auto":
        # A picture that is cropped to its object is taken whole, which shows where its middle is.
        whole = whole or max(config.flat()["input.size"] or [math.inf]) <= max(_PATCH_SIDES[2])
        sides = _patch_size(cases, _zooms(config, fingerprint, cases), whole_images=whole)
        patch = tuple(round_up(round(side), method.size_multiple) for side in sides)
    _check_axes("train.patch_size", patch, config.input.spatial_dims)
    if any(side % method.size_multiple for side in patch):
        fix = f"Give multiples of {method.size_multiple}."
        raise DiffosegError(f"train.patch_size is {list(patch)}.", fix)
    # Where each patch holds many decisions, more steps do more than larger ones.
    pixels = _PIXELS_PER_BATCH // (2 if local or many else 1)
    symmetric = config.input.position != "axes"
    # Interpolation roughens the masks of tiny lesions, so it pays only where cases are scarce.
    scarce = len(cases) < _FEW_CASES and not fingerprint.profile.centred_crops
    settings = {
        "train.patch_size": patch,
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
    needs = "the fast network, and cases that two raters read"
    config = _where_possible(_filled(config, settings), "prompts.given", possible, needs)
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


def _patch_size(cases: Sequence[CaseStats], zooms: np.ndarray, *, whole_images: bool) -> np.ndarray:
    dims = zooms.shape[1]
    if whole_images:
        wanted = np.full(dims, _WHOLE_IMAGE_SIDE[dims])
    else:
        lesions = _extents(cases, dims) * zooms[[case.box is not None for case in cases]]
        wanted = np.clip(np.quantile(lesions, 0.95, axis=0) + 8, *_PATCH_SIDES[dims])
        wanted[-2:] = wanted[-2:].max()
    return np.minimum(wanted, np.median([case.shape[-dims:] for case in cases] * zooms, axis=0))
