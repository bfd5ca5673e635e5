"""Turning every `auto` setting into a value, from the training cases alone."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffoseg.bundle.spec import DatasetFingerprint, ModelSpec
from diffoseg.config import Config
from diffoseg.data.dataset import Dataset
from diffoseg.data.validation.statistics import CaseStats
from diffoseg.data.validation.survey import Survey
from diffoseg.diffusion.schedules import default_steps, lowest_level
from diffoseg.model import Model
from diffoseg.networks.backbones import BackboneFactory
from diffoseg.networks.methods import LOCAL_KINDS, method_named
from diffoseg.training.auto_values import (
    case_zooms,
    check_axes,
    filled,
    lesion_extents,
    where_possible,
)
from diffoseg.training.derived_training import with_training_settings
from diffoseg.training.object_settings import (
    coarsening,
    common_size,
    differ_locally,
    has_many_objects,
    has_thin_objects,
)
from diffoseg.transforms.intensity import check_window
from diffoseg.utils.errors import DiffosegError

# By number of spatial axes.
_LESION_SIDE = {2: 48, 3: 32}
_FIELD_RHO, _FIELD_SIGMA = 0.3, 16
_LOCAL_LEVEL = 0.5
_STEPS_FOR_THIN, _STEPS_FOR_SOLID = 5, 2


def derive_spec(
    config: Config, cohort: Dataset, survey: Survey, backbone: BackboneFactory | None = None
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
    config = filled(config, {"network.latent": latent})
    local = config.network.latent == "local"
    resizable = not (many or centred_crops) and config.input.spacing == "auto"
    config = filled(config, {"input.size": common_size(cases, dims) if resizable else None})
    spacing = None if config.input.size else _spacing(fingerprint, cases, dims, many=many)
    config = filled(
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
    config = where_possible(config, "network.spotter", centred)

    zooms = case_zooms(config, fingerprint, cases)
    if local:
        steps = _STEPS_FOR_THIN if has_thin_objects(cases) else _STEPS_FOR_SOLID
        chain = {"diffusion.lowest_level": _LOCAL_LEVEL, "diffusion.steps": steps}
        config = filled(config, chain if method.diffuses else {})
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
    config = filled(config, settings)
    return with_training_settings(config, fingerprint, cases, backbone)


def derive_continued_spec(
    config: Config, earlier: Model, cohort: Dataset, survey: Survey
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
    return with_training_settings(config, fingerprint, cases, backbone)


def training_cases(cohort: Dataset, survey: Survey) -> list[CaseStats]:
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


def _raters(cohort: Dataset, cases: Sequence[CaseStats]) -> tuple[str, ...]:
    seen = {rater for case in cases for rater in case.raters}
    return tuple(rater for rater in cohort.raters if rater in seen)


def _fingerprint(
    cohort: Dataset, survey: Survey, cases: Sequence[CaseStats], dims: int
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


def _spacing(
    fingerprint: DatasetFingerprint, cases: Sequence[CaseStats], dims: int, *, many: bool
) -> tuple[float, ...] | None:
    """The median pixel size, coarsened until a solid lesion fits in the network's view."""
    if fingerprint.profile.centred_crops:
        return None
    marked = [case for case in cases if case.box]
    boxes = [lesion_extents([case], len(case.shape)).prod() for case in marked]
    fill = np.median([case.union_size / box for case, box in zip(marked, boxes, strict=True)])
    # A thin or scattered structure fills little of its box, and needs every pixel.
    solid = fill > 0.7 ** len(marked[0].shape)
    pixel = np.array(fingerprint.spacing)
    wanted = np.median(lesion_extents(marked, dims) * pixel, axis=0).max() / _LESION_SIDE[dims]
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
        check_axes(f"input.{key}", getattr(settings, key), settings.spatial_dims)
    check_window(settings.normalisation, config.flat()["input.window"])
