"""A comparison as a paper prints it."""

from typing import Any

from diffoseg.evaluation.comparison import BEST, TIED, Comparison
from diffoseg.evaluation.measures import LEAK_NOTES, POSSIBLE, YES, measure_named, shown
from diffoseg.utils.console import counted
from diffoseg.utils.tables import as_booktabs, latex_text

_ARROWS = {"lower": r" $\downarrow$", "higher": r" $\uparrow$", None: ""}
_LEAK_MARKS = {YES: r"$^\ddagger$", POSSIBLE: r"$^\S$"}


def latex_table(comparison: Comparison) -> str:
    runs, measures = comparison["runs"], comparison["measures"]
    titles = [latex_text(m.title) + _ARROWS[m.better] for m in map(measure_named, measures)]
    rows = []
    for run in runs:
        # Intervals go on a line of their own, or the table would be wider than a page.
        means, intervals = zip(*(_cell(run, name) for name in measures), strict=True)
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


def _cell(run: dict[str, Any], measure: str) -> tuple[str, str]:
    text = shown(run["metrics"].get(measure), measure_named(measure).digits).replace("-", "$-$")
    mean, _, interval = text.partition(" ")
    marked = {BEST: rf"\textbf{{{mean}}}", TIED: rf"{mean}$^\dagger$"}
    mean = marked.get(run["standing"].get(measure), mean)
    return mean, rf"{{\scriptsize {interval}}}" if interval else ""
