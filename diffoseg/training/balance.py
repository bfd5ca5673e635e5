"""`train.balance`: every group of cases gets an equal share of the patches."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from diffoseg.data.case_lists import attribute_named, groups_of, refuse_empty_groups
from diffoseg.data.dataset import Dataset
from diffoseg.utils.console import counted, log


def training_groups(dataset: Dataset, attributes: Sequence[str]) -> list[str]:
    """Each training case's group: a combination of values, or empty if one is missing."""
    training, columns = dataset.select("train"), []
    for asked in attributes:
        name = attribute_named(asked, (key for e in dataset.entries for key in e.attributes))
        values = [entry.attributes.get(name, "") for entry in training]
        groups = groups_of(name, values)
        refuse_empty_groups(name, groups, (e.attributes.get(name, "") for e in dataset.entries))
        columns.append([own and f"{name} {own}" for own in map(groups.name_of, values)])
    return [", ".join(row) if all(row) else "" for row in zip(*columns, strict=True)]


def balanced(weights: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """`weights` with the same sum in each group.

    The cases of no group keep their share, up to that of a group: a few would else be learnt by
    heart, and many would leave the groups nothing.
    """
    names, place = np.unique(groups, return_inverse=True)
    sums, known = np.bincount(place, weights), names != ""
    unknown = min(sums[~known].sum() / sums.sum(), 1 / len(names))
    shares = np.where(known, (1 - unknown) / max(known.sum(), 1), unknown)
    return weights * (shares / sums)[place]


def tell_shares(groups: Sequence[str]) -> None:
    times = dict(zip(groups, balanced(np.ones(len(groups)), groups) * len(groups), strict=True))
    log.info("train.balance draws each case of a group so many times as often as before:")
    for name, count in Counter(groups).most_common():
        log.info(f"  {name or 'no group'}: {counted(count, 'case')}, {times[name]:.2g} times")
