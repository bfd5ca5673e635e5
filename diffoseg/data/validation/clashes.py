"""Problems that show only between cases: duplicates, and segments that change their label."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diffoseg.data.case import Case
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some


class Clash(NamedTuple):
    problem: DiffosegError
    cases: frozenset[str]


class Clashes:
    def __init__(self, *, duplicates: bool) -> None:
        self._wants_duplicates = duplicates
        self._duplicates: list[Clash] = []
        self._images: dict[bytes, tuple[str, str, dict[str, int]]] = {}
        # The cases and their paths, by segment name and label.
        self._legends: dict[str, dict[int, dict[str, Path]]] = {}

    def add(self, case: Case, *, is_blank: bool) -> None:
        for name, label in case.legend:
            self._legends.setdefault(name, {}).setdefault(label, {})[case.id] = case.path
        if self._wants_duplicates and not is_blank:
            self._check_duplicate(case)

    @property
    def legend(self) -> dict[int, set[str]]:
        """The segments' names that each label has."""
        names: dict[int, set[str]] = {}
        for name, places in self._legends.items():
            for label in places:
                names.setdefault(label, set()).add(name)
        return names

    def found(self) -> list[Clash]:
        legends, clashes = self._legends, list(self._duplicates)
        for name, places in legends.items():
            if len(places) > 1:
                (label, cases), (other, others) = sorted(places.items())[:2]
                problem = DiffosegError(
                    f"the segment {name!r} is label {other} in a mask of this case, "
                    f"but label {label} in a mask of {next(iter(cases.values()))}.",
                    f"Give each segment its label, with --set 'data.legend={{{name}: 1, ...}}'.",
                    next(iter(others.values())),
                )
                clashes.append(Clash(problem, frozenset().union(*places.values())))
        for label, names in self.legend.items():
            if len(names) > 1:
                listed = some(sorted(names))
                log.warning(f"{listed} are all read as label {label}. data.legend can part them.")
        return clashes

    def _check_duplicate(self, case: Case) -> None:
        """A patient's image may recur with another lesion's masks."""
        digest = hashlib.sha1(np.ascontiguousarray(case.image).data, usedforsecurity=False).digest()
        sizes = {rater: int(np.count_nonzero(mask)) for rater, mask in case.masks.items()}
        first, patient, earlier = self._images.setdefault(digest, (case.id, case.patient, sizes))
        other_lesion = any(earlier.get(rater, size) != size for rater, size in sizes.items())
        if first != case.id and (patient != case.patient or not other_lesion):
            problem = DiffosegError(
                f"the case {case.id} is a duplicate of {first}: their images are identical.",
                "Remove or merge one of them, or pass --set data.allow_duplicates=true.",
                case.path,
            )
            self._duplicates.append(Clash(problem, frozenset([first, case.id])))
