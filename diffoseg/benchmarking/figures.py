"""A benchmark's two figures: each method's masks beside the raters', and GED against time."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from diffoseg.benchmarking.methods import Row, SavedMasks
from diffoseg.data.case import CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.evaluation.masks import LABEL_MAP, Prediction, raters_masks
from diffoseg.evaluation.measures import marked_name
from diffoseg.evaluation.saved import SavedPredictions
from diffoseg.evaluation.selection import check_cases
from diffoseg.io.regions import members
from diffoseg.metrics.packing import join, pack
from diffoseg.report.closeups import close_ups
from diffoseg.report.pictures import as_file, as_png, side_by_side

_CASES, _SAMPLES = 5, 6
_NOTE = "Zoomed to the raters' outlines. What a sample marks farther away is not shown or counted."


def masks_figure(
    dataset: Dataset,
    cases: Sequence[CaseFiles],
    fold_of: Mapping[str, int],
    rows: Sequence[Row],
    saved: Sequence[SavedMasks],
    leakage: Mapping[str, str],
    seed: int,
) -> bytes:
    """A PDF of cases that are evenly spaced in the data's order, so that none is picked."""
    count, labels = min(_CASES, len(cases)), rows[0].models[0].labels
    files = {}
    for each in saved:
        found = SavedPredictions.find(each.folder, dataset).only(fold_of)
        files[each.name] = found.listed(labels, check_cases(dataset, cases).legend)
    pictured = []
    for number in range(count):
        case = cases[(2 * number + 1) * len(cases) // (2 * count)].load()
        panels = list(raters_masks(case, labels).items())
        # Several structures would be too many for one tile, so they take turns.
        structure, raters = panels[number % len(panels)]
        samples = {}
        for row in rows:
            model = row.models[fold_of[case.id]]
            drawn = model.sample_case(case, steps=row.steps, num_samples=_SAMPLES, seed=seed)
            own = Prediction(pack(drawn.numpy(), len(labels)), {})
            if structure != LABEL_MAP:
                own = own.of_classes(members(labels, case.structure_names)[structure])
            samples[row.name] = own.samples
        for name, listed in files.items():
            own = listed[case.id].read(case, labels, dataset.options)[structure]
            samples[name] = own.samples[:_SAMPLES]
        title, masks = ", ".join(filter(None, [case.id, structure])), join(list(samples.values()))
        pictured.append(close_ups(title, case.image, raters, masks, slices=1, of_methods=True)[-1])
    methods = {marked_name(name, leakage[name]): len(own) for name, own in samples.items()}
    return as_file(
        lambda: side_by_side(pictured, methods, dataset.raters, note=_NOTE, ink="black"),
        format="pdf",
        dpi=300,
        metadata={"CreationDate": None},
    )


def ged_against_time(
    comparisons: Mapping[str, Any], seconds: Mapping[str, Mapping[str, float]]
) -> bytes:
    """A panel for each kind of sampling, so that the two are not read against each other."""

    def figure() -> Figure:
        style.use("dark_background")  # For this figure alone, as `as_png` restores the settings.
        figure = Figure((9, 3.8), layout="constrained")
        panels = figure.subplots(1, len(comparisons), sharey=True, squeeze=False)[0]
        for axes, (sampling, comparison) in zip(panels, comparisons.items(), strict=True):
            times = seconds[sampling]
            narrow = max(times.values()) < 100 * min(times.values())
            for run, marker in zip(comparison["runs"], cycle("osD^vPX*h")):
                if run["name"] not in times:
                    continue
                ged, name = run["metrics"]["ged"], run["name"]
                label = textwrap.fill(marked_name(name, run["leakage"]), 24)
                reach = None
                if ged["low"] is not None:
                    reach = [[ged["mean"] - ged["low"]], [ged["high"] - ged["mean"]]]
                axes.errorbar(1000 * times[name], ged["mean"], reach, fmt=marker, label=label)
            samples = comparison["runs"][0]["samples"]
            axes.set(xscale="log", xlabel="Milliseconds per mask")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if narrow else (1,)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(NullFormatter())
            axes.set_title(f"{samples} {sampling} samples")
            axes.grid(alpha=0.3)
        panels[0].set_ylabel("GED with its 95% interval (lower is better)")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
        return figure

    return as_png(figure)
