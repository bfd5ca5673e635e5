"""A comparison as text, and as a table in Markdown, LaTeX or CSV."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from diffoseg.evaluation.comparison import Comparison
from diffoseg.evaluation.measures import (
    INDEPENDENT,
    LEAK_NOTES,
    marked_name,
    measure_named,
    shown,
)
from diffoseg.report.headline import conditions, counted
from diffoseg.report.latex import latex_table
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import write_text
from diffoseg.utils.tables import Cell, as_csv, as_markdown, as_text


def _label(run: dict[str, Any]) -> str:
    return marked_name(run["name"], run["leakage"])


def summary(comparison: Comparison) -> str:
    """The comparison as text, with a row per measure."""
    first, *others = comparison["runs"]
    lines = [
        f"{counted(comparison['cases'], 'case')} of {counted(comparison['patients'], 'patient')}. "
        "Means, with 95% intervals over patients."
    ]
    for run in comparison["runs"]:
        pooled = f", pooled from {len(run['files'])} runs" if len(run["files"]) > 1 else ""
        lines.append(f"{_label(run)}: {conditions({**comparison, **run})}{pooled}.")
    for pair in [(first, other) for other in others] or [(first,)]:
        rows = [["", *map(_label, pair), *(["Difference", "Verdict"] * bool(others))]]
        for name in comparison["measures"]:
            title, digits = measure_named(name).title, measure_named(name).digits
            row = [title, *(shown(run["metrics"].get(name), digits) for run in pair)]
            if others:
                difference = pair[-1]["differences"].get(name)
                row += [shown(difference, digits, "+"), difference["verdict"] if difference else ""]
            rows.append(row)
        lines += ["", as_text(rows).rstrip()]
    return "\n".join(lines)


def _wide(comparison: Comparison) -> list[list[str]]:
    """A row per run, and then the differences."""
    measures = {name: measure_named(name) for name in comparison["measures"]}
    first, *others = comparison["runs"]
    rows = [["Run", "Convention", "Samples", "Cases", *(m.title for m in measures.values())]]
    kind = "" if comparison["sampling"] == INDEPENDENT else f" {comparison['sampling']}"
    for run in comparison["runs"]:
        samples = f"{run['samples']}{kind}"
        facts = (_label(run), comparison["convention"], samples, comparison["cases"])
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
    header += ["difference", "difference_low", "difference_high", "verdict", "sampling", "leakage"]
    rows: list[list[Cell]] = [[*header]]
    for run in comparison["runs"]:
        facts = (run["name"], comparison["convention"], run["samples"], comparison["cases"])
        for name, estimate in run["metrics"].items():
            difference = map(run["differences"].get(name, {}).get, (*bounds, "verdict"))
            terms = (comparison["sampling"], LEAK_NOTES.get(run["leakage"], ""))
            rows.append([*facts, name, *map(estimate.get, bounds), *difference, *terms])
    return rows


def _markdown(comparison: Comparison, notes: str = "") -> str:
    warnings = [[text] for text in comparison["warnings"]]
    # As a table, whose cells are escaped: warnings quote users' names.
    warned = as_markdown([["Warnings"], *warnings]) if warnings else ""
    return "\n".join(filter(None, [as_markdown(_wide(comparison)), notes, warned]))


_FORMATS: dict[str, Callable[[Comparison], str]] = {
    ".md": _markdown,
    ".tex": latex_table,
    ".csv": lambda comparison: as_csv(_long(comparison)),
}


def check_table_path(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise DiffosegError(
            "is not the name of a table.", "Name a file that ends in .md, .csv or .tex.", path
        )


def is_table(path: Path) -> bool:
    """Whether the file starts as `write_table` starts one."""
    with suppress(OSError), path.open("rb") as file:
        return bool(re.search(rb"(?i)run\W+convention\W+samples\W+cases", file.read(500)))
    return False


def write_table(path: Path, comparison: Comparison, markdown_notes: str = "") -> None:
    suffix = path.suffix.lower()
    if suffix == ".md":
        write_text(path, _markdown(comparison, markdown_notes))
    else:
        write_text(path, _FORMATS[suffix](comparison))
