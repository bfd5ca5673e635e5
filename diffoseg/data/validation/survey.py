"""Reading every case once, to find all problems and the figures that settings derive from."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from diffoseg.data.case import Case, Entry
from diffoseg.data.cohort import Cohort
from diffoseg.data.masks import MAX_CLASSES
from diffoseg.data.validation.sanity_checks import LabelUsage
from diffoseg.data.validation.statistics import CaseStats, measure
from diffoseg.utils.console import log, progress
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect, raise_all, some

__all__ = ["CaseStats", "Survey", "survey"]


@dataclass(frozen=True)
class Survey:
    """What a data set holds.

    Attributes:
        labels: The user's label values, rising from 0.
        cases: The cases that could be read.
    """

    labels: tuple[int, ...]
    channels: int
    spatial_dims: int
    cases: list[CaseStats]
    problems: list[DiffosegError]

    def raise_problems(self) -> None:
        """Raise one error that lists every problem, if there is any."""
        raise_all(self.problems)


def survey(cohort: Cohort, entries: Sequence[Entry] | None = None) -> Survey:
    """Read `entries`, or the whole cohort, one case at a time."""
    problems = list(cohort.problems)
    cases: list[CaseStats] = []
    paths: list[str] = []
    usage = LabelUsage()
    legends: dict[str, dict[int, Path]] = {}
    duplicates = _Duplicates()
    for entry in progress(cohort.entries if entries is None else entries, "Checking"):
        with collect(problems):
            case = entry.load()
            cases.append(measure(case, entry.split))
            paths.append(str(case.path))
            usage.add(case)
            for name, label in case.legend:
                legends.setdefault(name, {}).setdefault(label, case.path)
            if not cohort.options.allow_duplicates and cases[-1].minimum != cases[-1].maximum:
                duplicates.check(case)
            del case  # Or two large volumes would be held while the next one loads.

    channels = _usual([len(case.mean) for case in cases], paths, problems, _CHANNELS)
    spatial_dims = _usual([len(case.shape) for case in cases], paths, problems, _DIMENSIONS)
    values = usage.labels
    problems += _legend_problems(legends)
    if len(values) > MAX_CLASSES:
        cause = f"the masks hold {len(values)} labels, over the limit of {MAX_CLASSES}."
        problems.append(DiffosegError(cause, "Label classes, not single objects.", cohort.path))
    if cases and not problems and values == (0,) and entries is None:
        problems.append(DiffosegError("every mask is empty.", "Export them again.", cohort.path))
    usage.warn()
    return Survey(values, channels, spatial_dims, cases, problems)


_CHANNELS = (
    "has {} channels, but most cases have {}.",
    "Give all cases the same channels. For grey pictures among colour ones, save them as RGB and "
    "pass --set data.channels=3.",
)
_DIMENSIONS = (
    "is {}-D, but most cases are {}-D.",
    "Keep slices and volumes in separate data sets.",
)


def _usual(
    counts: list[int], paths: list[str], problems: list[DiffosegError], message: tuple[str, str]
) -> int:
    """The commonest count. Each case with another is a problem."""
    usual = Counter(counts).most_common(1)[0][0] if counts else 0
    cause, fix = message
    problems += [
        DiffosegError(cause.format(count, usual), fix, path)
        for count, path in zip(counts, paths, strict=True)
        if count != usual
    ]
    return usual


class _Duplicates:
    """Finds cases with the same pixels. A patient's image may recur with another lesion's masks."""

    def __init__(self) -> None:
        self._seen: dict[bytes, tuple[str, str, dict[str, int]]] = {}

    def check(self, case: Case) -> None:
        digest = hashlib.sha1(np.ascontiguousarray(case.image).data, usedforsecurity=False).digest()
        sizes = {rater: int(np.count_nonzero(mask)) for rater, mask in case.masks.items()}
        first, patient, earlier = self._seen.setdefault(digest, (case.id, case.patient, sizes))
        other_lesion = any(earlier.get(rater, size) != size for rater, size in sizes.items())
        if first != case.id and (patient != case.patient or not other_lesion):
            raise DiffosegError(
                f"the case {case.id} is a duplicate of {first}: their images are identical.",
                "Remove or merge one of them, or pass --set data.allow_duplicates=true.",
                case.path,
            )


def _legend_problems(legends: dict[str, dict[int, Path]]) -> list[DiffosegError]:
    problems = []
    for name, places in legends.items():
        (label, path), *others = sorted(places.items())
        if others:
            problems.append(
                DiffosegError(
                    f"the segment {name!r} is label {others[0][0]} in a mask of this case, "
                    f"but label {label} in a mask of {path}.",
                    f"Give each segment its label, with --set 'data.legend={{{name}: 1, ...}}'.",
                    others[0][1],
                )
            )
    for label in {label for places in legends.values() for label in places}:
        names = sorted(name for name, places in legends.items() if label in places)
        if len(names) > 1:
            log.warning(f"{some(names)} are all read as label {label}. data.legend can part them.")
    return problems
