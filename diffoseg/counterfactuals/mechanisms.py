"""How attributes follow from their causes, and what the others become when one is set.

A number is `location(causes) + scale(causes) * noise`. A category is the largest of
`logits(causes) + Gumbel noise`. Each function adds up a smooth curve of each cause.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import optimize, special

from diffoseg.counterfactuals.variables import Variable, encoded

# Bumps at these standardised values bend a straight line, which carries on beyond the data.
_BUMPS = np.linspace(-2, 2, 7)
_BUMP_WIDTH = 0.7
# Deviations of the weights' normal priors: for the intercept, a slope and a bump.
_LOCATION_PRIOR, _SCALE_PRIOR, _LOGIT_PRIOR = (10, 3, 0.2), (10, 0.2, 0.2), (10, 3, 0.7)
# As a variance, or an effect with no noise would have a likelihood without bound.
_LEAST_NOISE = 1e-4
_DONORS, _DONOR_SHARE = 10, 0.02


def fitted(variables: Sequence[Variable], values: np.ndarray, known: np.ndarray) -> list[Variable]:
    """Each mechanism, from the cases whose effect is `known`. Their causes may be predicted."""
    result = []
    for index, variable in enumerate(variables):
        if variable.causes:
            rows = values[known[:, index]]
            basis, kinds = _basis(variables, variable, rows)
            weights = _fit(variable, basis, kinds, variable.encoded(rows[:, index]))
            variable = variable.updated({"mechanism": weights.tolist()})
        result.append(variable)
    return result


def _basis(
    variables: Sequence[Variable], effect: Variable, values: np.ndarray
) -> tuple[np.ndarray, list[int]]:
    """(cases, terms), and whether each term is the intercept, a slope or a bump."""
    terms, kinds = [np.ones((len(values), 1))], [0]
    for cause, own in zip(variables, values.T, strict=True):
        if cause.name in effect.causes:
            terms.append(plain := cause.encoded(own))
            kinds += [1] * cause.width
            if not cause.categories:
                terms.append(np.exp(-(((plain - _BUMPS) / _BUMP_WIDTH) ** 2) / 2))
                kinds += [2] * len(_BUMPS)
    return np.hstack(terms), kinds


def _fit(effect: Variable, basis: np.ndarray, kinds: list[int], target: np.ndarray) -> np.ndarray:
    """The most probable (terms, outputs) weights."""
    priors = [_LOGIT_PRIOR] * effect.width if effect.categories else [_LOCATION_PRIOR, _SCALE_PRIOR]
    deviations = np.transpose(priors)[kinds]

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(deviations.shape)
        outputs = basis @ weights
        if effect.categories:
            logs = special.log_softmax(outputs, 1)
            total, slopes = -(target * logs).sum(), np.exp(logs) - target
        else:
            error, log_scale = outputs[:, 0] - target[:, 0], outputs[:, 1].clip(-20, 20)
            precision = np.exp(-2 * log_scale)
            squares = (error**2 + _LEAST_NOISE) * precision
            total = (squares / 2 + log_scale).sum()
            slopes = np.stack([error * precision, 1 - squares], 1)
        gradient = basis.T @ slopes + weights / deviations**2
        return total + ((weights / deviations) ** 2).sum() / 2, gradient.ravel()

    found = optimize.minimize(loss, np.zeros(deviations.size), jac=True, method="L-BFGS-B")
    return found.x.reshape(deviations.shape)


def conditioned(
    variables: Sequence[Variable],
    old: np.ndarray,
    settings: Mapping[int, float],
    conditioning: str,
    cohort: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """One case's values once some are set, by their index. `cohort` has the training cases'."""
    new = old.copy()
    if conditioning == "undirected":
        new = _donor(variables, settings, cohort, rng)
    new[[*settings]] = [*settings.values()]
    for index, variable in enumerate(variables) if conditioning == "causal" else ():
        changed = {each.name for each, same in zip(variables, old == new, strict=True) if not same}
        if index not in settings and changed.intersection(variable.causes):
            before, after = (
                _basis(variables, variable, np.stack([old, new]))[0] @ variable.mechanism
            )
            new[index] = _counterfactual(variable, old[index], before, after, rng)
    return new


def _counterfactual(
    effect: Variable, value: float, before: np.ndarray, after: np.ndarray, rng: np.random.Generator
) -> float:
    """What the noise that gave `value` gives with other causes."""
    if effect.categories:
        # Gumbel numbers given their largest: that is Gumbel itself, and cuts the others off.
        before = special.log_softmax(before)
        top = rng.gumbel()
        drawn = -np.logaddexp(-top, -(before + rng.gumbel(size=len(before))))
        drawn[int(value)] = top
        return float((drawn - before + after).argmax())
    noise = ((value - effect.mean) / effect.deviation - before[0]) / np.exp(before[1])
    value = effect.mean + effect.deviation * (after[0] + np.exp(after[1]) * noise)
    return float(np.clip(value, effect.low, effect.high))


def _donor(
    variables: Sequence[Variable],
    settings: Mapping[int, float],
    cohort: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """The values of one of the training cases that are nearest to the `settings`."""
    own = [variables[index] for index in settings]
    gaps = encoded(own, cohort[:, [*settings]]) - encoded(own, np.array([[*settings.values()]]))
    of_categories = np.repeat([bool(v.categories) for v in own], [v.width for v in own])
    misses = np.abs(gaps[:, of_categories]).sum(1)
    distances = np.where(misses > misses.min(), np.inf, (gaps[:, ~of_categories] ** 2).sum(1))
    count = min(max(_DONORS, int(_DONOR_SHARE * len(cohort))), np.isfinite(distances).sum())
    reach = np.partition(distances, count - 1)[count - 1]
    return cohort[rng.choice(np.flatnonzero(distances <= reach))].copy()
