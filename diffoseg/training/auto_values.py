"""What the rules for `auto` settings share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffoseg.bundle.pipeline import resampling
from diffoseg.bundle.spec import DatasetFingerprint
from diffoseg.config import Config
from diffoseg.data.validation.statistics import CaseStats
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError

# The optional parts of a network, with what each needs.
PARTS = {
    "network.spotter": "the fast network, and input.position=centre",
    "prompts.given": "the fast network, and cases that two raters read",
}


def filled(config: Config, values: dict[str, Any]) -> Config:
    current = config.flat()
    return config.updated({key: value for key, value in values.items() if current[key] == "auto"})


def where_possible(config: Config, key: str, possible: bool) -> Config:
    """Switch on a part that is on `auto`. It may be on already, from a run on other data."""
    if config.flat()[key] is True and not possible:
        log.info("%s cannot be on, because it needs %s.", key, PARTS[key])
        return config.updated({key: False})
    return filled(config, {key: possible})


def check_axes(key: str, value: Sequence[float] | None, dims: int) -> None:
    if value is not None and len(value) != dims:
        raise DiffosegError(
            f"{key} is {list(value)}, but the model has {dims} spatial axes.",
            f"Give {dims} numbers, or change input.spatial_dims.",
        )


def lesion_extents(cases: Sequence[CaseStats], dims: int) -> np.ndarray:
    """The sides of each lesion's bounding box, in its own pixels."""
    return np.array([[side.stop - side.start for side in c.box[-dims:]] for c in cases if c.box])


def case_zooms(
    config: Config, fingerprint: DatasetFingerprint, cases: Sequence[CaseStats]
) -> np.ndarray:
    """(cases, axes): how much larger each case is on the model's grid."""
    shape_for = resampling(config.input, fingerprint).build().shape_for
    shapes = [shape_for(case.shape, case.spacing if case.physical else None) for case in cases]
    return np.divide(shapes, [case.shape for case in cases])[:, -config.input.spatial_dims :]
