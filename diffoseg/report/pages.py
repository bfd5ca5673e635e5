"""report.html: one file with its pictures inside, so that it opens offline."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import matplotlib
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from diffoseg.evaluation.measures import LEAK_NOTES, shown
from diffoseg.report import headline
from diffoseg.report.closeups import GalleryCase
from diffoseg.report.colours import PALETTE
from diffoseg.report.findings import findings, verdict
from diffoseg.report.headline import Scores
from diffoseg.report.pictures import as_file, as_png, render, side_by_side
from diffoseg.report.templating import template_named

# Its text, background and ink, and whether it is a prompt against its own rater.
HeatCell = tuple[str, str, str, bool]


def render_page(template: str, package: str = "diffoseg.report", **content: Any) -> str:
    return template_named(template, package).render(content, counted=headline.counted, shown=shown)


def heat_map(
    rows: Sequence[tuple[str, str | None, Scores]], raters: Sequence[str]
) -> list[tuple[str, list[HeatCell]]]:
    """Colour (label, own rater, estimates by rater) rows, from their lowest mean to the highest."""
    means = [estimate["mean"] for *_, row in rows for estimate in row.values()] or [0]
    low, span = min(means), max(max(means) - min(means), 0.05)

    def cell(estimate: Any, own: bool) -> HeatCell:
        if estimate is None:
            return "n/a", "#f3f4f6", "#555555", False
        level = (estimate["mean"] - low) / span
        colour = to_hex(matplotlib.colormaps["Blues"](0.05 + 0.85 * level))
        return shown(estimate), colour, "#ffffff" if level > 0.66 else "#111111", own

    return [(label, [cell(row.get(r), r == own) for r in raters]) for label, own, row in rows]


def picture(exhibits: Sequence[GalleryCase], raters: Sequence[str]) -> dict[str, Any]:
    rows = [row for exhibit in exhibits for row in exhibit.rows]
    return {"source": embedded(render(rows, raters)), "titles": [row.title for row in rows]}


def scores_page(scores: Scores, thirds: Sequence[Sequence[GalleryCase]]) -> str:
    kinds = zip(("Best", "Typical", "Worst"), thirds, strict=True)
    exhibits = {name: cases for name, cases in kinds if cases}
    curve = as_file(lambda: _reliability_curve(scores), format="png", dpi=150, facecolor="white")
    return render_page(
        "scores.html",
        scores=scores,
        verdict=verdict(scores),
        findings=findings(scores),
        overview=_overview(exhibits, scores["raters"]),
        rows=headline,
        leak=LEAK_NOTES.get(scores["leakage"], ""),
        cross_rater=partial(_cross_rater, scores),
        calibration=embedded(curve),
        gallery={name: picture(cases, scores["raters"]) for name, cases in exhibits.items()},
    )


def _overview(exhibits: Mapping[str, Sequence[GalleryCase]], raters: Sequence[str]) -> str:
    """The picture of the first screen: one case of each kind."""
    firsts = {name: cases[0].rows[0] for name, cases in exhibits.items()}
    rows = [replace(row, title=f"{name}: {row.title}") for name, row in firsts.items()]
    model = {"Model": len(rows[0].samples)}
    return embedded(as_png(lambda: side_by_side(rows, model, raters)))


def _cross_rater(scores: Scores, measure: str) -> list[tuple[str, list[HeatCell]]]:
    matrix = scores["cross_rater"].get(measure, {})
    prompts = matrix.get("prompts", {})
    return heat_map(
        [
            *((f"Prompt {name}", name, prompts.get(name, {})) for name in scores["prompts"]),
            ("Samples' consensus", None, matrix.get("unprompted", {})),
            ("Predicting nothing", None, matrix.get("nothing", {})),
        ],
        scores["raters"],
    )


def _reliability_curve(scores: Scores) -> Figure:
    curves: Mapping[str, Any] = {
        name: part.get("reliability", {}) for name, part in headline.parts(scores).items()
    } or {"Model": scores["reliability"]}
    figure = Figure(figsize=(4.4, 4.2))
    axes = figure.add_axes((0.15, 0.13, 0.82, 0.84))
    axes.plot([0, 1], [0, 1], color="#888888", linestyle="dashed", lw=1, label="Calibrated")
    for number, (label, bins) in enumerate(curves.items()):
        points = [bins[index] for index in sorted(bins, key=int)]
        colour = PALETTE[number - 1 if number < len(PALETTE) else number % len(PALETTE)]
        x, y = ([point[axis]["mean"] for point in points] for axis in ("predicted", "observed"))
        axes.plot(x, y, marker="os^D"[number % 4], color=colour, label=label)
        for position, observed in zip(x, (point["observed"] for point in points), strict=True):
            if observed["low"] is not None:
                axes.plot([position] * 2, [observed["low"], observed["high"]], color=colour, lw=1)
    axes.set(xlabel="Share of samples that mark a pixel", ylabel="Share of raters who mark it")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, title=LEAK_NOTES.get(scores["leakage"], "").capitalize() or None)
    return figure


def embedded(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
