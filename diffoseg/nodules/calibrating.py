"""Fitting a model's ranges of volume to real readers, and its noise from one scan to the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.optimize import brentq, minimize

from diffoseg.bands import conformal_limit
from diffoseg.bundle.record import Calibration
from diffoseg.data.case import Case
from diffoseg.io.geometry import Geometry
from diffoseg.nodules.growth import Growth
from diffoseg.nodules.measuring import LEVEL, Measurement, Volume, calibration_features
from diffoseg.nodules.points import point_at

# With fewer training lesions, there is no shift, and the width follows the outlines' spread.
_LEAST_FOR_FORM, _PLAIN_WIDTH = 50, (0.05, 1, 0)
_LEAST_WIDTH, _MOST_RESCAN = 0.01, 5
# Of a simulated second scan: its pixels a side, its millimetres beyond the lesion, its added noise.
_SIDE, _BEYOND, _NOISE = 128, 4, 20.0


@dataclass(frozen=True)
class VolumeErrors:
    """Of one lesion.

    Attributes:
        logs: Each reader's log volume minus the model's. It is infinite if nothing was found.
    """

    patient: str
    features: np.ndarray
    logs: np.ndarray

    @classmethod
    def of(cls, found: Measurement, volumes: Sequence[float]) -> Self:
        patient = found.outliner.scan.patient
        if found.volume is None:
            return cls(patient, np.ones(3), np.full(len(volumes), np.inf))
        features = calibration_features(found.volumes, found.faintness)
        return cls(patient, features, np.log(np.divide(volumes, found.volumes.mean())))


def fitted_ranges(
    training: Sequence[VolumeErrors],
    held_out: Sequence[VolumeErrors],
    rescans: Sequence[Sequence[Volume]],
) -> Calibration | None:
    """The training lesions give the range its form, and those held out its width.

    Returns None if the model finds too few of those for any range to hold `LEVEL` of readers.

    Args:
        rescans: Each lesion's volumes in two scans, with a `noise` for a `rescan` of 1.
    """
    shift, width = np.zeros(3), np.array(_PLAIN_WIDTH, float)
    if len(found := [each for each in training if np.isfinite(each.logs).all()]) >= _LEAST_FOR_FORM:
        _, features, logs = _by_reader(found)
        # A solid lesion of whose outline the model has no doubt is not corrected.
        shift[1:] = _quantile_regression(features[:, 1:], logs, 0.5)
        width = _quantile_regression(features, np.abs(logs - features @ shift), LEVEL)
    patients, features, logs = _by_reader(held_out)
    scores = np.abs(logs - features @ shift) / np.maximum(features @ width, _LEAST_WIDTH)
    if math.isinf(scale := conformal_limit(scores.tolist(), patients, LEVEL)) or not rescans:
        return None

    def excess(rescan: float) -> float:
        pairs = ([replace(each, noise=rescan * each.noise) for each in pair] for pair in rescans)
        growths = [Growth.between(earlier, later) for earlier, later in pairs]
        return float(np.mean([growth.low <= 1 <= growth.high for growth in growths]) - LEVEL)

    rescan = 0 if excess(0) >= 0 else _MOST_RESCAN
    if excess(0) < 0 < excess(_MOST_RESCAN):
        rescan = brentq(excess, 0, _MOST_RESCAN)
    rounded = {"shift": shift.round(3), "width": (scale * width).round(3)}
    return Calibration.model_validate(rounded | {"rescan": round(rescan, 3)})


def scanned_twice(found: Measurement, random: np.random.Generator) -> list[Volume]:
    """The lesion's volumes in two simulated scans, or none if either misses it."""
    outliner, pair = found.outliner, []
    centre, slices = outliner.scan.geometry.index_at(found.middle), len(found.outline.inside)
    unit = Calibration(shift=(0, 0, 0), width=(0, 0, 0), rescan=1)
    for _ in range(2):
        scan, index = rescanned(outliner.scan, centre, slices, 1, random)
        again = Measurement(outliner.model, scan, point_at(scan, index))
        if again.volume is None:
            return []
        pair.append(Volume.of(again.volumes, math.prod(scan.geometry.spacing), 0, unit))
    return pair


def rescanned(
    scan: Case, centre: np.ndarray, slices: int, growth: float, random: np.random.Generator
) -> tuple[Case, np.ndarray]:
    """A block around a lesion of so many `slices`, and where its `centre` lies in that.

    Everything has `growth` times the volume, is moved by up to half a voxel, and has more noise.
    """
    spacing, zoom = scan.geometry.spacing, growth ** (1 / 3)
    shape = np.array([int(1.3 * slices) + 2 * int(_BEYOND / spacing[0]) + 3, _SIDE, _SIDE])
    moved = (shape - 1) / 2 + random.uniform(-0.5, 0.5, 3)
    box = tuple(
        slice(max(int(at - n), 0), int(at + n)) for at, n in zip(centre, shape, strict=True)
    )
    image = scan.block(box).clip(-1024).astype(np.float32)
    for axis, (size, old, new, side) in enumerate(zip(shape, centre, moved, box, strict=True), 1):
        length = image.shape[axis]
        places = ((np.arange(size) - new) / zoom + old - side.start).clip(0, length - 1)
        image = make_interp_spline(np.arange(length), image, min(length - 1, 3), axis=axis)(places)
    image = (image + random.normal(0, _NOISE, image.shape)).astype(np.int16)
    return Case(scan.id, scan.patient, image, {}, Geometry(spacing, True), scan.path), moved


def _by_reader(errors: Sequence[VolumeErrors]) -> tuple[list[str], np.ndarray, np.ndarray]:
    rows = [(each.patient, each.features, log) for each in errors for log in each.logs]
    patients, features, logs = zip(*rows, strict=True)
    return list(patients), np.array(features), np.array(logs)


def _quantile_regression(features: np.ndarray, values: np.ndarray, level: float) -> np.ndarray:
    def loss(weights: np.ndarray) -> float:
        excess = values - features @ weights
        return np.maximum(level * excess, (level - 1) * excess).mean()

    simplex = np.eye(features.shape[1] + 1, features.shape[1])
    return minimize(loss, simplex[-1], method="Nelder-Mead", options={"initial_simplex": simplex}).x
