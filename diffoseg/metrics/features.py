"""A user's feature of an image within a mask, such as its mean, over a set of masks."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from diffoseg.utils.errors import DiffosegError

Features = Mapping[str, Callable[..., Any]]

CONTRACT = (
    "A feature is a function whose arguments are called image and mask, and perhaps spacing. It "
    "takes a (C, *S) array and (*S) booleans, and returns one number."
)


def is_feature(function: Callable[..., Any]) -> bool:
    return {"image", "mask"} <= _arguments(function)


def as_numbers(image: np.ndarray) -> np.ndarray:
    """Integers would overflow in a user's squares. No feature may change the next one's image."""
    image = image.astype(np.result_type(image.dtype, np.float32))
    image.flags.writeable = False
    return image


def feature_values(
    name: str,
    feature: Callable[..., Any],
    image: np.ndarray,
    masks: Iterable[np.ndarray],
    spacing: Sequence[float],
) -> list[float]:
    """One for each mask. It is NaN for an empty one, which the feature is never given."""
    extra = {"spacing": tuple(spacing)} if "spacing" in _arguments(feature) else {}
    values = []
    for mask in masks:
        value: Any = feature(image=image, mask=mask, **extra) if mask.any() else math.nan
        value = value.item() if math.prod(getattr(value, "shape", (2,))) == 1 else value
        if not isinstance(value, Real) or math.isinf(value):
            got = value if isinstance(value, Real) else f"a {type(value).__name__}"
            raise DiffosegError(f"the feature {name!r} returned {got}.", CONTRACT)
        values.append(float(value))
    return values


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float]:
    """Of those that are not NaN. The standard deviation needs two."""
    own = [value for value in values if not math.isnan(value)]
    mean = float(np.mean(own)) if own else math.nan
    return mean, float(np.std(own, ddof=1)) if len(own) > 1 else math.nan


def _arguments(function: Callable[..., Any]) -> set[str]:
    try:
        return set(inspect.signature(function).parameters)
    except ValueError:  # Some built-in functions have none to show.
        return set()
