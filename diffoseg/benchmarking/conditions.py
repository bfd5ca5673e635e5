"""The conditions under which each model competed, and the warnings that belong beside the table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from diffoseg.benchmarking.rows import Row
from diffoseg.bundle.record import read_record
from diffoseg.config import Config
from diffoseg.data.case import Case, CaseFiles
from diffoseg.evaluation.comparison import Comparison
from diffoseg.evaluation.masks import packed
from diffoseg.evaluation.measures import Estimate, shown
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.metrics.overlap import Energy
from diffoseg.metrics.packing import pack
from diffoseg.model import Model
from diffoseg.networks.encoder import EncoderNetwork
from diffoseg.networks.methods import method_named
from diffoseg.utils.console import counted, log
from diffoseg.utils.tables import as_markdown

_BEARABLE_CPU_STEPS = 25


def budget_of(config: Config) -> str:
    iterations, minutes = config.train.iterations, config.train.minutes
    return f"{minutes:g} min" if iterations is None else counted(iterations, "iteration")


def announce(
    configs: Mapping[str, Config], steps: int | None, cases: int, *, cpu: bool, repeats: int = 1
) -> None:
    """Say what the study will cost, before it starts."""
    plan = ", ".join(f"{name} for {budget_of(config)}" for name, config in configs.items())
    plan += f", each {repeats} times" * (repeats > 1)
    log.info("To train: %s. To score: %s.", plan, counted(cases, "case"))
    for name, config in configs.items():
        if cpu and config.network.kind == "paper":
            count = steps or config.diffusion.steps
            if count != "auto" and count > _BEARABLE_CPU_STEPS:
                log.warning(
                    f"on a CPU, {name}'s {count} steps take minutes for each 128 x 128 slice. "
                    "Lower --steps, or name the other presets with --preset."
                )


def unequal_budgets(given: Model | None, configs: Mapping[str, Config]) -> list[str]:
    if given is None:
        return []
    own, theirs = budget_of(given.config), budget_of(next(iter(configs.values())))
    if own == theirs:
        return []
    return [f"The budgets differ: model had {own}, and each preset {theirs}."]


def conditions_of(row: Row) -> dict[str, Any]:
    """None where the network has no such thing. Iterations are a mean over folds and seeds."""
    model, network = row.model, row.model.network
    stages = [stage for each in row.models for stage in read_record(each.path).stages]
    has_encoder = issubclass(method_named(network.options.kind), EncoderNetwork)
    return {
        "preset": model.config.preset,
        "iterations": round(sum(stage["iterations"] for stage in stages) / len(row.models)),
        "batch_size": model.config.train.batch_size,
        "width": network.options.width if has_encoder else None,
        "steps": model.steps_or_default(row.steps) if network.diffuses else None,
    }


def ged_of_nothing(
    entries: Sequence[CaseFiles], labels: Sequence[int], convention: str
) -> Estimate:
    def of(case: Case) -> tuple[float, int]:
        drawn = filter(None, map(case.regions, case.structure_names))
        panels = [packed(regions.values(), case.image.shape[1:]) for regions in drawn]
        panels = panels or [pack(case.stack(case.raters, labels), len(labels))]
        empty = (replace(panel, bits=0 * panel.bits[:, :1]) for panel in panels)
        pairs = zip(empty, panels, strict=True)
        return sum(Energy.of(*pair, convention).ged().mean() for pair in pairs), len(panels)

    totals, counts = np.array([of(entry.load()) for entry in entries]).T[..., None]
    return Bootstrap([entry.patient for entry in entries], totals, counts).estimate(0)


def unlearnt(comparison: Comparison, nothing: Estimate) -> list[str]:
    names = [
        run["name"]
        for run in comparison["runs"]
        if run["metrics"]["ged"]["mean"] > nothing["mean"] - 1e-6
    ]
    said = f"No better than predicting nothing: {', '.join(names)}. Train for longer."
    return [said] if names else []


def footnotes(
    comparison: Comparison, scored: str, models: Mapping[str, Mapping[str, Any]], nothing: Estimate
) -> str:
    """Markdown, to follow the comparison's table."""
    conditions = [["Run", "Preset", "Iterations", "Batch size", "Width", "Sampling steps"]]
    for name, own in models.items():
        conditions.append(
            [name, *("n/a" if value is None else str(value) for value in own.values())]
        )
    scope = (
        f"These are {comparison['sampling']} samples {scored}, with 95% intervals over "
        f"{counted(comparison['patients'], 'patient')}. A lower GED is better, and higher is "
        f"better for the rest. Predicting nothing has a GED of {shown(nothing)}.\n"
    )
    return "\n".join([scope, as_markdown(conditions)])
