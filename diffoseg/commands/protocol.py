"""`protocol`: a paper's folds, sample counts, raters and convention, by name."""

from typing import Any

from diffoseg.benchmarking.protocols import PROTOCOLS, Protocol
from diffoseg.benchmarking.studies import ScoredSplit, as_published, check_given_once, study
from diffoseg.config import Config, preset_config
from diffoseg.data.opening import open_data
from diffoseg.data.options import data_options
from diffoseg.evaluation.comparison import Comparison
from diffoseg.networks.methods import method_named
from diffoseg.report.comparison import write_table
from diffoseg.scoring.cases import Sampling
from diffoseg.scoring.compare import compare_named
from diffoseg.scoring.evaluate import steps_without_effect
from diffoseg.training.budget import stage_budget
from diffoseg.training.settings import GivenSettings, SharedSettings
from diffoseg.training.train import train
from diffoseg.training.unused_settings import refuse_unused
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError, suggest, whole_number
from diffoseg.utils.files import StrPath
from diffoseg.utils.settings import Overrides
from diffoseg.utils.tables import as_markdown

_RECORD = "protocol.json"
_TABLES = ["table.md", "table.csv", "table.tex"]
# Those of every protocol, since one may replace another.
_PARTS = [
    f"{kind}{suffix}/{fold}"
    for kind in ("runs", "scores")
    for suffix in ("-stage1", "")
    for fold in sorted({fold for each in PROTOCOLS.values() for fold in each.folds})
]
_BUDGET = ("train.minutes", "train.iterations")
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
    seed: int | None = None,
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
        resume: Keep the folds whose inputs are unchanged, and continue the unfinished one.

    Returns:
        What `compare` returns for the pooled folds, with the `departures` from the paper's code.
    """
    if name not in PROTOCOLS:
        raise DiffosegError(f"{name!r} is not a protocol.", suggest(name, PROTOCOLS))
    steps = None if steps is None else whole_number("steps", steps, least=1)
    chosen = PROTOCOLS[name]
    if like_code and not chosen.optional:
        cause = f"{name} always does all that is sound in its paper's code."
        raise DiffosegError(cause, "Leave out --like-code.")
    check_given_once(overrides, minutes=minutes, iterations=iterations, seed=seed)
    preset = preset or chosen.preset
    folds = _fold_settings(chosen, overrides or {}, like_code=like_code)
    first = GivenSettings(preset, None, folds["fold0"], minutes, iterations, seed).applied_to(None)
    if steps is not None and not method_named(first.network.kind).diffuses:
        raise steps_without_effect(preset)
    asked = GivenSettings(preset, None, overrides, minutes, iterations, seed)
    refuse_unused(asked.changes(None), first.unused())
    cohort = open_data(data, first.data)
    if len(cohort.raters) != _RATERS:
        raise DiffosegError(
            f"has {len(cohort.raters)} raters, but {name} is defined for {_RATERS}.",
            "Pass the paper's data. For other data, use `diffoseg benchmark --folds`.",
            data,
        )
    warnings = []
    if (cases := len(cohort.select(None))) != chosen.cases:
        warnings.append(
            f"This data has {cases:,} cases and the paper's has {chosen.cases:,}, "
            "so the table is not comparable with the paper's."
        )
        log.warning(warnings[0])
    record = {"protocol": name, "cases": cases, "steps": steps, "settings": first.flat()}
    record, before = record | {"like_code": like_code}, {"like_code": False}
    stages = _stages(first, like_code=like_code)
    sampling = Sampling(_SAMPLES, False, steps, first.seed)
    departures = chosen.departures(like_code=like_code)
    with study(
        out, _RECORD, record, _TABLES, _PARTS, resume=resume, force=force, assumed=before
    ) as output:
        folder = output.working_folder()
        for fold, settings in folds.items():
            held_out = _held_out(data, first, settings)
            for suffix, budget in stages.items():
                run, scores = (folder / f"{kind}{suffix}" / fold for kind in ("runs", "scores"))
                log.info(f"Training {fold}{suffix} of {name}.")
                continues = like_code and not suffix and not run.exists()
                model = train(
                    data,
                    run,
                    preset=preset,
                    seed=first.seed,
                    init=folder / "runs-stage1" / fold if continues else None,
                    resume=run.exists(),
                    overrides=SharedSettings(
                        {k: v for k, v in settings.items() if k not in _BUDGET}
                    ),
                    device=device,
                    **budget,
                )
                held_out.score(model, sampling, scores, f"{fold}{suffix}")
        rows = {
            f"{name}, {preset}" + ", Stage I" * bool(suffix): [
                folder / f"scores{suffix}" / fold for fold in folds
            ]
            for suffix in stages
        }
        comparison = compare_named(rows, _MEASURES)
        comparison["warnings"] += warnings
        comparison["departures"] = departures
        with output.writing() as scratch:
            notes = as_markdown([["Not reproduced"], *([text] for text in departures)])
            for table in _TABLES:
                write_table(scratch / table, comparison, notes)
    return as_published(comparison, output)


def _held_out(data: StrPath, config: Config, settings: Overrides) -> ScoredSplit:
    own = {key: value for key, value in settings.items() if key.startswith("data.")}
    options = data_options(own, config.data)
    cohort = open_data(data, options, real_only=True)
    split = "test" if cohort.select("test") else "val"
    return ScoredSplit(data, split, options, cohort.select(split), _CONVENTION)


def _stages(config: Config, *, like_code: bool) -> dict[str, dict[str, Any]]:
    """What to train, by the suffix of its folders. Stage I is kept apart only to be scored."""
    whole = config.train
    if not like_code:
        return {"": {"minutes": whole.minutes, "iterations": whole.iterations}}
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
