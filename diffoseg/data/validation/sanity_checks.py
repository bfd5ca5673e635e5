"""Labels and raters in data that reads cleanly, but is probably not what was meant."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from diffoseg.data.case import Case
from diffoseg.data.reading.masks import labels_in
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import some

# Something is rare if it occurs at most this often, and in at most this share of its chances.
_RARE_COUNT, _RARE_SHARE = 3, 0.15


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

    def problems(self, path: Path) -> Iterator[DiffosegError]:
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
        self._warn_of_rare_raters()
        if not of_labels or self._one_label_each:
            return
        self._warn_of_rare_labels()
        for rater, own in self._by_rater.items():
            others = set().union(*(each for name, each in self._by_rater.items() if name != rater))
            if own and others and own.isdisjoint(others):
                log.warning(
                    f"{rater} uses the labels {sorted(own)} and the other raters {sorted(others)}. "
                    "If they mean one structure, pass --set data.threshold=1."
                )

    def _is_rare(self, what: str | int, chances: int) -> bool:
        return self._counts[what] <= min(_RARE_COUNT, _RARE_SHARE * chances)

    def _warn_of_rare_raters(self) -> None:
        rare = [rater for rater in self._by_rater if self._is_rare(rater, self._cases)]
        if rare:
            places = [f"{rater} ({some(self._places[rater])})" for rater in rare]
            log.warning(
                f"these raters read very few cases: {some(places)}. If one is a mistyped name or "
                "a stray file, rename or remove it, or list the raters with --set data.raters=A,B."
            )

    def _warn_of_rare_labels(self) -> None:
        commonest = max((self._counts[label] for label in self.labels), default=0)
        for label in self.labels[1:]:
            if self._is_rare(label, commonest):
                also = " (a mask of only 0 and 255 is read so too)" if label == 1 else ""
                log.warning(
                    f"the label {label}{also} is only in the masks of {some(self._places[label])}. "
                    "It counts as a class of its own. If it is a slip, relabel those masks."
                )
