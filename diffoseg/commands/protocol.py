"""`protocol`: a paper's folds, sample counts, raters and convention, by name."""

from itertools import product
from typing import Any

from diffoseg.commands.compare import compare
from diffoseg.commands.evaluate import evaluate
from diffoseg.commands.studies import as_published, study
from diffoseg.commands.train import train
from diffoseg.config import Config, preset_config
from diffoseg.data.cohort import open_data
from diffoseg.evaluation.comparison import Comparison
from diffoseg.evaluation.measures import SCORES_FILE
from diffoseg.evaluation.protocols import PROTOCOLS, Protocol
from diffoseg.evaluation.report.comparison import write_table
from diffoseg.training.budget import stage_budget
from diffoseg.training.requests import TrainRequest
from diffoseg.utils.console import log
from diffoseg.utils.defaults import SEED
from diffoseg.utils.errors import DiffosegError, suggest, whole_number
from diffoseg.utils.files import StrPath
from diffoseg.utils.settings import Overrides
from diffoseg.utils.tables import as_markdown

_RECORD = "protocol.json"
_TABLES = ["table.md", "table.csv", "table.tex"]
_RATERS, _SAMPLES, _CONVENTION = 4, 50, "diffoseg"
_MEASURES = (
    *(f"{name}_{count}" for name in ("ged", "soft_dice") for count in (10, 30, 50)),
    "dice_max",
    "dice_match",
    "rater_dice",
)


def protocol(
    name: str,
    data: StrPath,
    *,
    out: StrPath,
    preset: str | None = None,
    like_code: bool = False,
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
        name: "diffoseg-lidc", "diffoseg-npc", "dpersona-lidc" or "dpersona-npc".
        preset: By default that paper's own method.
        like_code: Also do the sound things in which DiffOSeg's code differs from its paper.
        minutes: The training budget of each fold, as is `iterations`.
        resume: Keep the folds that are done, and continue the one that is not.

    Returns:
        What `compare` returns for the pooled folds, with the `departures` from the paper's code.
    """
    if name not in PROTOCOLS:
        raise DiffosegError(f"{name!r} is not a protocol.", suggest(name, PROTOCOLS))
    steps = None if steps is None else whole_number("steps", steps, least=1)
    chosen = PROTOCOLS[name]
    preset, like_code = preset or chosen.preset, like_code and bool(chosen.optional)
    folds = _fold_settings(chosen, overrides or {}, like_code=like_code)
    first = TrainRequest(preset, None, folds["fold0"], minutes, iterations, seed).applied_to(None)
    cohort = open_data(data, first.data)
    if len(cohort.raters) != _RATERS:
        raise DiffosegError(
            f"has {len(cohort.raters)} raters, but {name} is defined for {_RATERS}.",
            "Pass the paper's data. For other data, use `diffoseg benchmark --folds`.",
            data,
        )
    if (cases := len(cohort.select(None))) != PROTOCOLS[name].cases:
        log.warning(
            f"This data has {cases:,} cases and the paper's has {PROTOCOLS[name].cases:,}, "
            "so the table is not comparable with the paper's."
        )
    record = {"protocol": name, "cases": cases, "steps": steps, "settings": first.flat()}
    record, before = record | {"like_code": like_code}, {"like_code": False}
    stages = _stages(first, like_code=like_code)
    kinds = [f"{kind}{suffix}" for kind in ("runs", "scores") for suffix in ("-stage1", "")]
    parts = [f"{kind}/{fold}" for kind in kinds for fold in folds]
    departures = chosen.departures(like_code=like_code)
    scoring: dict[str, Any] = {"num_samples": _SAMPLES, "convention": _CONVENTION, "steps": steps}
    with study(
        out, _RECORD, record, _TABLES, parts, resume=resume, force=force, assumed=before
    ) as output:
        folder = output.working_folder()
        for (fold, settings), (suffix, budget) in product(folds.items(), stages.items()):
            run, scores = (folder / f"{kind}{suffix}" / fold for kind in ("runs", "scores"))
            if (scores / SCORES_FILE).exists():
                log.info(f"{fold}{suffix} is already scored.")
                continue
            log.info(f"Training {fold}{suffix} of {name}.")
            continues = like_code and not suffix and not run.exists()
            model = train(
                data,
                run,
                preset=preset,
                seed=seed,
                init=folder / "runs-stage1" / fold if continues else None,
                resume=run.exists(),
                overrides=settings,
                device=device,
                **(budget or {"minutes": minutes, "iterations": iterations}),
            )
            evaluate(model, data, out=scores, seed=seed, force=True, **scoring)
        rows = ([folder / f"scores{suffix}" / fold for fold in folds] for suffix in stages)
        comparison = compare(*rows, measures=_MEASURES)
        comparison["departures"] = departures
        for row, suffix in zip(comparison["runs"], stages, strict=True):
            row["name"] = f"{name}, {preset}" + ", Stage I" * bool(suffix)
        with output.writing() as scratch:
            notes = as_markdown([["Not reproduced"], *([text] for text in departures)])
            for table in _TABLES:
                write_table(scratch / table, comparison, notes)
    return as_published(comparison, output)


def _stages(config: Config, *, like_code: bool) -> dict[str, dict[str, Any]]:
    """What to train, by the suffix of its folders. Stage I is kept apart only to be scored."""
    if not like_code:
        return {"": {}}
    whole = config.train
    first = stage_budget(whole, 1, (1, 2), whole.minutes or 0)
    if whole.iterations is None:
        budgets = [{"minutes": m} for m in (first.seconds, (whole.minutes or 0) - first.seconds)]
    else:
        counts = (stage_budget(whole, stage, (1, 2), 0).iterations or 1 for stage in (1, 2))
        budgets = [{"iterations": count} for count in counts]
    return {"-stage1": {"stage": 1, **budgets[0]}, "": {"stage": 2, **budgets[1]}}


def _fold_settings(
    chosen: Protocol, overrides: Overrides, *, like_code: bool
) -> dict[str, Overrides]:
    shared: dict[str, Any] = {}
    if chosen.inputs_of is not None:
        settings = preset_config(chosen.inputs_of).flat()
        shared = {k: v for k, v in settings.items() if k.startswith(("input.", "augment."))}
    if fixed := sorted(set(overrides) & set(chosen.folds["fold0"])):
        raise DiffosegError(f"the protocol fixes {fixed[0]}.", "Leave that setting out.")
    ranks = {"data.rank": False} if like_code and "data.rank" in chosen.folds["fold0"] else {}
    return {name: {**shared, **overrides, **fold, **ranks} for name, fold in chosen.folds.items()}
