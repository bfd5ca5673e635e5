"""The page that shows whether to trust the made cases."""

from collections.abc import Callable, Collection, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure

from diffoseg.counterfactuals.checks import evenly
from diffoseg.counterfactuals.cohort import Cohort
from diffoseg.counterfactuals.record import GeneratorRecord
from diffoseg.counterfactuals.requests import Request
from diffoseg.counterfactuals.variables import Variable
from diffoseg.counterfactuals.window import View
from diffoseg.data.case import Case
from diffoseg.evaluation.measures import Estimate, shown
from diffoseg.report.colours import PALETTE
from diffoseg.report.pages import embedded
from diffoseg.report.pictures import Plane, as_png, before_and_after
from diffoseg.report.templating import template_named

_PICTURED, _PER_SHEET, _MOST_PANELS, _MOST_POINTS = 12, 4, 6, 3000
_DISTANCES = {
    "composition_1": "Composition: one edit that changes nothing",
    "composition_10": "Composition: ten of them",
    "reversibility": "Reversibility: an edit, and its undoing",
    "edit": "For comparison, the edit alone",
}


def effectiveness_rows(summary: dict[str, Any]) -> list[list[str]]:
    rows = [
        [name, *(_shown(own[key]) for key in ("made", "unedited", "real"))]
        for name, own in summary["effectiveness"].items()
    ]
    return [["Error in", "Made cases", "Their sources, unedited", "Real cases"], *rows]


def _shown(estimate: Estimate) -> str:
    return shown(estimate, 3 if estimate["mean"] < 1 else 2 if estimate["mean"] < 10 else 1)


def page(
    summary: dict[str, Any],
    record: GeneratorRecord,
    cohort: Cohort,
    requests: Sequence[Request],
    make: Callable[[Request], Case],
) -> str:
    rows = [_pair(record, cohort, each, make(each)) for each in evenly(requests, _PICTURED)]
    sheets = [rows[start : start + _PER_SHEET] for start in range(0, len(rows), _PER_SHEET)]
    distances = [
        [title, *(_shown(summary["distances"][key][part]) for part in ("image", "masks"))]
        for key, title in _DISTANCES.items()
    ]
    scatter = as_png(lambda: _scatter(record.variables, cohort.values, requests, summary["set"]))
    return template_named("augmentation.html", __package__).render(
        summary=summary,
        effectiveness=effectiveness_rows(summary),
        distances=[["Distance from the source", "Image", "Masks"], *distances],
        gallery=[embedded(before_and_after(each, record.window.raters)) for each in sheets],
        scatter=embedded(scatter),
    )


def _pair(
    record: GeneratorRecord, cohort: Cohort, request: Request, made: Case
) -> tuple[str, Plane, Plane]:
    """Both in the source's window and grey scale. Of a volume, the middle slice."""
    source = cohort.training[request.source].load()
    *slices, rows, columns = View(record.window, source).box
    place = (*((side.start + side.stop) // 2 for side in slices), rows, columns)
    images = np.stack([case.image[0][place] for case in (source, made)]).astype(float)
    grey = (255 * (images - images.min()) / max(np.ptp(images), 1e-12)).astype(np.uint8)
    before, after = (
        Plane(image, {rater: mask[place] for rater, mask in case.merged().masks.items()})
        for image, case in zip(grey, (source, made), strict=True)
    )
    changes = [
        f"{each.name} {_brief(each, old)} to {_brief(each, new)}"
        for each, old, new in zip(record.variables, request.old, request.new, strict=True)
        if old != new
    ]
    return (
        "Outside the data: " * bool(request.outside) + (", ".join(changes) or "No change"),
        before,
        after,
    )


def _brief(variable: Variable, value: float) -> str:
    return variable.text_of(value) if variable.categories else f"{value:.3g}"


def _scatter(
    variables: Sequence[Variable],
    cohort: np.ndarray,
    requests: Sequence[Request],
    wanted: Collection[str],
) -> Figure:
    """Each attribute that was set against each other one."""
    style.use("dark_background")  # For this figure alone, as `as_png` restores the settings.
    pairs = [
        pair
        for pair in combinations(range(len(variables)), 2)
        if any(variables[index].name in wanted for index in pair)
    ][:_MOST_PANELS] or [(0, 0)]
    some, rng = evenly(requests, _MOST_POINTS), np.random.default_rng(0)
    layers: dict[str, tuple[Any, str]] = {
        "Training cases": (rng.permutation(cohort)[:_MOST_POINTS], "#aaaaaa"),
        "Made": ([each.new for each in some if not each.outside], PALETTE[1]),
        "Made, outside the data": ([each.new for each in some if each.outside], "#ff5533"),
    }
    figure = Figure((3.2 * min(len(pairs), 3) + 2, 3 * -(-len(pairs) // 3)), layout="constrained")
    for number, pair in enumerate(pairs, 1):
        axes = figure.add_subplot(-(-len(pairs) // 3), min(len(pairs), 3), number)
        for label, (rows, colour) in layers.items():
            points = np.reshape(rows, (-1, len(variables)))[:, pair]
            is_category = [bool(variables[index].categories) for index in pair]
            points = points + rng.uniform(-0.3, 0.3, points.shape) * is_category
            axes.scatter(
                points[:, 0], points[:, 1], s=7, c=colour, alpha=0.6, linewidths=0, label=label
            )
        for axis, index in zip((axes.xaxis, axes.yaxis), pair, strict=True):
            axis.set_label_text(variables[index].name)
            if categories := variables[index].categories:
                axis.set_ticks(range(len(categories)), categories)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", markerscale=2)
    return figure
