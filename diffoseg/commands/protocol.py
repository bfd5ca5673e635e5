"""`protocol`: a paper's folds, sample counts, raters and convention, by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from diffoseg.commands.compare import compare
from diffoseg.commands.evaluate import evaluate
from diffoseg.commands.studies import as_published, study
from diffoseg.commands.train import train
from diffoseg.config import preset_config
from diffoseg.data.cohort import open_data
from diffoseg.evaluation.comparison import Comparison
from diffoseg.evaluation.measures import SCORES_FILE
from diffoseg.evaluation.report.comparison import write_table
from diffoseg.training.requests import TrainRequest
from diffoseg.utils.console import log
from diffoseg.utils.defaults import PROTOCOL_PRESET, SEED
from diffoseg.utils.errors import DiffosegError, suggest, whole_number
from diffoseg.utils.files import StrPath
from diffoseg.utils.settings import Overrides

_RECORD = "protocol.json"
_TABLES = ["table.md", "table.csv", "table.tex"]
_RATERS, _SAMPLES, _CONVENTION = 4, 50, "diffoseg"
_MEASURES = (
    *(f"{name}_{count}" for name in ("ged", "soft_dice") for count in (10, 30, 50)),
    "dice_max",
    "dice_match",
    "rater_dice",
)


@dataclass(frozen=True)
class Protocol:
    """Attributes:
    folds: The settings that make each fold, by its name.
    cases: How many cases the paper's own data holds.
    inputs_of: A preset whose input and augmentation settings the protocol fixes.
    """

    folds: Mapping[str, Overrides]
    cases: int
    inputs_of: str | None = None


PROTOCOLS = {
    "diffoseg-lidc": Protocol(
        {f"fold{i}": {"data.fold": f"dpersona-{i}", "data.rank": True} for i in range(4)}, 1609
    ),
    "diffoseg-npc": Protocol({"fold0": {}}, 170, inputs_of="npc"),
}


def protocol(
    name: str,
    data: StrPath,
    *,
    out: StrPath,
    preset: str = PROTOCOL_PRESET,
    minutes: float | None = None,
    iterations: int | None = None,
    steps: int | None = None,
    seed: int = SEED,
    resume: bool = False,
    device: str | None = None,
    force: bool = False,
    overrides: Overrides | None = None,
) -> Comparison:
    """Train and score every fold of a published protocol, and write the pooled table.

    Args:
        name: "diffoseg-lidc" or "diffoseg-npc".
        minutes: The training budget of each fold, as is `iterations`.
        resume: Keep the folds that are done, and continue the one that is not.

    Returns:
        What `compare` returns for the pooled folds.
    """
    if name not in PROTOCOLS:
        raise DiffosegError(f"{name!r} is not a protocol.", suggest(name, PROTOCOLS))
    steps = None if steps is None else whole_number("steps", steps, least=1)
    folds = _fold_settings(PROTOCOLS[name], overrides or {})
    first = TrainRequest(preset, None, folds["fold0"], minutes, iterations, seed).applied_to(None)
    cohort = open_data(data, first.data)
    if len(cohort.raters) != _RATERS:
        raise DiffosegError(
            f"has {len(cohort.raters)} raters, but {name} is defined for {_RATERS}.",
            "Pass the paper's data. For other data, copy examples/cross_rater_study.py.",
            data,
        )
    if (cases := len(cohort.select(None))) != PROTOCOLS[name].cases:
        log.warning(
            f"This data has {cases:,} cases and the paper's has {PROTOCOLS[name].cases:,}, "
            "so the table is not comparable with the paper's."
        )
    record = {"protocol": name, "cases": cases, "steps": steps, "settings": first.flat()}
    parts = [f"{kind}/{fold}" for kind in ("runs", "scores") for fold in folds]
    with study(out, _RECORD, record, _TABLES, parts, resume=resume, force=force) as output:
        folder = output.working_folder()
        for fold, settings in folds.items():
            if (folder / "scores" / fold / SCORES_FILE).exists():
                log.info(f"{fold} is already scored.")
                continue
            log.info(f"Training {fold} of {name}.")
            run = folder / "runs" / fold
            budget: dict[str, Any] = {"minutes": minutes, "iterations": iterations, "seed": seed}
            model = train(
                data,
                run,
                preset=preset,
                resume=run.exists(),
                overrides=settings,
                device=device,
                **budget,
            )
            scoring: dict[str, Any] = {
                "num_samples": _SAMPLES,
                "convention": _CONVENTION,
                "steps": steps,
            }
            evaluate(model, data, out=folder / "scores" / fold, seed=seed, force=True, **scoring)
        comparison = compare([folder / "scores" / fold for fold in folds], measures=_MEASURES)
        comparison["runs"][0]["name"] = f"{name}, {preset}"
        with output.writing() as scratch:
            for table in _TABLES:
                write_table(scratch / table, comparison)
    return as_published(comparison, output)


def _fold_settings(chosen: Protocol, overrides: Overrides) -> dict[str, Overrides]:
    shared: dict[str, Any] = {}
    if chosen.inputs_of is not None:
        settings = preset_config(chosen.inputs_of).flat()
        shared = {k: v for k, v in settings.items() if k.startswith(("input.", "augment."))}
    if fixed := sorted(set(overrides) & set(chosen.folds["fold0"])):
        raise DiffosegError(f"the protocol fixes {fixed[0]}.", "Leave that setting out.")
    return {name: {**shared, **overrides, **fold} for name, fold in chosen.folds.items()}
