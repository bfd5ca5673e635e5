"""Which cases to make: each one's source and attributes, and whether the data has any like it."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, product

import numpy as np
from scipy.spatial import KDTree

from diffoseg.counterfactuals.variables import Variable, encoded
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.groups import MOST_GROUPS, Groups
from diffoseg.utils.names import folded

# A training case's index, and values by their variable's index.
Setting = tuple[int, dict[int, float]]

_NEIGHBOURS, _USUAL = 32, 0.95
# In standard deviations. Nearer than this to a training case is never outside the data.
_NEAR = 0.5


@dataclass(frozen=True)
class Request:
    """Attributes:
    source: The index of a training case.
    old, new: The variables' values in that case, and in the one to make.
    outside: Why the training cases do not show what it should look like, if they do not.
    """

    id: str
    source: int
    old: np.ndarray
    new: np.ndarray
    outside: str


def variable_index(variables: Sequence[Variable], name: str) -> int:
    if (key := folded(name)) not in (names := [each.name for each in variables]):
        fix = f"{suggest(key, names)} For another, train a generator with --attribute."
        raise DiffosegError(f"the generator has no attribute {name!r}.", fix)
    return names.index(key)


def settings_in(variables: Sequence[Variable], do: Mapping[str, object]) -> dict[int, float]:
    settings: dict[int, float] = {}
    for name, text in do.items():
        if (index := variable_index(variables, name)) in settings:
            raise DiffosegError(f"--do sets {variables[index].name} twice.", "Give one value.")
        settings[index] = variables[index].asked(str(text))
    return settings


def to_balance(
    variables: Sequence[Variable],
    cohort: np.ndarray,
    indices: Sequence[int],
    count: int | None,
    rng: np.random.Generator,
) -> Iterator[Setting]:
    """Fill each group up to the largest, or with `count` cases, the smallest first."""
    columns = [_groups(variables[index], cohort[:, index]) for index in indices]
    if (total := math.prod(len(set(own)) for own in columns)) > MOST_GROUPS:
        cause = f"those attributes make {total} groups, and the limit is {MOST_GROUPS}."
        raise DiffosegError(cause, "Balance fewer at once.")
    groups, sizes = np.stack(columns, 1), Counter(zip(*columns, strict=True))
    smallest = sorted((sizes[cell], cell) for cell in product(*map(set, columns)))
    if not (count := count or sum(smallest[-1][0] - size for size, _ in smallest)):
        fix = "Ask for some with --count, or set an attribute with --do."
        raise DiffosegError("the groups are equal already, so there is no case to make.", fix)
    # The other groups' cases take turns, since a rare group lacks their variety.
    sources = {
        cell: cycle(rng.permutation(np.flatnonzero((groups != cell).any(1))).tolist())
        for _, cell in smallest
    }
    for _ in range(count):
        size, cell = smallest[0]
        heapq.heapreplace(smallest, (size + 1, cell))
        source, settings = next(sources[cell]), {}
        for index, own, group in zip(indices, columns, cell, strict=True):
            donor = source if own[source] == group else rng.choice(np.flatnonzero(own == group))
            settings[index] = cohort[donor, index]
        yield source, settings


def _groups(variable: Variable, values: np.ndarray) -> np.ndarray:
    """Each case's, as a number."""
    texts = [*map(variable.text_of, values)]
    groups = Groups(variable.categories) if variable.categories else Groups.of(texts)
    found = np.array([groups.names.index(groups.name_of(text)) for text in texts])
    if empty := [name for index, name in enumerate(groups.names) if index not in found]:
        cause = f"there is no training case whose {variable.name} is {empty[0]!r}."
        raise DiffosegError(cause, f"Make such cases with --do {variable.name}=VALUE.")
    if len(groups.names) < 2:
        cause = f"{variable.name} is {groups.names[0]} in every training case."
        raise DiffosegError(cause, "Choose an attribute with two groups or more.")
    return found


def outside_the_data(
    variables: Sequence[Variable], cohort: np.ndarray, patients: Sequence[str], asked: np.ndarray
) -> list[str]:
    """For each row of `asked`, why it is outside, or nothing.

    A combination is outside if it is further from every training case than 95% of those are from
    another patient's.
    """
    tree, owners = KDTree(encoded(variables, cohort)), np.array(patients)
    distances, places = tree.query(tree.data, list(range(1, min(_NEIGHBOURS, len(cohort)) + 1)))
    others = np.where(owners[places] != owners[:, None], distances, distances[:, -1:]).min(1)
    is_far = tree.query(encoded(variables, asked))[0] > max(np.quantile(others, _USUAL), _NEAR)
    reasons = []
    for row, far in zip(asked, is_far, strict=True):
        beyond = [
            f"{each.name} is not within {each.low:.4g} to {each.high:.4g}"
            for each, value in zip(variables, row, strict=True)
            if not (each.categories or each.holds(value))
        ]
        reasons.append(
            " and ".join(beyond) or "no training case has attributes like these" * bool(far)
        )
    return reasons
