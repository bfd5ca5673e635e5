"""A scored run, read back from scores.json, with its folds and seeds pooled."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from diffoseg.evaluation.measures import (
    FORMAT,
    INDEPENDENT,
    LEAKAGES,
    NO,
    POSSIBLE,
    SCORES_FILE,
    UNKNOWN,
    YES,
)
from diffoseg.evaluation.statistics import few_patients
from diffoseg.evaluation.subgroups import joined_attributes
from diffoseg.outputs import finish_commit
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, read_versioned_json
from diffoseg.utils.problems import some

RunPaths = StrPath | Sequence[StrPath]

_RESCORE = "Pass the folder that `diffoseg evaluate` or `diffoseg score` wrote."
# Format 1 took surface Dice by counting pixels, and left failures out of the other three.
_REDEFINED = ("surface_dice", "rater_surface_dice", "hd95", "rater_hd95", "uncertainty_correlation")
# In format 1, `evaluate` took these of the model's `segment`, and not of the samples' consensus.
_OF_ONE_MASK = (
    *("dice", "dice_nonempty", "presence", "surface_dice", "hd95"),
    *("object_f1", "count_error", "cl_dice", "prompt_gain"),
)


class StoredCase(NamedTuple):
    """`sizes` and `fingerprint` are digests of the raters' masks. Format 1 has only the first."""

    patient: str
    sizes: str
    fingerprint: str

    def has_masks_of(self, other: "StoredCase") -> bool:
        if self.fingerprint and other.fingerprint:
            return self.fingerprint == other.fingerprint
        return self.sizes == other.sizes


@dataclass(frozen=True)
class Run:
    """Attributes:
    values: For each measure, (cases, 2) totals and counts, in the order of `cases`.
    leakage: Whether the model was trained on any of the patients.
    outdated: The measures that an earlier release defined otherwise, and which definition each has.
    attributes: Each one's values, by case.
    """

    files: list[Path]
    convention: str
    samples: int
    sampling: str
    labels: list[int]
    unit: str | None
    tolerance: float
    warnings: list[str]
    cases: dict[str, StoredCase]
    values: dict[str, np.ndarray]
    leakage: str
    outdated: dict[str, str]
    attributes: dict[str, dict[str, str]]

    @property
    def patients(self) -> dict[str, str]:
        return {name: case.patient for name, case in self.cases.items()}


def read_run(paths: RunPaths) -> Run:
    """Pool every scores.json under `paths`: folds add cases, and seeds are averaged by case."""
    listed = [paths] if isinstance(paths, str | PathLike) else list(paths)
    if not listed or not all(isinstance(path, str | PathLike) for path in listed):
        raise DiffosegError("a run must be a path, or a list of paths.", _RESCORE)
    files = {file.resolve(): file for path in listed for file in _find(Path(path))}
    return _pool([_read(file) for file in files.values()])


def check_comparable(first: Run, other: Run, settings: Sequence[str]) -> None:
    """Refuse runs that differ in sampling, in one of `settings`, or in a shared case's masks."""
    if first.sampling != other.sampling:
        raise DiffosegError(
            f"scores {other.sampling} samples, but {first.files[0]} {first.sampling} ones. "
            "An evenly spread set scores better than independent draws from the same model.",
            "Draw both with --representative, or both without.",
            other.files[0],
        )
    for setting in settings:
        if getattr(first, setting) != getattr(other, setting):
            raise DiffosegError(
                f"was scored with {setting} {getattr(other, setting)}, "
                f"but {first.files[0]} with {getattr(first, setting)}.",
                f"Score both with the same {setting}.",
                other.files[0],
            )
    changed = [c for c, own in other.cases.items() if not own.has_masks_of(first.cases.get(c, own))]
    if changed:
        raise DiffosegError(
            f"has different cases from {first.files[0]}: the ids agree, "
            f"but the raters' masks of {some(changed, 3)} do not.",
            "Score both on the same data and task.",
            other.files[0],
        )


def joined_patients(readings: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Each case's patient, where several runs name one.

    Cases that any run gives to one patient are one patient's. A run that read no header took every
    scan for a patient of its own, and believing it would make the intervals too narrow.
    """
    names: dict[str, str] = {}
    groups = DisjointSet()
    for reading in readings:
        first_case: dict[str, str] = {}
        for case, patient in reading.items():
            names.setdefault(case, patient)
            groups.add(case)
            groups.merge(case, first_case.setdefault(patient, case))
    joined: dict[str, str] = {}
    for cases in groups.subsets():
        joined |= dict.fromkeys(cases, min(names[case] for case in cases))
    return joined


def unlike_measures(runs: Sequence[Run]) -> list[str]:
    """Those that do not have one definition in all the runs that hold them."""
    return [
        name
        for name in dict.fromkeys(name for run in runs for name in run.outdated)
        if len({run.outdated.get(name) for run in runs if name in run.values}) > 1
    ]


def _find(path: Path) -> list[Path]:
    if not path.exists():
        raise DiffosegError("there is no such file or folder.", _RESCORE, path)
    finish_commit(path if path.is_dir() else path.parent)
    if not path.is_dir():
        return [path]
    if (path / SCORES_FILE).exists():
        return [path / SCORES_FILE]
    if not (found := sorted(path.rglob(SCORES_FILE))):
        raise DiffosegError(f"holds no {SCORES_FILE}.", _RESCORE, path)
    return found


def _read(file: Path) -> Run:
    scores = read_versioned_json(file, newest=FORMAT)
    try:
        return _parse(file, scores if scores["format"] == FORMAT else _from_format_1(scores))
    except (KeyError, TypeError, ValueError) as error:
        raise DiffosegError(
            f"does not hold whole scores for each case ({type(error).__name__}: {error}).",
            _RESCORE,
            file,
        ) from error


def _parse(file: Path, scores: dict[str, Any]) -> Run:
    table = scores["per_case"]
    rows = zip(*(table[key] for key in ("case", *StoredCase._fields)), strict=True)
    cases = {str(case): StoredCase(*map(str, rest)) for case, *rest in rows}
    values = {
        name: np.array([table["total"][name], table["count"][name]], dtype=float).T
        for name in table["total"]
    }
    if not (cases and values) or any(
        v.shape != (len(cases), 2) or not np.isfinite(v).all() for v in values.values()
    ):
        raise ValueError("a list is short or holds a blank")
    if scores["leakage"] not in LEAKAGES:
        raise ValueError(f"leakage is {scores['leakage']!r}")
    return Run(
        files=[file],
        convention=str(scores["convention"]),
        samples=int(scores["samples"]),
        sampling=str(scores.get("sampling", INDEPENDENT)),
        labels=list(scores["labels"]),
        unit=scores["unit"],
        tolerance=float(scores["tolerance"]),
        warnings=[str(warning) for warning in scores["warnings"]],
        cases=cases,
        values=values,
        leakage=scores["leakage"],
        outdated=scores.get("outdated", {}),
        attributes={
            name: dict(zip(cases, map(str, own), strict=True))
            for name, own in dict(table.get("attributes", {})).items()
        },
    )


def _from_format_1(scores: dict[str, Any]) -> dict[str, Any]:
    """It told of a leak only in its warnings, and its "fingerprint" was of the masks' sizes."""
    text, table = "\n".join(map(str, scores["warnings"])), scores["per_case"]
    leakage, outdated = UNKNOWN, dict.fromkeys(_REDEFINED, "format 1")
    if "seed" in scores.get("source", {}):  # From `evaluate`.
        leakage, outdated = NO, outdated | dict.fromkeys(_OF_ONE_MASK, "format 1, evaluate")
    if re.search(r"was trained on \d+ of the \d+ patients", text):
        leakage = YES
    elif re.search("has probably seen some|not known whether it was trained", text):
        leakage = POSSIBLE
    table = table | {"sizes": table["fingerprint"], "fingerprint": [""] * len(table["case"])}
    return scores | {"per_case": table, "leakage": leakage, "outdated": outdated}


def _few_in(cases: dict[str, StoredCase]) -> list[str]:
    return few_patients(len({case.patient for case in cases.values()}))


def _pool(parts: list[Run]) -> Run:
    for earlier, later in combinations(parts, 2):
        check_comparable(earlier, later, ("convention", "samples", "labels", "unit", "tolerance"))
    cases = {name: case for part in parts for name, case in part.cases.items()}
    # Folds share no case, so they are joined by their patients' names.
    merged = {name: case.patient for name, case in cases.items()}
    patients = joined_patients([merged, *(part.patients for part in parts)])
    cases = {name: case._replace(patient=patients[name]) for name, case in cases.items()}
    # A fold may have too few patients where the pool has enough.
    warnings = [w for part in parts for w in part.warnings if w not in _few_in(part.cases)]
    repeats = Counter(case for part in parts for case in part.cases)
    if len(set(repeats.values())) > 1:
        warnings.append(
            "The pooled runs score some cases more often than others. Each case counts once. "
            "Is a fold missing for one seed?"
        )
    if unlike := unlike_measures(parts):
        warnings.append(
            f"Left out, because the pooled runs come from releases that define them differently: "
            f"{some(unlike, 20)}. Score the earlier ones again."
        )
    place = {case: row for row, case in enumerate(sorted(cases))}
    times = np.array([repeats[case] for case in place])[:, None]
    values = {}
    for name in parts[0].values:
        if name not in unlike and all(name in part.values for part in parts):
            pooled = np.zeros((len(place), 2))
            for part in parts:
                pooled[[place[case] for case in part.cases]] += part.values[name]
            values[name] = pooled / times
    attributes, conflicts = joined_attributes(part.attributes for part in parts)
    return replace(
        parts[0],
        attributes=attributes,
        files=[file for part in parts for file in part.files],
        warnings=list(dict.fromkeys(warnings + conflicts + _few_in(cases))),
        cases={case: cases[case] for case in place},
        values=values,
        leakage=min((part.leakage for part in parts), key=LEAKAGES.index),
    )
