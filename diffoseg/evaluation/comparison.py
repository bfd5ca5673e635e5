"""Scored runs of the same cases, read back from scores.json: pooled, or compared in pairs."""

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
    LEAK_NOTES,
    LEAKAGES,
    MEASURES,
    NO,
    OF_SETS,
    POSSIBLE,
    SCORES_FILE,
    UNKNOWN,
    YES,
    Estimate,
    measure_named,
)
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT, Bootstrap, few_patients
from diffoseg.evaluation.subgroups import joined_attributes, split_scores, splittable
from diffoseg.outputs import finish_commit
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath, read_versioned_json
from diffoseg.utils.problems import some

RunPaths = StrPath | Sequence[StrPath]
Comparison = dict[str, Any]

NO_DIFFERENCE = "no detectable difference"
UNEQUAL_COUNTS = "no verdict: the sample counts differ"
BEST, TIED = "best", "tied"
_HEADLINE = ("ged", "soft_dice", "hm_iou", "dice", "rater_dice")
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


def _check_comparable(first: Run, other: Run, settings: Sequence[str]) -> None:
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


def _joined_patients(readings: Iterable[Mapping[str, str]]) -> dict[str, str]:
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


def _unlike_measures(runs: Sequence[Run]) -> list[str]:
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
        _check_comparable(earlier, later, ("convention", "samples", "labels", "unit", "tolerance"))
    cases = {name: case for part in parts for name, case in part.cases.items()}
    # Folds share no case, so they are joined by their patients' names.
    merged = {name: case.patient for name, case in cases.items()}
    patients = _joined_patients([merged, *(part.patients for part in parts)])
    cases = {name: case._replace(patient=patients[name]) for name, case in cases.items()}
    # A fold may have too few patients where the pool has enough.
    warnings = [w for part in parts for w in part.warnings if w not in _few_in(part.cases)]
    repeats = Counter(case for part in parts for case in part.cases)
    if len(set(repeats.values())) > 1:
        warnings.append(
            "The pooled runs score some cases more often than others. Each case counts once. "
            "Is a fold missing for one seed?"
        )
    if unlike := _unlike_measures(parts):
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


def paired_comparison(runs: dict[str, Run], measures: Sequence[str] | None) -> Comparison:
    """Each later run against the first. The warnings are logged too."""
    (baseline, first), *others = runs.items()
    for _, other in others:
        _check_comparable(first, other, ("convention", "labels"))
        _check_same_cases(first, other)
    names, warnings = _chosen(list(runs.values()), measures)
    columns = [(label, n) for label, run in runs.items() for n in names if n in run.values]
    place = {column: index for index, column in enumerate(columns)}
    values = np.stack([runs[label].values[name] for label, name in columns], axis=1)
    patient_of = _joined_patients(run.patients for run in runs.values())
    patients = [patient_of[case] for case in first.cases]
    for label, run in runs.items():
        # A run that took one patient for several was split, and checked for leaks, on wrong ids.
        if run.leakage == NO and len(set(run.patients.values())) > len(set(patients)):
            runs = runs | {label: replace(run, leakage=POSSIBLE)}
    first = runs[baseline]
    bootstrap = Bootstrap(patients, values[..., 0], values[..., 1])
    rows: dict[str, dict[str, Any]] = {}
    for label, run in runs.items():
        own = {name: place[label, name] for name in names if name in run.values}
        differences = {}
        for name in own if label != baseline else ():
            if name in first.values:
                difference = bootstrap.difference(own[name], place[baseline, name])
                differences[name] = _judged(difference, name, {baseline: first, label: run})
        rows[label] = {
            "name": label,
            "files": [str(file) for file in run.files],
            "samples": run.samples,
            "leakage": run.leakage,
            "metrics": {name: bootstrap.estimate(column) for name, column in own.items()},
            "differences": differences,
            "standing": {},
        }
    # A model that has seen the answers is never the best, unless all have.
    ranked = {label: run for label, run in runs.items() if run.leakage not in LEAK_NOTES} or runs
    for name in names if len(runs) > 1 else ():
        scored = {label: place[label, name] for label in ranked if (label, name) in place}
        if scored and not _counts_matter([runs[label] for label in scored], name):
            for label, standing in _standings(bootstrap, scored, name).items():
                rows[label]["standing"][name] = standing
    attributes, conflicts = joined_attributes(run.attributes for run in runs.values())
    ways = {name: [own.get(case, "") for case in first.cases] for name, own in attributes.items()}
    kept, skipped = splittable(ways)
    for label, run in runs.items():
        scores = {name: run.values[name] for name in names if name in run.values}
        paired = [n for n in scores if n in first.values and not _counts_matter([first, run], n)]
        against = {name: first.values[name] for name in paired if label != baseline}
        rows[label]["groups"] = {
            n: split_scores(patients, ways[n], scores, against) for n in kept if scores
        }
    warnings = [*_warnings(runs, len(set(patients))), *warnings, *conflicts, *skipped]
    for warning in warnings:
        log.warning(warning)
    return {
        "cases": len(patients),
        "patients": len(set(patients)),
        "convention": first.convention,
        "sampling": first.sampling,
        "measures": names,
        "warnings": warnings,
        "runs": list(rows.values()),
    }


def _check_same_cases(first: Run, other: Run) -> None:
    lone = [
        f"{len(only)} only in {run.files[0]} ({some(only, 3)})"
        for run, rest in ((first, other), (other, first))
        if (only := [case for case in run.cases if case not in rest.cases])
    ]
    if lone:
        raise DiffosegError(
            f"the runs have different cases: {' and '.join(lone)}.",
            "Score both on the same split. To pool folds, pass the folder that holds them.",
        )


def _warnings(runs: dict[str, Run], patients: int) -> list[str]:
    whose: dict[str, list[str]] = {}
    for label, run in runs.items():
        for warning in run.warnings:
            whose.setdefault(warning, []).append(label)
    warnings = [f"{', '.join(labels)}: {warning}" for warning, labels in whose.items()]
    counts = [len(set(run.patients.values())) for run in runs.values()]
    if max(counts) > patients:
        warnings.append(
            "The runs give the cases to different patients. Cases that any run gives to one "
            f"patient count as one, which leaves {patients}."
        )
        warnings += few_patients(patients) if min(counts) > patients else []
    if len({run.samples for run in runs.values()}) > 1:
        warnings.append("The runs' sample counts differ, and GED falls with more samples.")
    if len(runs) > 1 and patients < FEWEST_FOR_VERDICT:
        warnings.append(f"No difference is detectable with under {FEWEST_FOR_VERDICT} patients.")
    return warnings


def _chosen(runs: list[Run], measures: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """The measures to compare, and what to say of those that were defined otherwise."""
    known = list(dict.fromkeys(name for run in runs for name in run.values))
    unlike, warnings = _unlike_measures(runs), []
    if measures:
        names = list(dict.fromkeys([measures] if isinstance(measures, str) else measures))
    else:
        wanted = [*_HEADLINE, *["ged_unbiased"] * _counts_matter(runs, "ged")]
        names = [name for name in wanted if name in known] or known
        if left_out := [name for name in names if name in unlike]:
            names = [name for name in names if name not in unlike]
            earlier = next(run for run in runs if left_out[0] in run.outdated)
            warnings.append(
                f"Left out: {some(left_out)}. {earlier.files[0]} is from a release with another "
                "definition. Score that run again to compare it."
            )
    for name in names:
        _check_measure(runs, name, known, unlike)
    if outdated := [name for name in names if any(name in run.outdated for run in runs)]:
        warnings.append(
            f"Defined as in the release that scored these runs, and not as today: {some(outdated)}."
        )
    return names, warnings


def _check_measure(runs: list[Run], name: str, known: list[str], unlike: list[str]) -> None:
    if name not in known:
        why = ""
        if name in MEASURES:
            why = ": no case defines it, or it has no better direction"
            why += ", or the pooled runs define it differently" * any(r.files[1:] for r in runs)
        cause = f"these runs cannot be compared by {name!r}{why}."
        raise DiffosegError(cause, suggest(name, known))
    if name in unlike:
        raise DiffosegError(
            f"is from a release that defined {name!r} differently from the other runs.",
            "Run `diffoseg evaluate` or `diffoseg score` again for it, or leave that measure out.",
            next(run for run in runs if name in run.outdated).files[0],
        )
    unit = measure_named(name).unit
    settings = ("unit", "tolerance") if unit == "tolerance" else ("unit",)
    for other in runs[1:] if unit else ():
        _check_comparable(runs[0], other, settings)


def _counts_matter(runs: Sequence[Run], measure: str) -> bool:
    """More samples of one model score better as a set. But a lone mask is all that a tool has."""
    counts = {run.samples for run in runs} - {1}
    return len(counts) > 1 and measure in OF_SETS and not OF_SETS[measure].draws


def _standings(bootstrap: Bootstrap, columns: dict[str, int], measure: str) -> dict[str, str]:
    """The best runs, and those that do not detectably differ from them."""
    if (better := measure_named(measure).better) is None:
        return {}
    choose = min if better == "lower" else max
    best = choose(columns.values(), key=bootstrap.means.__getitem__)
    return {
        run: BEST if bootstrap.means[column] == bootstrap.means[best] else TIED
        for run, column in columns.items()
        if not bootstrap.difference(column, best)["detectable"]
    }


def _judged(difference: Estimate, measure: str, pair: dict[str, Run]) -> Estimate:
    """`pair` holds the baseline, and then the run."""
    if _counts_matter(list(pair.values()), measure):
        return {**difference, "detectable": False, "verdict": UNEQUAL_COUNTS}
    if not difference["detectable"]:
        return {**difference, "verdict": NO_DIFFERENCE}
    (baseline, run), better = pair, measure_named(measure).better
    leads = run if (difference["mean"] > 0) == (better != "lower") else baseline
    verdict = f"{leads} is {'better' if better else 'higher'}"
    if note := LEAK_NOTES.get(pair[leads].leakage):
        verdict += f", but was {note}"
    return {**difference, "verdict": verdict}
