"""What the count, size and thickness of the marked objects say about a model's settings."""

import math
from collections.abc import Sequence

import numpy as np

from diffoseg.data.validation.statistics import CaseStats
from diffoseg.utils.boxes import round_up

# In pixels of the model's grid. Raters' outlines differ by more than a seventh of an object.
_THICKNESS = 7
_COMMON_SIDE = 96
# A network of vessels is one object, but spans many times its own thickness.
_SPANS = 20
_CROWDED = 0.005
# Raters who add or leave out whole parts cross once at most. Real panels cross 9 times or more.
_CROSSINGS = 3
_RARE = 0.1


def _marked(cases: Sequence[CaseStats]) -> list[CaseStats]:
    return [case for case in cases if case.box]


def _span(case: CaseStats) -> int:
    return max(side.stop - side.start for side in (case.box or ())[-2:])


def has_thin_objects(cases: Sequence[CaseStats]) -> bool:
    """Whether in most images a typical object is long and thin."""
    thin = [c.object_size > _SPANS * c.thickness ** len(c.shape) for c in _marked(cases)]
    return bool(np.mean(thin) > 0.5)


def has_many_objects(cases: Sequence[CaseStats]) -> bool:
    """Whether most images hold several objects, or a thin one with many branches."""
    return bool(np.mean([c.objects > 1 for c in _marked(cases)]) > 0.5) or has_thin_objects(cases)


def differ_locally(cases: Sequence[CaseStats], dims: int) -> bool:
    """Whether raters outline the same lesion, and cross each other's outlines again and again."""
    crossings = np.median([case.crossings for case in _marked(cases)])
    return bool(crossings >= _CROSSINGS and np.mean([can_miss(c, dims) for c in cases]) < _RARE)


def can_miss(case: CaseStats, dims: int) -> bool:
    """Whether the model sees an empty mask in this case, as it does in a volume's slices."""
    return bool(case.empty) or len(case.shape) > dims


def is_crowded(cases: Sequence[CaseStats]) -> bool:
    """Whether patches from anywhere meet enough objects. Aiming at them would bias the vote."""
    return bool(np.mean([case.union_size / math.prod(case.shape) for case in cases]) > _CROWDED)


def coarsening(cases: Sequence[CaseStats]) -> float:
    """How many times larger a pixel may be, for objects to stay several pixels thick."""
    return float(np.median([case.thickness for case in _marked(cases)]) / _THICKNESS)


def common_size(cases: Sequence[CaseStats], dims: int) -> tuple[int, ...] | None:
    """One size for pictures that are cropped to their object, and so vary in size as it does."""
    marked = _marked(cases)
    if any(case.physical or len(case.shape) != 2 for case in cases) or dims != 2:
        return None
    sides, spans = np.log([max(c.shape) for c in marked]), np.log([_span(c) for c in marked])
    varied = np.ptp(np.quantile(sides, [0.1, 0.9])) > math.log(1.5)
    if not varied or (spans - sides).std() > 0.7 * spans.std():
        return None
    shape = np.median([case.shape for case in cases], axis=0)
    shape = shape * min(_COMMON_SIDE / shape.max(), 1)
    return tuple(round_up(round(side), 8) for side in shape)
