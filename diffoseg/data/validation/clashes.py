"""Problems that show only between cases: duplicates, and segments that change their label."""

import hashlib
import json
import shlex
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diffoseg.data.case import Case
from diffoseg.data.reading.legends import is_default_name
from diffoseg.data.structure_names import structure_identity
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

    def found(self, *, named: bool) -> list[Clash]:
        """Args:
        named: A legend has given each name its label.
        """
        legends, clashes = self._legends, list(self._duplicates)
        for name, places in legends.items():
            if len(places) > 1:
                (label, cases), (other, others) = sorted(places.items())[:2]
                example = json.dumps({each: label for label, each in enumerate(legends, 1)})
                problem = DiffosegError(
                    f"the segment {name!r} is label {other} in a mask of this case, "
                    f"but label {label} in a mask of {next(iter(cases.values()))}.",
                    "Give each segment the label that the other masks use for it, as with "
                    f"--set {shlex.quote(f'data.legend={example}')}.",
                    next(iter(others.values())),
                )
                clashes.append(Clash(problem, frozenset().union(*places.values())))
        if len(clashes) > len(self._duplicates):
            return clashes
        for label, names in self.legend.items():
            given = sorted(name for name in names if name[0] != "#" and not is_default_name(name))
            if len(set(map(structure_identity, given))) > 1 and not named:
                cases = {case: path for n in given for case, path in legends[n][label].items()}
                example = shlex.quote(f"data.legend={json.dumps(dict.fromkeys(given, label))}")
                problem = DiffosegError(
                    f"the segments {some(given)} all have the label {label}.",
                    f"If they are one class, pass --set {example}. If not, give each its label.",
                    next(iter(cases.values())),
                )
                clashes.append(Clash(problem, frozenset(cases)))
            elif len(names) > 1 and not named:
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
