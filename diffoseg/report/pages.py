"""report.html: one file with its pictures inside, so that it opens offline."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from diffoseg.evaluation.measures import GROUPED, LEAK_NOTES, measure_named, shown
from diffoseg.evaluation.table import MARKED_BY
from diffoseg.report import headline
from diffoseg.report.closeups import GalleryCase
from diffoseg.report.colours import PALETTE
from diffoseg.report.headline import Scores
from diffoseg.report.pictures import as_file, render
from diffoseg.report.templating import template_named

_HEADLINE = ("ged", "soft_dice", "hm_iou", "pieces", "dice")
_MORE = ("dice_nonempty", "missed", "brier", "volume_crps")
_SURFACES = ("surface_dice", "hd95", "hausdorff", "hd95_detected")
_BY_OBJECT = ("object_f1", "count_error", "cl_dice")


class HeatCell(NamedTuple):
    text: str
    background: str
    ink: str
    own: bool


def render_page(template: str, package: str = "diffoseg.report", **content: Any) -> str:
    return template_named(template, package, counted=headline.counted, shown=shown).render(content)


def heat_map(
    rows: Sequence[tuple[str, str | None, Scores]], raters: Sequence[str]
) -> list[tuple[str, list[HeatCell]]]:
    """Colour (label, own rater, estimates by rater) rows, from their lowest mean to the highest."""
    means = [estimate["mean"] for *_, row in rows for estimate in row.values()] or [0]
    low, span = min(means), max(max(means) - min(means), 0.05)

    def cell(estimate: Any, own: bool) -> HeatCell:
        if estimate is None:
            return HeatCell("n/a", "#f3f4f6", "#555555", False)
        level = (estimate["mean"] - low) / span
        colour = to_hex(matplotlib.colormaps["Blues"](0.05 + 0.85 * level))
        return HeatCell(shown(estimate), colour, "#ffffff" if level > 0.66 else "#111111", own)

    return [(label, [cell(row.get(r), r == own) for r in raters]) for label, own, row in rows]


def picture(exhibits: Sequence[GalleryCase], raters: Sequence[str]) -> dict[str, Any]:
    rows = [row for exhibit in exhibits for row in exhibit.rows]
    return {"source": _embedded(render(rows, raters)), "titles": [row.title for row in rows]}


def scores_page(scores: Scores, thirds: Sequence[Sequence[GalleryCase]]) -> str:
    return render_page(
        "scores.html",
        scores=scores,
        conditions=headline.conditions(scores),
        model=headline.model_label(scores),
        leak=LEAK_NOTES.get(scores["leakage"], ""),
        headline=headline.with_references(scores, _HEADLINE),
        more=headline.with_references(scores, _MORE),
        surfaces=headline.with_references(scores, _SURFACES),
        structures=headline.by_structure(scores),
        own=headline.user_metrics(scores),
        identity=headline.by_identity(scores),
        verdict=headline.prompt_verdict(scores),
        objects=headline.with_references(scores, ("objects", *_BY_OBJECT)),
        objects_by_identity=headline.by_identity(scores, _BY_OBJECT),
        object_matrix=_cross_rater(scores, "object_f1"),
        matrices={
            "All references": _cross_rater(scores, "dice"),
            "Non-empty references alone": _cross_rater(scores, "dice_nonempty"),
        },
        everything=_every_measure(scores),
        calibration=_embedded(
            as_file(lambda: _reliability_curve(scores), format="png", dpi=150, facecolor="white")
        ),
        calibration_scores=[
            [headline.title(name, scores), *headline.cells(scores["metrics"], [name])]
            for name in ("brier", "uncertainty_correlation", "volume_crps")
            if name in scores["metrics"]
        ],
        groups=[_group_table(scores, column) for column in scores["groups"]],
        gallery={
            name: picture(exhibits, scores["raters"])
            for name, exhibits in zip(("Best", "Typical", "Worst"), thirds, strict=True)
            if exhibits
        },
    )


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


def _every_measure(scores: Scores) -> list[list[str]]:
    columns = {"Overall": scores["metrics"]}
    columns |= {name: part["metrics"] for name, part in headline.parts(scores).items()}
    rows = [["Measure", *columns, "Better", "Meaning"]]
    for name in scores["metrics"]:
        measure = measure_named(name)
        values = (shown(column.get(name), measure.digits) for column in columns.values())
        rows.append([headline.title(name, scores), *values, measure.better or "", measure.meaning])
    return rows


def _group_table(scores: Scores, column: str) -> list[list[str]]:
    split = scores["groups"][column]
    names = [name for name in GROUPED[:5] if name in scores["metrics"]]
    heading = "Raters who marked the case" if column == MARKED_BY else column
    rows = [[heading, "Cases", "Patients", *(headline.title(name, scores) for name in names)]]
    for value, group in split["values"].items():
        sizes = (f"{group['cases']:,}", f"{group['patients']:,}")
        rows.append([value, *sizes, *headline.cells(group["metrics"], names)])
    if split["gap"]:
        rows.append(["Highest minus lowest", "", "", *headline.cells(split["gap"], names)])
    return rows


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


def _embedded(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
