"""`compare`: paired differences between scored runs, and the table for a paper."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.evaluation.measures import (
    DISTANCES,
    INDEPENDENT,
    MEASURES,
    SURFACE_DICE,
    Estimate,
    shown,
)
from diffoseg.evaluation.report.headline import conditions, counted
from diffoseg.evaluation.runs import Run, RunPaths, check_comparable, read_run
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT, Bootstrap
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath, check_output, write_text
from diffoseg.utils.problems import some
from diffoseg.utils.tables import Cell, as_csv, as_latex, as_markdown, as_text

NO_DIFFERENCE = "no detectable difference"
_HEADLINE = ("ged", "soft_dice", "hm_iou", "dice", "rater_dice")

Comparison = dict[str, Any]


def compare(
    *runs: RunPaths,
    out: StrPath | None = None,
    measures: Sequence[str] | None = None,
    force: bool = False,
) -> Comparison:
    """Tabulate scored runs, and set each later one against the first, case by case.

    Args:
        runs: Each is a scores.json, its folder, or several of them to pool: a list, or a folder
            above them. Pooled folds add their cases, and pooled seeds are averaged by case.
        out: A file for the table, ending in .md, .csv or .tex.
        measures: Keys of `metrics` in scores.json. The headline ones by default.

    Returns:
        `cases`, `patients`, `convention`, `sampling`, `warnings` and `runs`. Each run has its
        `name`, `files`, `samples` and `metrics`. Each later run has `differences` from the first,
        with a `verdict`.
    """
    if not runs:
        raise DiffosegError("there is nothing to compare.", "Pass one or more scored runs.")
    if out is not None:
        check_table_path(Path(out), force=force)
    scored = [read_run(paths) for paths in runs]
    if len(scored) == 1 and len(scored[0].files) > 1:
        count = len(scored[0].files)
        log.info(f"Pooling {count} runs as one. To compare them, give each as its own argument.")
    for other in scored[1:]:
        check_comparable(scored[0], other, ("convention", "labels"))
        _check_same_cases(scored[0], other)
    comparison = _compare(dict(zip(_names(scored), scored, strict=True)), measures)
    for warning in comparison["warnings"]:
        log.warning(warning)
    if out is not None:
        write_table(Path(out), comparison)
    return comparison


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


def _names(runs: list[Run]) -> list[str]:
    """The shortest ends of the runs' paths that tell them apart."""
    paths = []
    for run in runs:
        first, *rest = (file.resolve() for file in run.files)
        folder = next(p for p in first.parents if all(p in file.parents for file in rest))
        paths.append(folder if rest or first.stem == "scores" else first)
    for length in range(1, max(len(path.parts) for path in paths) + 1):
        names = ["/".join(path.parts[-length:]) for path in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{path.name} #{number}" for number, path in enumerate(paths, start=1)]


def _compare(runs: dict[str, Run], measures: Sequence[str] | None) -> Comparison:
    baseline, first = next(iter(runs.items()))
    names = _chosen(list(runs.values()), measures)
    columns = [(label, n) for label, run in runs.items() for n in names if n in run.values]
    place = {column: index for index, column in enumerate(columns)}
    values = np.stack([runs[label].values[name] for label, name in columns], axis=1)
    patients = [patient for patient, _ in first.cases.values()]
    bootstrap = Bootstrap(patients, values[..., 0], values[..., 1])
    rows = []
    for label, run in runs.items():
        own = {name: place[label, name] for name in names if name in run.values}
        differences = {
            name: _judged(
                bootstrap.difference(column, place[baseline, name]), name, label, baseline
            )
            for name, column in own.items()
            if label != baseline and name in first.values
        }
        rows.append(
            {
                "name": label,
                "files": [str(file) for file in run.files],
                "samples": run.samples,
                "metrics": {name: bootstrap.estimate(column) for name, column in own.items()},
                "differences": differences,
            }
        )
    warnings = [f"{label}: {warning}" for label, run in runs.items() for warning in run.warnings]
    if len({run.samples for run in runs.values()}) > 1:
        warnings.append("The runs' sample counts differ, and GED falls with more samples.")
    if len(runs) > 1 and len(set(patients)) < FEWEST_FOR_VERDICT:
        warnings.append(f"No difference is detectable with under {FEWEST_FOR_VERDICT} patients.")
    return {
        "cases": len(patients),
        "patients": len(set(patients)),
        "convention": first.convention,
        "sampling": first.sampling,
        "measures": names,
        "warnings": warnings,
        "runs": rows,
    }


def _chosen(runs: list[Run], measures: Sequence[str] | None) -> list[str]:
    known = [name for name in MEASURES if any(name in run.values for run in runs)]
    if not measures:
        return [name for name in _HEADLINE if name in known] or known
    names = list(dict.fromkeys([measures] if isinstance(measures, str) else measures))
    for name in names:
        if name not in known:
            why = ": no case defines it, or it has no better direction" if name in MEASURES else ""
            cause = f"these runs cannot be compared by {name!r}{why}."
            raise DiffosegError(cause, suggest(name, known))
        for other in runs[1:] if name in DISTANCES else ():
            settings = ("unit", "tolerance") if name in SURFACE_DICE else ("unit",)
            check_comparable(runs[0], other, settings)
    return names


def _judged(difference: Estimate, measure: str, run: str, baseline: str) -> Estimate:
    improved = (difference["mean"] > 0) == (MEASURES[measure].better == "higher")
    verdict = f"{run if improved else baseline} is better"
    return {**difference, "verdict": verdict if difference["detectable"] else NO_DIFFERENCE}


def summary(comparison: Comparison) -> str:
    """The comparison as text, with a row per measure."""
    first, *others = comparison["runs"]
    lines = [
        f"{counted(comparison['cases'], 'case')} of {counted(comparison['patients'], 'patient')}. "
        "Means, with 95% intervals over patients."
    ]
    for run in comparison["runs"]:
        pooled = f", pooled from {len(run['files'])} runs" if len(run["files"]) > 1 else ""
        lines.append(f"{run['name']}: {conditions({**comparison, **run})}{pooled}.")
    for pair in [(first, other) for other in others] or [(first,)]:
        rows = [["", *(run["name"] for run in pair), *(["Difference", "Verdict"] * bool(others))]]
        for name in comparison["measures"]:
            title, digits = MEASURES[name].title, MEASURES[name].digits
            row = [title, *(shown(run["metrics"].get(name), digits) for run in pair)]
            if others:
                difference = pair[-1]["differences"].get(name)
                row += [shown(difference, digits, "+"), difference["verdict"] if difference else ""]
            rows.append(row)
        lines += ["", as_text(rows).rstrip()]
    return "\n".join(lines)


def _wide(comparison: Comparison) -> list[list[str]]:
    """A row per run, as papers print it."""
    measures = {name: MEASURES[name] for name in comparison["measures"]}
    first, *others = comparison["runs"]
    rows = [["Run", "Convention", "Samples", "Cases", *(m.title for m in measures.values())]]
    kind = "" if comparison["sampling"] == INDEPENDENT else f" {comparison['sampling']}"
    for run in comparison["runs"]:
        samples = f"{run['samples']}{kind}"
        facts = (run["name"], comparison["convention"], samples, comparison["cases"])
        scores = (shown(run["metrics"].get(name), m.digits) for name, m in measures.items())
        rows.append([*map(str, facts), *scores])
    for run in others:
        found = [(run["differences"].get(name), m.digits) for name, m in measures.items()]
        label = f"{run['name']} minus {first['name']}"
        rows.append([label, "", "", "", *(shown(d, digits, "+") for d, digits in found)])
        rows.append(["Verdict", "", "", "", *(d["verdict"] if d else "" for d, _ in found)])
    return rows


def _long(comparison: Comparison) -> list[list[Cell]]:
    """A row per run and measure, with numbers as numbers."""
    bounds = ("mean", "low", "high")
    header = ["run", "convention", "samples", "cases", "measure", *bounds]
    rows: list[list[Cell]] = [
        [*header, "difference", "difference_low", "difference_high", "verdict", "sampling"]
    ]
    for run in comparison["runs"]:
        facts = (run["name"], comparison["convention"], run["samples"], comparison["cases"])
        for name, estimate in run["metrics"].items():
            difference = map(run["differences"].get(name, {}).get, (*bounds, "verdict"))
            rows.append(
                [*facts, name, *map(estimate.get, bounds), *difference, comparison["sampling"]]
            )
    return rows


_FORMATS: dict[str, Callable[[Comparison], str]] = {
    ".md": lambda comparison: as_markdown(_wide(comparison)),
    ".tex": lambda comparison: as_latex(_wide(comparison)),
    ".csv": lambda comparison: as_csv(_long(comparison)),
}


def check_table_path(path: Path, *, force: bool) -> None:
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise DiffosegError(
            "is not the name of a table.", "Name a file that ends in .md, .csv or .tex.", path
        )
    check_output(path.parent, [path.name], force=force)


def write_table(path: Path, comparison: Comparison, markdown_notes: str = "") -> None:
    suffix = path.suffix.lower()
    notes = f"\n{markdown_notes}" if markdown_notes and suffix == ".md" else ""
    write_text(path, _FORMATS[suffix](comparison) + notes)
