"""Turning every `auto` setting into a value, from the training cases alone."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffoseg.bundle.spec import DatasetFingerprint, ModelSpec
from diffoseg.config import Config, derived
from diffoseg.data.cohort import Cohort
from diffoseg.data.validation.survey import CaseStats, Survey
from diffoseg.diffusion.schedules import default_steps, lowest_level
from diffoseg.inferers.tiling import round_up
from diffoseg.networks.methods import KINDS
from diffoseg.transforms.resampling import working_shape
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError

# By number of spatial axes.
_LESION_SIDE = {2: 48, 3: 32}
_PATCH_SIDES = {2: (48, 96), 3: (32, 48)}
_WHOLE_IMAGE_SIDE = {2: 256, 3: 64}
_PIXELS_PER_BATCH = 32 * 48 * 48
_FEW_CASES = 1000


def derive_spec(config: Config, cohort: Cohort, survey: Survey) -> ModelSpec:
    """The description of a new model."""
    cases = training_cases(cohort, survey)
    dims = config.input.spatial_dims
    if dims > survey.spatial_dims:
        raise DiffosegError(
            "the images are 2-D, but input.spatial_dims is 3.", "Leave it at 2.", cohort.path
        )
    facts = _facts(cohort, survey, cases, dims)
    normalisation = config.input.normalisation
    if normalisation == "auto":
        normalisation = _normalisation(facts, cases)
    config = _filled(
        config,
        {
            "input.normalisation": normalisation,
            "input.window": _window(normalisation, cases),
            "input.spacing": None if config.input.size else _spacing(facts, cases, dims),
            "input.position": "centre" if facts.lidc else _position(cases),
        },
    )
    _check_input(config)
    centred = config.network.kind == "fast" and config.input.position == "centre"
    needs = "the fast network, and input.position=centre"
    config = _where_possible(config, "network.spotter", centred, needs)
    spec = ModelSpec(config, facts)
    lowest = config.diffusion.lowest_level
    if lowest == "auto":
        lowest = float(f"{lowest_level(_largest_dispute(spec, cases)):.2g}")
    steps = default_steps(max(lowest, config.diffusion.first_level or 0))
    config = _filled(config, {"diffusion.lowest_level": lowest, "diffusion.steps": steps})
    return _with_training_settings(ModelSpec(config, facts), cases)


def derive_continued_spec(
    config: Config, earlier: ModelSpec, cohort: Cohort, survey: Survey
) -> ModelSpec:
    """The description of a model that starts from another one, on this data's raters."""
    cases = training_cases(cohort, survey)
    for section in ("input", "network", "diffusion"):
        if getattr(config, section) != getattr(earlier.config, section):
            raise DiffosegError(
                f"the {section} settings differ from those of the model that training starts from.",
                "Leave them out, or train a new model.",
            )
    known = earlier.fingerprint
    if survey.channels != known.channels or not set(survey.labels) <= set(known.labels):
        raise DiffosegError(
            f"has {survey.channels} channel(s) and the labels {list(survey.labels)}, but the model "
            f"that training starts from has {known.channels} and {list(known.labels)}.",
            "Train a new model on this data.",
            cohort.path,
        )
    facts = known.model_copy(update={"raters": _raters(cohort, cases)})
    return _with_training_settings(ModelSpec(config, facts), cases)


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


def _facts(
    cohort: Cohort, survey: Survey, cases: Sequence[CaseStats], dims: int
) -> DatasetFingerprint:
    lows = [0.0] if cohort.lidc else [min(case.minimum) for case in cases]
    highs = [255.0] if cohort.lidc else [max(case.maximum) for case in cases]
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


def _normalisation(facts: DatasetFingerprint, cases: Sequence[CaseStats]) -> Any:
    low, high = facts.intensities
    if facts.lidc or (low >= 0 and 64 <= high <= 255):
        return "8-bit"
    air = np.median([case.minimum[0] for case in cases]) < -500
    return "ct" if air and facts.channels == 1 else "mr"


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
    facts: DatasetFingerprint, cases: Sequence[CaseStats], dims: int
) -> tuple[float, ...] | None:
    """The median pixel size, coarsened until a solid lesion fits in the network's view."""
    if facts.lidc:
        return None
    marked = [case for case in cases if case.box]
    boxes = [_extents([case], len(case.shape)).prod() for case in marked]
    fill = np.median([case.union_size / box for case, box in zip(marked, boxes, strict=True)])
    # A thin or scattered structure fills little of its box, and needs every pixel.
    solid = fill > 0.7 ** len(marked[0].shape)
    pixel = np.array(facts.spacing)
    wanted = np.median(_extents(marked, dims) * pixel, axis=0).max() / _LESION_SIDE[dims]
    if solid and wanted > 1.25 * pixel.min():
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
    window = derived(settings.window)
    if settings.normalisation != "mr" and (window is None or window[0] >= window[1]):
        raise DiffosegError(f"input.window is {window}.", "Give [low, high], with low below high.")


def _where_possible(config: Config, key: str, possible: bool, needs: str) -> Config:
    """Switch on a part that is on `auto`. It may be on already, from a run on other data."""
    if config.flat()[key] is True and not possible:
        log.warning("%s is turned off, because it needs %s.", key, needs)
        return config.updated({key: False})
    return _filled(config, {key: possible})


def _with_prompt_settings(config: Config, cases: Sequence[CaseStats]) -> Config:
    kind = config.network.kind
    possible = kind == "fast" and any(len(case.raters) > 1 for case in cases)
    needs = "the fast network, and cases that two raters read"
    config = _where_possible(config, "prompts.given", possible, needs)
    own = {"fast": "block", "paper": "both"}.get(kind, "auto")
    return _filled(config, {"prompts.conditioning": own})


def _check_axes(key: str, value: Sequence[float] | None, dims: int) -> None:
    if value is not None and len(value) != dims:
        raise DiffosegError(
            f"{key} is {list(value)}, but the model has {dims} spatial axes.",
            f"Give {dims} numbers, or change input.spatial_dims.",
        )


def _zoom(case: CaseStats, spec: ModelSpec) -> np.ndarray:
    shape = working_shape(case.shape, case.spacing if case.physical else None, spec)
    return np.divide(shape, case.shape)[-spec.dims :]


def _largest_dispute(spec: ModelSpec, cases: Sequence[CaseStats]) -> int:
    in_volume = spec.dims == 3
    return math.ceil(
        max(
            (case.disputed_size if in_volume else case.largest_disputed_slice)
            * _zoom(case, spec).prod()
            for case in cases
        )
    )


def _with_training_settings(spec: ModelSpec, cases: Sequence[CaseStats]) -> ModelSpec:
    config = _filled(spec.config, {"train.patch_size": _patch_size(spec, cases)})
    patch = derived(config.train.patch_size)
    _check_axes("train.patch_size", patch, spec.dims)
    multiple = KINDS[config.network.kind].size_multiple
    if any(side % multiple for side in patch):
        raise DiffosegError(f"train.patch_size is {list(patch)}.", f"Give multiples of {multiple}.")
    symmetric = config.input.position != "axes"
    # Interpolation roughens the masks of tiny lesions, so it pays only where cases are scarce.
    scarce = len(cases) < _FEW_CASES and not spec.fingerprint.lidc
    settings = {
        "train.batch_size": min(max(_PIXELS_PER_BATCH // math.prod(patch), 2), 32),
        "augment.flips": symmetric,
        "augment.turns": symmetric,
        "augment.rotation": 15 if scarce else 0,
        "augment.zoom": 0.1 if scarce else 0,
        "augment.contrast": 0.15 if scarce else 0,
    }
    return ModelSpec(_with_prompt_settings(_filled(config, settings), cases), spec.fingerprint)


def _patch_size(spec: ModelSpec, cases: Sequence[CaseStats]) -> list[int]:
    dims, kind = spec.dims, spec.config.network.kind
    shapes = [np.multiply(case.shape[-dims:], _zoom(case, spec)) for case in cases]
    if kind == "paper":
        # Its attention and normalisation look at the whole input, so it trains on whole images.
        wanted = np.full(dims, _WHOLE_IMAGE_SIDE[dims])
    else:
        lesions = [_extents([c], dims)[0] * _zoom(c, spec) for c in cases if c.box]
        wanted = np.clip(np.quantile(lesions, 0.95, axis=0) + 8, *_PATCH_SIDES[dims])
        wanted[-2:] = wanted[-2:].max()
    sides = np.minimum(wanted, np.median(shapes, axis=0))
    return [round_up(round(side), KINDS[kind].size_multiple) for side in sides]
