"""`benchmark`: train every preset at one budget, score them alike, and write the table."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffoseg.bundle.record import WEIGHTS
from diffoseg.commands.compare import compare
from diffoseg.commands.evaluate import evaluate
from diffoseg.commands.studies import as_published, started_with, study
from diffoseg.commands.train import train
from diffoseg.config import Config, preset_config
from diffoseg.data.case import Entry
from diffoseg.data.cohort import open_data
from diffoseg.evaluation.benchmark.conditions import (
    announce,
    conditions_of,
    footnotes,
    unequal_budgets,
    unlearnt,
)
from diffoseg.evaluation.benchmark.rows import Row, level_sets_of, with_own_level_sets
from diffoseg.evaluation.comparison import Comparison
from diffoseg.evaluation.measures import FORMAT, INDEPENDENT, REPRESENTATIVE, SCORES_FILE
from diffoseg.evaluation.report.comparison import write_table
from diffoseg.evaluation.report.ged_time import ged_against_time
from diffoseg.evaluation.runs import read_run
from diffoseg.evaluation.selection import select_cases
from diffoseg.inference.loading import load
from diffoseg.inference.model import Model
from diffoseg.training.requests import TrainRequest
from diffoseg.utils.console import log
from diffoseg.utils.defaults import BENCHMARK_PRESETS, NUM_SAMPLES, SEED
from diffoseg.utils.distributed import distributed_context
from diffoseg.utils.errors import DiffosegError, whole_number
from diffoseg.utils.files import StrPath, read_versioned_json, write_json
from diffoseg.utils.settings import Overrides

PLOT = "ged-time.png"

_FORMAT = 1
_RECORD = "benchmark.json"
_MEASURES = {
    INDEPENDENT: ("ged", "ged_unbiased", "hm_iou", "soft_dice", "rater_dice"),
    REPRESENTATIVE: ("ged", "hm_iou", "soft_dice"),
}
_TABLES = {kind: [f"{kind}.{suffix}" for suffix in ("md", "csv", "tex")] for kind in _MEASURES}
_BUDGET = ("train.minutes", "train.iterations")
_SHARED_WITH_ENCODER = ("input.", "augment.", "train.", "network.width", "network.backbone")
_TIMED_CASES = 100
_FORMER_DEFAULTS = {
    "input.size": None,
    "consensus.law": "subset",
    "network.latent": "global",
    "train.miss_weight": 7.0,
    "train.noisy_draws": 2,
}


def benchmark(
    data: StrPath,
    *,
    out: StrPath,
    model: StrPath | Model | None = None,
    preset: Sequence[str] = (),
    minutes: float | None = None,
    iterations: int | None = None,
    split: str = "val",
    num_samples: int = NUM_SAMPLES,
    steps: int | None = None,
    seed: int = SEED,
    resume: bool = False,
    device: str | None = None,
    force: bool = False,
    overrides: Overrides | None = None,
) -> dict[str, Any]:
    """Set each model against the first, with paired intervals, and plot GED against time.

    Args:
        model: A trained model for the first row, in place of `fast`. The presets then take its
            budget, and those that share its encoder take its size, augmentation and optimiser.
        preset: The presets to train. By default `fast`, `unet`, `prob-unet` and `paper`.
        minutes: The training budget of each preset, as is `iterations`.
        steps: Sampling steps for `paper`, whose own 250 take minutes a slice on a CPU.
        resume: Keep the runs and scores that are done. Times are always measured anew.

    Returns:
        The content of results.json: what `compare` returns, under "independent" and
        "representative", `ged_of_nothing`, and by row the conditions under "models",
        `seconds_per_mask` and `seconds_per_representative_mask`.
    """
    num_samples = whole_number("num_samples", num_samples, least=1)
    steps = None if steps is None else whole_number("steps", steps, least=1)
    with distributed_context(device) as context:
        if context.size > 1:
            raise DiffosegError("benchmark times one process.", "Run it without torchrun.")
    given = None if model is None else load(model, device=device)
    names = [preset] if isinstance(preset, str) else list(dict.fromkeys(preset))
    names = names or [name for name in BENCHMARK_PRESETS if given is None or name != "fast"]
    asked = TrainRequest(None, None, overrides, minutes, iterations, seed)
    stored = started_with(out, _RECORD, resume=resume) or {}
    earlier = stored.get("presets", [])
    # A study may go on without some of its presets.
    started = earlier if resume and set(names) <= set(earlier) else names
    recorded = {name: asked.applied_to(_like(name, given)) for name in started}
    for name, settings in stored.get("settings", {}).items() if resume else ():
        if name in recorded:
            recorded[name] = _as_started(recorded[name], settings)
    configs = {name: recorded[name] for name in names}
    options = configs[names[0]].data
    entries = select_cases(open_data(data, options, real_only=True), split)
    record = {
        "model": None if given is None else _fingerprint(given),
        "cases": [entry.id for entry in entries],
        "samples": num_samples,
        "steps": steps,
        "presets": started,
        "settings": {name: config.flat() for name, config in recorded.items()},
    }
    files = [*_TABLES[INDEPENDENT], *_TABLES[REPRESENTATIVE], PLOT, "results.json"]
    folders, inputs = _folders([*earlier, *names]), [] if given is None else [given.path / WEIGHTS]
    with study(
        out, _RECORD, record, files, folders, resume=resume, force=force, inputs=inputs
    ) as output:
        folder = output.working_folder()
        announce(configs, steps, len(entries), cpu=context.device.type == "cpu")
        unequal = unequal_budgets(given, configs)
        for warning in unequal:
            log.warning(warning)

        rows = [] if given is None else [Row("model", given)]
        for name, config in configs.items():
            log.info("Training %s.", name)
            run = folder / "runs" / name
            trained = train(
                data,
                run,
                preset=name,
                overrides=_changes(config),
                backbone=given.network.options.user_backbone
                if given and config.network.backbone
                else None,
                resume=run.exists(),
                device=device,
            )
            rows.append(Row(name, trained, steps if config.network.kind == "paper" else None))
        rows = with_own_level_sets(rows)
        reading = {f"data.{key}": value for key, value in options.flat().items()}
        scoring = {"split": split, "num_samples": num_samples, "seed": seed, "overrides": reading}
        comparisons = {kind: _compared(rows, data, folder, kind, scoring) for kind in _MEASURES}
        models = {row.name: conditions_of(row) for row in rows}
        scores = read_versioned_json(
            folder / INDEPENDENT / rows[0].name / SCORES_FILE, newest=FORMAT
        )
        nothing = scores["references"]["nothing"]["ged"]
        poor = {kind: unlearnt(comparison, nothing) for kind, comparison in comparisons.items()}
        for kind, comparison in comparisons.items():
            comparison["warnings"] += unequal + poor[kind]
            as_published(comparison, output)
        for warning in poor[INDEPENDENT]:
            log.warning(warning)
        cases = [entry.load() for entry in entries[:: -(-len(entries) // _timed_cases(entries))]]
        seconds = {
            kind: {
                row.name: row.seconds_per_mask(
                    cases, num_samples, representative=kind == REPRESENTATIVE
                )
                for row in rows
            }
            for kind in _MEASURES
        }
        content = {
            "format": _FORMAT,
            **comparisons,
            "models": models,
            "ged_of_nothing": nothing,
            "seconds_per_mask": seconds[INDEPENDENT],
            "seconds_per_representative_mask": seconds[REPRESENTATIVE],
        }
        with output.writing() as scratch:
            for kind, comparison in comparisons.items():
                notes = footnotes(comparison, split, models, nothing)
                for table in _TABLES[kind]:
                    write_table(scratch / table, comparison, notes)
            (scratch / PLOT).write_bytes(ged_against_time(comparisons, seconds))
            write_json(scratch / "results.json", content)
    return content


def _folders(presets: Sequence[str]) -> list[str]:
    rows = [row for name in ("model", *presets) for row in (name, level_sets_of(name))]
    scores = [f"{kind}/{row}" for kind in _MEASURES for row in rows]
    return [*(f"runs/{name}" for name in presets), *scores]


def _like(preset: str, given: Model | None) -> Config:
    """The preset under the conditions of the given model, or else of `fast`."""
    config = preset_config(preset)
    conditions = preset_config("fast") if given is None else given.config
    shared: tuple[str, ...] = (*_BUDGET, "data.")
    if given is not None and "paper" not in (config.network.kind, conditions.network.kind):
        shared += _SHARED_WITH_ENCODER
    return config.updated({k: v for k, v in conditions.flat().items() if k.startswith(shared)})


def _as_started(config: Config, stored: Overrides) -> Config:
    """A study from before these settings came from the data goes on with their fixed defaults."""
    if "network.latent" in stored:
        return config
    asked = config.flat()
    return config.updated({k: v for k, v in _FORMER_DEFAULTS.items() if asked[k] == "auto"})


def _changes(config: Config) -> Overrides:
    """What differs from the preset. A run that is older than a default must not be asked for it."""
    preset = preset_config(config.preset).flat()
    return {key: value for key, value in config.flat().items() if value != preset[key]}


def _fingerprint(model: Model) -> str:
    weights = (tensor.cpu().numpy().tobytes() for tensor in model.network.state_dict().values())
    return hashlib.sha256(b"".join(weights)).hexdigest()


def _timed_cases(entries: Sequence[Entry]) -> int:
    """As many cases as fit in little memory."""
    return max(min(_TIMED_CASES, 2**27 // entries[0].load().image.size), 1)


def _compared(
    rows: Sequence[Row], data: StrPath, folder: Path, kind: str, scoring: dict[str, Any]
) -> Comparison:
    measured: set[str] = set()
    for row in rows:
        out = folder / kind / row.name
        if not (out / SCORES_FILE).exists():
            log.info("Scoring the %s samples of %s.", kind, row.name)
            evenly = kind == REPRESENTATIVE
            model = row.panel_only() if evenly else row.model
            evaluate(
                model, data, out=out, steps=row.steps, representative=evenly, force=True, **scoring
            )
        measured |= set(read_run(out).values)
    measures = [name for name in _MEASURES[kind] if name in measured]
    return compare(*(folder / kind / row.name for row in rows), measures=measures)
