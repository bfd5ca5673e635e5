"""The results as rows of text, for the terminal, the page and the paper."""

from collections.abc import Mapping, Sequence
from typing import Any

from diffoseg.evaluation.measures import shown
from diffoseg.report.templating import template_named
from diffoseg.report_scoring.pairs import ERRORS, RATING, Pair
from diffoseg.report_scoring.statistics import COMPARED
from diffoseg.utils.console import counted
from diffoseg.utils.tables import as_booktabs, latex_text

Rows = list[list[str]]
TITLES = {
    "score": "Score",
    "errors": "Errors",
    "s_score": "S-Score",
    "bleu": "BLEU-4",
    "rouge_l": "ROUGE-L",
}
_DIGITS = {"score": 1, "s_score": 3, "bleu": 3, "rouge_l": 3}
_WORST = 30


def by_system(summary: Mapping[str, Any], measures: Sequence[str] = tuple(COMPARED)) -> Rows:
    """A row for each, and then each one's difference from the first."""
    systems = summary["systems"]
    rows = [
        [name or "Candidates", *(shown(own["metrics"][m], _DIGITS.get(m, 2)) for m in measures)]
        for name, own in systems.items()
    ]
    for name, own in list(systems.items())[1:]:
        gaps = [own["differences"][measure] for measure in measures]
        cells = (
            shown(gap, _DIGITS.get(m, 2), "+") + "*" * gap["detectable"]
            for m, gap in zip(measures, gaps, strict=True)
        )
        rows.append([f"{name} minus {next(iter(systems))}", *cells])
    return [["System", *(TITLES.get(name, name) for name in measures)], *rows] if rows else []


def by_judgement(agreement: Mapping[str, Any]) -> Rows:
    titles = {RATING: "their rating", ERRORS: "their count of errors"}
    rows = [
        [
            "Kendall's tau with",
            *(f"{titles[k]} ({own['pairs']:,} pairs)" for k, own in agreement.items()),
        ]
    ]
    for part, title in (("measures", "{}"), ("radiologists", "{} against the other radiologists")):
        for name in dict.fromkeys(name for own in agreement.values() for name in own[part]):
            cells = (shown(own[part].get(name), 2) for own in agreement.values())
            rows.append(
                [title.format(TITLES.get(name, name) if part == "measures" else name), *cells]
            )
    return rows if agreement else []


def notes(summary: Mapping[str, Any]) -> list[str]:
    systems = list(summary["systems"].values())
    star = "A star marks a paired difference whose interval leaves out zero."
    count = systems[0]["pairs"] if systems else 0
    return [f"Means of {counted(count, 'pair')}, with 95% intervals.", *[star] * bool(systems[1:])]


def latex(summary: Mapping[str, Any]) -> str:
    header, *body = by_system(summary) or [["System"]]
    rows = [[*map(latex_text, header)]]
    for name, *cells in body:
        # Intervals go on a line of their own, or the table would be wider than a page.
        means, _, intervals = zip(
            *(c.replace("-", "$-$").partition(" ") for c in cells), strict=True
        )
        rows += [
            [latex_text(name), *means],
            ["", *(rf"{{\scriptsize {own}}}" for own in intervals)],
        ]
    table = as_booktabs(rows, [*map(latex_text, notes(summary))])
    comment = "% Needs \\usepackage{booktabs}.\n"
    return f"{comment}{{\\small\\setlength{{\\tabcolsep}}{{3pt}}%\n{table}}}\n"


def page(summary: Mapping[str, Any], pairs: Sequence[Pair], rows: Sequence[Mapping]) -> str:
    scored = [each for each in zip(pairs, rows, strict=True) if each[1]["score"] is not None]
    return template_named("reports.html", __package__).render(
        summary=summary,
        note=" ".join(notes(summary)),
        systems=by_system(summary),
        criteria=by_system(summary, list(summary["criteria"])),
        agreement=by_judgement(summary["agreement"]),
        worst=sorted(scored, key=lambda each: each[1]["score"])[:_WORST],
    )
