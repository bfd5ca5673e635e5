"""GED against time per mask."""

import textwrap
from collections.abc import Mapping
from itertools import cycle
from typing import Any

from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from diffoseg.evaluation.measures import marked_name
from diffoseg.report.pictures import as_png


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
