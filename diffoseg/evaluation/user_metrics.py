"""Scores of the user's own: metric(samples, raters) -> (B,)."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from diffoseg.evaluation.measures import MEASURES
from diffoseg.metrics.packing import PackedMasks
from diffoseg.utils.errors import DiffosegError

UserMetrics = Mapping[str, Callable[[torch.Tensor, torch.Tensor], Any]]

_COLUMNS = ("case", "patient", "convention", "samples", "sampling", "leakage")
_CONTRACT = (
    "A metric takes samples (B, N, *S) and raters (B, M, *S), and returns one number for each "
    "case: (B,). NaN leaves a case out."
)


def checked_metrics(metrics: UserMetrics | None) -> UserMetrics:
    if metrics is not None and not isinstance(metrics, Mapping):
        raise DiffosegError("metrics has no names.", 'Write metrics={"mine": my_metric}.')
    for name, metric in (metrics or {}).items():
        if not isinstance(name, str) or not name.strip() or name in (*MEASURES, *_COLUMNS):
            cause = f"a metric cannot be called {name!r}, which is empty or taken."
            raise DiffosegError(cause, "Give it another name.")
        if isinstance(metric, type) or not callable(metric):
            raise DiffosegError(f"the metric {name!r} is not a function.", _CONTRACT)
    return dict(metrics or {})


def user_scores(
    metrics: UserMetrics, samples: PackedMasks, raters: PackedMasks
) -> Iterator[tuple[str, float]]:
    """Each metric gets its own int8 batches of one case, with the raters who read that case."""
    for name, metric in metrics.items():
        result = metric(_batch(samples), _batch(raters))
        try:
            value = torch.as_tensor(result).detach().double()
        except (TypeError, ValueError, RuntimeError):
            cause = f"the metric {name!r} returned a {type(result).__name__}."
            raise DiffosegError(cause, _CONTRACT) from None
        if value.numel() != 1 or value.isinf().any():
            got = "an infinite value" if value.numel() == 1 else f"the shape {tuple(value.shape)}"
            raise DiffosegError(f"the metric {name!r} returned {got} for one case.", _CONTRACT)
        yield name, float(value)


def _batch(masks: PackedMasks) -> torch.Tensor:
    batch = np.empty((1, len(masks), *masks.shape), np.int8)
    for index, mask in enumerate(batch[0]):
        mask[...] = masks.labels(index)
    return torch.from_numpy(batch)
