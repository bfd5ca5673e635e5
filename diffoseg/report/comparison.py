"""A comparison as text, and as a table in Markdown, LaTeX or CSV."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from diffoseg.evaluation.comparison import BEST, TIED, Comparison
from diffoseg.evaluation.measures import (
    INDEPENDENT,
    LEAK_NOTES,
    POSSIBLE,
    YES,
    marked_name,
    measure_named,
    shown,
)
from diffoseg.report.headline import conditions, counted, worst_group
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import write_text
from diffoseg.utils.tables import Cell, as_booktabs, as_csv, as_markdown, as_text, latex_text

GROUPS_FILE = "groups.csv"
TABLE_SUFFIXES = (".md", ".csv", ".tex")
_ARROWS = {"lower": r" $\downarrow$", "higher": r" $\uparrow$", None: ""}
_LEAK_MARKS = {YES: r"$^\ddagger$", POSSIBLE: r"$^\S$"}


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
    if worst := _worst_groups(comparison):
        lines += ["", as_text(worst).rstrip()]
    return "\n".join(lines)


def _worst_groups(comparison: Comparison) -> list[list[str]]:
    """By the first measure. The gap is to the best group."""
    measure, rows = comparison["measures"][0], list[list[str]]()
    for attribute in comparison["runs"][0]["groups"]:
        for run in comparison["runs"]:
            if row := worst_group(run["groups"].get(attribute), measure):
                rows.append([attribute, _label(run), *row])
    header = ["Attribute", "Run", "Worst group", measure_named(measure).title, "Gap to the best"]
    return [header, *rows] if rows else []


def groups_csv(comparison: Comparison) -> str | None:
    """A row per run and group, if the cases have attributes."""
    bounds, measures = ("mean", "low", "high"), comparison["measures"]
    header = ["model", "attribute", "group", "cases", "patients"]
    for name in measures:
        stems = (name, f"{name}_difference", f"{name}_gap")
        header += [
            *(stem + end for stem in stems for end in ("", "_low", "_high")),
            f"{name}_worst",
        ]
    rows: list[list[Cell]] = [[*header, "leakage"]]
    for run in comparison["runs"]:
        for attribute, split in run["groups"].items():
            for group, own in split["values"].items():
                row: list[Cell] = [run["name"], attribute, group, own["cases"], own["patients"]]
                for name in measures:
                    parts = (own["metrics"], own.get("differences", {}), split["gap"])
                    row += [part.get(name, {}).get(bound) for part in parts for bound in bounds]
                    worst = split["gap"].get(name, {}).get("worst")
                    row.append(worst and ("yes" if worst == group else "no"))
                rows.append([*row, LEAK_NOTES.get(run["leakage"], "")])
    return as_csv(rows) if rows[1:] else None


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


def _markdown(comparison: Comparison, notes: str) -> str:
    warnings = [[text] for text in comparison["warnings"]]
    # As a table, whose cells are escaped: warnings quote users' names.
    warned = as_markdown([["Warnings"], *warnings]) if warnings else ""
    groups = as_markdown(worst) if (worst := _worst_groups(comparison)) else ""
    return "\n".join(filter(None, [as_markdown(_wide(comparison)), groups, notes, warned]))


def _latex(comparison: Comparison) -> str:
    runs, measures = comparison["runs"], comparison["measures"]
    titles = [latex_text(m.title) + _ARROWS[m.better] for m in map(measure_named, measures)]
    rows = []
    for run in runs:
        # Intervals go on a line of their own, or the table would be wider than a page.
        means, intervals = zip(*(_latex_cell(run, name) for name in measures), strict=True)
        name = latex_text(run["name"]) + _LEAK_MARKS.get(run["leakage"], "")
        rows += [[name, *means], *[["", *intervals]] * any(intervals)]
    counts = " or ".join(map(str, sorted({run["samples"] for run in runs})))
    notes = [
        f"{counts} {comparison['sampling']} samples, {comparison['convention']} convention, "
        f"{counted(comparison['cases'], 'case')}.",
        f"Brackets hold 95% intervals over {counted(comparison['patients'], 'patient')}.",
    ]
    notes = [latex_text(note) for note in notes]
    if len(runs) > 1:
        notes.append(r"\textbf{Best}. $^\dagger$Its paired interval against the best holds zero.")
    for leakage, mark in _LEAK_MARKS.items():
        if any(run["leakage"] == leakage for run in runs):
            notes.append(f"{mark}This model was {LEAK_NOTES[leakage]}.")
    # `is_table` knows a table of diffoseg's by these words.
    comment = "% Needs \\usepackage{booktabs}. States each run, convention, samples, cases.\n"
    table = as_booktabs([["Method", *titles], *rows], notes)
    return f"{comment}{{\\small\\setlength{{\\tabcolsep}}{{2pt}}%\n{table}}}\n"


def _latex_cell(run: dict[str, Any], measure: str) -> tuple[str, str]:
    text = shown(run["metrics"].get(measure), measure_named(measure).digits).replace("-", "$-$")
    mean, _, interval = text.partition(" ")
    marked = {BEST: rf"\textbf{{{mean}}}", TIED: rf"{mean}$^\dagger$"}
    mean = marked.get(run["standing"].get(measure), mean)
    return mean, rf"{{\scriptsize {interval}}}" if interval else ""


def check_table_path(path: Path) -> None:
    if path.suffix.lower() not in TABLE_SUFFIXES or path.is_dir():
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
        write_text(path, _latex(comparison) if suffix == ".tex" else as_csv(_long(comparison)))
