"""What a layout reports about a data set before any pixels are read."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffoseg.data.case import Case
from diffoseg.data.listing import composed
from diffoseg.data.options import DataOptions
from diffoseg.errors import DiffosegError
from diffoseg.files import safe_name

Reader = Callable[[DataOptions, bool], Case]


@dataclass(slots=True)
class Item:
    """One case.

    Attributes:
        read: Takes the options and whether to read the masks. It can be pickled, for workers.
        split: The split that the layout gives, if any.
        details: Facts that `prepare` keeps beside the case, such as LIDC's characteristics.
    """

    id: str
    patient: str
    read: Reader
    split: str | None = None
    attributes: Mapping[str, str] = field(default_factory=dict)
    details: Mapping[str, Any] | None = None


@dataclass
class Found:
    """A recognised data set.

    Attributes:
        folder: Where a splits.csv would lie.
        labels: The label values, where the layout fixes them.
        notes: What was decided, to tell the user.
        problems: What is wrong beyond any one case.
    """

    layout: str
    folder: Path
    items: list[Item]
    raters: Sequence[str]
    lidc: bool = False
    ranked: bool = False
    labels: tuple[int, ...] | None = None
    notes: list[str] = field(default_factory=list)
    problems: list[DiffosegError] = field(default_factory=list)


def refuse(error: DiffosegError, options: DataOptions, with_masks: bool) -> Case:
    """The reader of a case that is known to be broken, so that only that case fails."""
    raise error


def case_id(*parts: str) -> str:
    """`parts` as one visible folder name."""
    name = safe_name(composed("_".join(parts)))
    return f"%2E{name[1:]}" if name.startswith(".") else name


def shortest_ids(names: Sequence[Sequence[str]]) -> list[str]:
    """An id for each path: its last part, or all its parts where the last is shared."""
    counts = Counter(case_id(parts[-1]).casefold() for parts in names)
    ids = [
        case_id(parts[-1]) if counts[case_id(parts[-1]).casefold()] == 1 else case_id(*parts)
        for parts in names
    ]
    taken: set[str] = set()
    for index, name in enumerate(ids):
        copy = 1
        while ids[index].casefold() in taken:
            copy += 1
            ids[index] = f"{name}_{copy}"
        taken.add(ids[index].casefold())
    return ids
