"""What shows only over many masks: duplicates, copies, and labels or raters that were not meant."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diffoseg.data.case import LABEL_MAP, Case
from diffoseg.data.dataset import Dataset
from diffoseg.data.options import set_flag
from diffoseg.data.reading.legends import is_default_name
from diffoseg.data.reading.masks import MAX_CLASSES, labels_in
from diffoseg.data.structure_names import structure_identity
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some

# Something is rare if it occurs at most this often, and in at most this share of its chances.
_RARE_COUNT, _RARE_SHARE = 3, 0.15
# Smaller outlines can be identical by chance.
_FEWEST_PIXELS = 100

Pair = tuple[str, str]


class Clash(NamedTuple):
    problem: DiffosegError
    cases: frozenset[str]


class Clashes:
    """Duplicate images, and segments that change their label. `legend` has each label's names."""

    def __init__(self) -> None:
        self.legend: dict[int, set[str]] = {}
        self._duplicates: list[Clash] = []
        self._images: dict[bytes, tuple[str, str, dict[str, int]]] = {}
        # The cases and their paths, by segment name and label.
        self._legends: dict[str, dict[int, dict[str, Path]]] = {}

    def add_legend(self, case: Case) -> None:
        for name, label in case.legend:
            self.legend.setdefault(label, set()).add(name)
            self._legends.setdefault(name, {}).setdefault(label, {})[case.id] = case.path

    def found(self, *, named: bool) -> list[Clash]:
        """`named` says that a legend has given each name its label."""
        legends, clashes = self._legends, list(self._duplicates)
        for name, places in legends.items():
            if len(places) > 1:
                (label, cases), (other, others) = sorted(places.items())[:2]
                flag = set_flag("legend", {each: label for label, each in enumerate(legends, 1)})
                problem = DiffosegError(
                    f"the segment {name!r} is label {other} in a mask of this case, "
                    f"but label {label} in a mask of {next(iter(cases.values()))}.",
                    f"Give each segment the label that the other masks use for it, as with {flag}.",
                    next(iter(others.values())),
                )
                clashes.append(Clash(problem, frozenset().union(*places.values())))
        if len(clashes) > len(self._duplicates):
            return clashes
        for label, names in self.legend.items():
            given = sorted(name for name in names if name[0] != "#" and not is_default_name(name))
            if len(set(map(structure_identity, given))) > 1 and not named:
                cases = {case: path for n in given for case, path in legends[n][label].items()}
                flag = set_flag("legend", dict.fromkeys(given, label))
                problem = DiffosegError(
                    f"the segments {some(given)} all have the label {label}.",
                    f"If they are one class, pass {flag}. If not, give each its label.",
                    next(iter(cases.values())),
                )
                clashes.append(Clash(problem, frozenset(cases)))
            elif len(names) > 1 and not named:
                listed = some(sorted(names))
                log.warning(f"{listed} are all read as label {label}. data.legend can part them.")
        return clashes

    def add_image(self, case: Case) -> None:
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


class LabelUsage:
    """Which raters and labels occur, how often, and where they were first seen."""

    def __init__(self) -> None:
        self._cases = 0
        self._by_rater: dict[str, set[int]] = defaultdict(set)
        self._counts: Counter[str | int] = Counter()
        self._places: dict[str | int, list[str]] = defaultdict(list)
        self._black_and_white: list[str] = []

    @property
    def labels(self) -> tuple[int, ...]:
        return tuple(sorted({0}.union(*self._by_rater.values())))

    def add(self, case: Case) -> None:
        self._cases += 1
        self._black_and_white += [f"{rater} in {case.id}" for rater in case.black_and_white]
        for rater, mask in case.masks.items():
            labels = labels_in(mask)
            self._by_rater[rater].update(labels)
            self._note(rater, case.id)
            for label in labels:
                self._note(label, f"{rater} in {case.id}")

    def _note(self, what: str | int, place: str) -> None:
        self._counts[what] += 1
        if self._counts[what] <= _RARE_COUNT:
            self._places[what].append(place)

    def problems(self, dataset: Dataset) -> Iterator[DiffosegError]:
        path, count, over = dataset.path, len(self.labels), f"over the limit of {MAX_CLASSES}."
        if dataset.structures:  # Their labels are diffoseg's own, so only the count can be wrong.
            if count > MAX_CLASSES:
                fix = "Choose fewer with --set data.structures=A,B."
                yield DiffosegError(f"the structures overlap in {count} ways, {over}", fix, path)
            return
        if count > MAX_CLASSES:
            fix = "Label classes, not single objects."
            yield DiffosegError(f"the masks hold {count} labels, {over}", fix, path)
        if 255 in self.labels and self._black_and_white:
            yield DiffosegError(
                f"255 is one of several labels, but the masks of {some(self._black_and_white, 3)} "
                "hold only 0 and 255, and so could be binary.",
                "Give that class another number in every mask. If all labels mean one structure, "
                "pass --set data.threshold=1.",
                path,
            )
        elif self._one_label_each:
            used = [f"{rater} {min(own)}" for rater, own in self._by_rater.items() if own]
            yield DiffosegError(
                f"each rater uses one label, but not the same: {some(used)}.",
                "If they mean one structure, pass --set data.threshold=1. "
                "If not, save each as RATER/STRUCTURE.nii.gz.",
                path,
            )

    @property
    def _one_label_each(self) -> bool:
        return len(self.labels) > 2 and all(len(own) < 2 for own in self._by_rater.values())

    def warn(self, *, of_labels: bool) -> None:
        if rare := [rater for rater in self._by_rater if self._is_rare(rater, self._cases)]:
            places = [f"{rater} ({some(self._places[rater])})" for rater in rare]
            log.warning(
                f"these raters read very few cases: {some(places)}. If one is a mistyped name or "
                "a stray file, rename or remove it, or list the raters with --set data.raters=A,B."
            )
        if not of_labels or self._one_label_each:
            return
        commonest = max((self._counts[label] for label in self.labels), default=0)
        for label in (label for label in self.labels[1:] if self._is_rare(label, commonest)):
            also = " (a mask of only 0 and 255 is read so too)" if label == 1 else ""
            log.warning(
                f"the label {label}{also} is only in the masks of {some(self._places[label])}. "
                "It counts as a class of its own. If it is a slip, relabel those masks."
            )
        for rater, own in self._by_rater.items():
            others = set().union(*(each for name, each in self._by_rater.items() if name != rater))
            if own and others and own.isdisjoint(others):
                log.warning(
                    f"{rater} uses the labels {sorted(own)} and the other raters {sorted(others)}. "
                    "If they mean one structure, pass --set data.threshold=1."
                )

    def _is_rare(self, what: str | int, chances: int) -> bool:
        return self._counts[what] <= min(_RARE_COUNT, _RARE_SHARE * chances)


class Place(NamedTuple):
    case: str
    structure: str

    def __str__(self) -> str:
        return f"{self.structure} in {self.case}" if self.structure else self.case


class Copies:
    """Raters whose outlines are identical, which two people's hardly ever are."""

    def __init__(self) -> None:
        self._shared: Counter[Pair] = Counter()
        self._identical: dict[Pair, list[tuple[Place, int]]] = defaultdict(list)

    def add(self, case: Case) -> None:
        for bit, name in enumerate(case.structure_names or [LABEL_MAP]):
            regions = case.regions(name)
            own = (rater for rater in regions if not case.undrawn.get(rater, 0) >> bit & 1)
            drawn = sorted(rater for rater in own if regions[rater].inside.size)
            for pair in combinations(drawn, 2):
                one, other = (regions[rater] for rater in pair)
                is_same = one.box == other.box and np.array_equal(one.inside, other.inside)
                if is_same and one.contours and other.contours:
                    is_same = one.contours.is_like(other.contours)
                self.note(pair, Place(case.id, name), one.size if is_same else None)

    def note(self, pair: Pair, place: Place, size: int | None) -> None:
        """Both have outlined something at `place`. `size` is given if the two are identical."""
        self._shared[pair] += 1
        if size is not None:
            self._identical[pair].append((place, size))

    def by_pair(self) -> dict[Pair, list[Place]]:
        """The identical outlines that chance does not explain."""
        found = {}
        for pair, identical in self._identical.items():
            is_all = len(identical) == self._shared[pair]
            if telling := [place for place, size in identical if is_all or size >= _FEWEST_PIXELS]:
                found[pair] = telling
        return found

    def found(self) -> list[str]:
        return [
            f"{one} and {other} are identical in {len(places)} of {self._shared[one, other]} "
            f"outlines, so one is a copy: {some(list(map(str, places)), 3)}."
            for (one, other), places in self.by_pair().items()
        ]
