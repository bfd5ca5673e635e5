"""Clicks: pixels whose class is known, as evidence about those around them."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from diffoseg.utils.boxes import ball_radius, box_around

# The log odds that a click's class gets at least. With none, it would lie on the outline itself.
_MARGIN = 1.5
# Against log odds beyond these, the margin alone would turn no pixel but the click's own.
_SURE, _OVERSHOOT = 6, 0.4
# A click's reach is a Gaussian's sigma, in pixels: the least, and a share of the nearby radius.
_LEAST_SIGMA, _SIGMA_BY_RADIUS, _NEARBY = 2.0, 0.4, 24
# In sigmas: the gap to a click of another class, and where the Gaussian is cut off.
_GAP, _TAIL = 1.5, 4
# What a component's disagreeing with a click leaves of its weight. It can still bend to fit.
_BENDING = 0.2


def obeying(logits: Tensor, clicks: np.ndarray) -> Tensor:
    """(N, K, *S) logits, each raised by the smooth bumps that give every click its class.

    Args:
        clicks: (*S) classes, and -1 where they are unknown.
    """
    places = np.argwhere(clicks >= 0)
    values, classes = logits.float().numpy(force=True).copy(), clicks[*places.T]
    masks, gaps = values[:, 1:].max(1) > values[:, 0], _gaps(places, classes)
    vote = masks.sum(0) / max(masks.reshape(len(masks), -1).any(1).sum(), 1)
    # A bump's tail can undo a little of an earlier one, which the second round restores.
    for _ in range(2):
        lacking = _lacking(values, places, classes).max(0)
        for index in np.argsort(-lacking, kind="stable")[: np.count_nonzero(lacking > 1e-3)]:
            own = slice(index, index + 1)
            if not (heights := _lacking(values, places[own], classes[own])[:, 0]).any():
                continue
            place = places[index]
            radius = ball_radius(vote[box_around(place, _NEARBY)].sum(), len(place))
            sigma = min(_LEAST_SIGMA + _SIGMA_BY_RADIUS * radius, gaps[index] / _GAP)
            box = box_around(place, int(_TAIL * sigma))
            sides = zip(clicks.shape, box, place, strict=True)
            squares = sum(np.ix_(*((np.arange(n)[side] - at) ** 2 for n, side, at in sides)))
            bump = np.exp(-squares / (2 * sigma**2))
            heights += _OVERSHOOT * np.maximum(heights - _SURE, 0)
            # A click that only changes a lesion's class leaves the lesion's outline as it is.
            leading = values[:, :, *place].argmax(1)
            renamed = (leading > 0) & (classes[index] > 0) & (leading != classes[index])
            near = values[:, :, *box]
            before = near[renamed, 1:].max(1, keepdims=True)
            near[:, classes[index]] += np.multiply.outer(heights, bump)
            near[renamed, 1:] += before - near[renamed, 1:].max(1, keepdims=True)
    # Only where clicks of two classes crowd each other is any left.
    values[:, classes, *places.T] += _lacking(values, places, classes)
    return torch.from_numpy(values).to(logits.device)


def weights_given(log_weights: Tensor, logits: Tensor, clicks: np.ndarray) -> Tensor:
    """Bayes' rule for the (1 + J,) log weights of the empty mask and of (J, K, *S) components."""
    places = np.argwhere(clicks >= 0)
    classes = clicks[*places.T].astype(int)
    agreeing = logits[:, :, *places.T].softmax(1)[:, classes, range(len(places))]
    likelihood = ((agreeing + _BENDING) / (1 + _BENDING)).log().sum(1)
    shapes = (log_weights[1:] + likelihood).log_softmax(0)
    # A click beside the lesion corrects its outline. It tells against the lesion itself only as
    # far as every component marks that pixel.
    shapes = shapes + log_weights[1:].logsumexp(0) + likelihood.max()
    empty = log_weights[:1] - (torch.inf if classes.any() else 0)
    return torch.cat([empty, shapes]).log_softmax(0)


def _lacking(values: np.ndarray, places: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """(N, clicks): how far each click's class falls short of the margin."""
    at, each = values[:, :, *places.T], np.arange(len(places))
    own = at[:, classes, each]
    at[:, classes, each] = -np.inf
    return np.maximum(_MARGIN + at.max(1) - own, 0)


def _gaps(places: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each click's distance to the nearest of another class."""
    gaps = np.full(len(places), np.inf)
    for label in np.unique(classes):
        if not (own := classes == label).all():
            gaps[own] = KDTree(places[~own]).query(places[own])[0]
    return gaps
