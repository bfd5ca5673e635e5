"""`benchmark`: train every preset at one budget, score them alike, and write the table."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from diffoseg.benchmarking.conditions import (
    announce,
    conditions_of,
    footnotes,
    ged_of_nothing,
    unequal_budgets,
    unlearnt,
)
from diffoseg.benchmarking.entrants import (
    Entrant,
    SavedMasks,
    check_names,
    folder_of,
    from_backbone,
    from_preset,
    saved_masks,
)
from diffoseg.benchmarking.folds import Repeat, repeats_of, seeds_meant
from diffoseg.benchmarking.ged_time import ged_against_time
from diffoseg.benchmarking.rows import Row, level_sets_of, with_own_level_sets
from diffoseg.benchmarking.scores import MEASURES, Scorer
from diffoseg.benchmarking.studies import as_published, check_given_once, started_with, study
from diffoseg.bundle.migrations import as_started
from diffoseg.bundle.record import WEIGHTS
from diffoseg.config import Config, preset_config
from diffoseg.data.case import CaseFiles
from diffoseg.data.listing import full_path
from diffoseg.data.opening import open_data
from diffoseg.data.options import DataOptions, data_options
from diffoseg.evaluation.measures import INDEPENDENT, REPRESENTATIVE
from diffoseg.evaluation.results import check_options
from diffoseg.evaluation.selection import select_cases
from diffoseg.model import Model, load
from diffoseg.networks.backbones import BackboneFactory
from diffoseg.report.comparison import write_table
from diffoseg.training.settings import GivenSettings, SharedSettings
from diffoseg.training.train import train
from diffoseg.training.unused_settings import refuse_unused
from diffoseg.utils.console import log
from diffoseg.utils.defaults import BENCHMARK_PRESETS, CONVENTION, NUM_SAMPLES, SEED, TOLERANCE
from diffoseg.utils.distributed import distributed_context
from diffoseg.utils.errors import DiffosegError, whole_number
from diffoseg.utils.files import StrPath, write_json
from diffoseg.utils.ledger import LEDGER
from diffoseg.utils.outputs import Output
from diffoseg.utils.settings import Overrides

PLOT, FIGURE = "ged-time.png", "masks.pdf"

_FORMAT = 1
_RECORD, _RESULTS = "benchmark.json", "results.json"
_TABLES = {kind: [f"{kind}.{suffix}" for suffix in ("md", "csv", "tex")] for kind in MEASURES}
_FILES = [*_TABLES[INDEPENDENT], *_TABLES[REPRESENTATIVE], PLOT, FIGURE, _RESULTS]
_SECONDS = {INDEPENDENT: "seconds_per_mask", REPRESENTATIVE: "seconds_per_representative_mask"}
_TIMED_CASES = 100


def benchmark(
    data: StrPath,
    *,
    out: StrPath,
    model: StrPath | Model | None = None,
    preset: Sequence[StrPath] = (),
    backbones: Mapping[str, BackboneFactory] | None = None,
    masks: Mapping[str, StrPath] | Sequence[StrPath] = (),
    minutes: float | None = None,
    iterations: int | None = None,
    split: str | None = None,
    folds: int | None = None,
    seeds: int | Sequence[int] | None = None,
    num_samples: int = NUM_SAMPLES,
    representative: bool = True,
    convention: str = CONVENTION,
    steps: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    device: str | None = None,
    force: bool = False,
    overrides: Overrides | None = None,
) -> dict[str, Any]:
    """Set each model against the first, with paired intervals, and plot GED against time.

    Args:
        model: A trained model for the first row, in place of `fast`. The presets then take its
            budget, and those that share its encoder take its size, augmentation and optimiser.
        preset: The presets to train, or files of settings. By default `fast`, `unet`,
            `prob-unet` and `paper`.
        backbones: Further rows by name: `fast` with each of these as its backbone.
        masks: Further rows: folders of masks as `score` takes them, by name or named by folder.
        minutes: The budget of each training run, as is `iterations`.
        split: The cases to score, "val" by default.
        folds: Score every case by cross-validation over patients, in place of one split.
        seeds: Train this many times from `seed` on, or with these seeds, and average by case.
        representative: Also make the table of representative sets.
        steps: Sampling steps for `paper`, whose own 250 take minutes a slice on a CPU.
        resume: Keep the runs and scores whose inputs are unchanged. Times are measured anew.

    Returns:
        The content of results.json: what `compare` returns, under "independent" and
        "representative", `ged_of_nothing`, and by row the conditions under "models",
        `seconds_per_mask` and `seconds_per_representative_mask`.
    """
    num_samples = whole_number("num_samples", num_samples, least=1)
    steps = None if steps is None else whole_number("steps", steps, least=1)
    check_options(convention, TOLERANCE)
    with distributed_context(device) as context:
        if context.size > 1:
            raise DiffosegError("benchmark times one process.", "Run it without torchrun.")
    given = None if model is None else load(model, device=device)
    check_given_once(overrides, minutes=minutes, iterations=iterations, folds=folds, seed=seed)
    listed = _seeds(seeds, seed, overrides)
    overrides = {key: value for key, value in (overrides or {}).items() if key != "seed"}
    asked = GivenSettings(None, None, overrides, minutes, iterations, listed[0])
    stored = started_with(out, _RECORD, resume=resume) or {}
    entrants = _entrants(preset, backbones or {}, given, asked, stored if resume else {})
    if not (resume and stored):  # A study that goes on without a row keeps that row's settings.
        _refuse_unused(asked, entrants)
    saved, names = saved_masks(masks), [entrant.name for entrant in entrants]
    first = "model" if given else names[0]
    check_names([*["model"] * bool(given), level_sets_of(first), *names, *(s.name for s in saved)])
    for each in saved:
        is_inside = full_path(each.folder).is_relative_to(full_path(Path(data)))
        if is_inside and not (each.folder / LEDGER).exists():
            cause = "lies inside the data, so training could take its masks for a rater's."
            raise DiffosegError(cause, "Move it out of the data's folder.", each.folder)
        if each.sampling == REPRESENTATIVE and not representative:
            cause = "holds representative sets, whose table is left out."
            raise DiffosegError(cause, "Leave out --no-representative.", each.folder)
    options = entrants[0].config.data
    repeats = _repeats(folds, listed, options, split, has_model=given is not None)
    split = (split or "val") if folds is None else "test"
    cases = [_cases(data, data_options(repeat.data_settings, options), split) for repeat in repeats]
    scorer = Scorer(data, options, split, repeats, cases, num_samples, convention)
    # A study may go on without some of its rows, or with more.
    settings = stored.get("settings", {}) if resume else {}
    settings = settings | {entrant.name: entrant.config.flat() for entrant in entrants}
    kinds_trained = [own["network.kind"] for own in settings.values()]
    if steps is not None and "paper" not in [*kinds_trained, given and given.config.network.kind]:
        cause = "--steps is for `paper` alone, which has no row."
        raise DiffosegError(cause, "Leave it out. A preset's file can set diffusion.steps.")
    record = {
        "model": None if given is None else _fingerprint(given),
        "cases": [entry.id for entry in scorer.entries],
        "samples": num_samples,
        "steps": steps,
        "presets": list(settings),
        "settings": settings,
        "masks": list(dict.fromkeys([*stored.get("masks", []) * resume, *(s.name for s in saved)])),
        "convention": convention,
        "folds": folds,
        "seeds": listed,
    }
    # While one study replaces another, each has its own record.
    records = (stored, started_with(out, _RECORD, resume=False) or {})
    earlier = [name for own in records for key in ("presets", "masks") for name in own.get(key, [])]
    folders = _folders([*earlier, *names, *(each.name for each in saved)])
    inputs = [] if given is None else [given.path / WEIGHTS]
    with study(
        out,
        _RECORD,
        record,
        _FILES,
        folders,
        resume=resume,
        force=force,
        inputs=inputs,
        may_grow=("presets", "masks"),
        assumed={"convention": CONVENTION, "folds": None, "seeds": listed[:1]},
    ) as output:
        folder = output.working_folder()
        configs = {entrant.name: entrant.config for entrant in entrants}
        cpu = context.device.type == "cpu"
        announce(configs, steps, len(scorer.entries), cpu=cpu, repeats=len(repeats))
        unequal = unequal_budgets(given, configs)
        for warning in unequal:
            log.warning(warning)
        # First, so that a missing file shows before hours of training.
        for each in saved:
            scorer.score_saved(each, folder)
        rows = [] if given is None else [_row("model", [given] * len(repeats), steps)]
        for entrant in entrants:
            models = [_trained(entrant, repeat, data, folder, device) for repeat in repeats]
            rows.append(_row(entrant.name, models, steps))
        kinds = list(MEASURES) if representative else [INDEPENDENT]
        return _tabulated(output, scorer, with_own_level_sets(rows), saved, kinds, unequal)


def _seeds(
    seeds: int | Sequence[int] | None, seed: int | None, overrides: Overrides | None
) -> list[int]:
    if "seed" in (overrides or {}):
        seed = Config().updated(overrides).seed
    if isinstance(seeds, Sequence) and seed is not None:
        raise DiffosegError("both a seed and a list of seeds are given.", "Leave one out.")
    return seeds_meant(seeds, SEED if seed is None else whole_number("seed", seed, least=0))


def _refuse_unused(asked: GivenSettings, entrants: Sequence[Entrant]) -> None:
    """A setting must act on at least one row."""
    for entrant in entrants:
        refuse_unused(entrant.from_file, entrant.config.unused())
    first, *others = (entrant.config.unused() for entrant in entrants)
    unused = {key: needs for key, needs in first.items() if all(key in own for own in others)}
    refuse_unused(asked.changes(preset_config(entrants[0].config.preset)), unused)


def _row(name: str, models: list[Model], steps: int | None) -> Row:
    return Row(name, models, steps if models[0].config.network.kind == "paper" else None)


def _entrants(
    preset: Sequence[StrPath],
    backbones: Mapping[str, BackboneFactory],
    given: Model | None,
    asked: GivenSettings,
    stored: Mapping[str, Any],
) -> list[Entrant]:
    sources = [preset] if isinstance(preset, str | PathLike) else list(dict.fromkeys(preset))
    sources = sources or [name for name in BENCHMARK_PRESETS if given is None or name != "fast"]
    entrants = [from_preset(source, given, asked.applied_to) for source in sources]
    entrants += [
        from_backbone(name, own, given, asked.applied_to) for name, own in backbones.items()
    ]
    earlier = stored.get("settings", {})
    return [
        replace(each, config=as_started(each.config, earlier[each.name]))
        if each.name in earlier
        else each
        for each in entrants
    ]


def _repeats(
    folds: int | None, seeds: list[int], options: DataOptions, split: str | None, *, has_model: bool
) -> list[Repeat]:
    if folds is not None:
        folds = whole_number("folds", folds, least=2)
        if has_model:
            raise DiffosegError(
                "a trained model cannot be cross-validated: it may have seen every fold.",
                "Leave out --folds, or give its settings as a file with --preset.",
            )
        if options.fold is not None or split not in (None, "all"):
            raise DiffosegError(
                "folds score every case.", "Leave out --split and data.fold, or --folds."
            )
    return repeats_of(folds, seeds)


def _cases(data: StrPath, options: DataOptions, split: str) -> list[CaseFiles]:
    return select_cases(open_data(data, options, real_only=True), split)


def _trained(
    entrant: Entrant, repeat: Repeat, data: StrPath, folder: Path, device: str | None
) -> Model:
    log.info("Training %s.", repeat.title(entrant.name))
    run = folder / "runs" / folder_of(entrant.name) / repeat.folder
    return train(
        data,
        run,
        preset=entrant.config.preset,
        overrides=SharedSettings({**entrant.changes(), **repeat.settings}),
        backbone=entrant.backbone,
        resume=run.exists(),
        device=device,
    )


def _tabulated(
    output: Output,
    scorer: Scorer,
    rows: list[Row],
    saved: list[SavedMasks],
    kinds: list[str],
    warnings: list[str],
) -> dict[str, Any]:
    folder = output.working_folder()
    comparisons = {kind: scorer.compared(rows, saved, folder, kind) for kind in kinds}
    models = {row.name: conditions_of(row) for row in rows}
    nothing = ged_of_nothing(scorer.entries, rows[0].model.labels, scorer.convention)
    if saved:
        names = ", ".join(each.name for each in saved)
        warnings = [*warnings, f"Saved masks, whose budget is not known: {names}."]
    for kind, comparison in comparisons.items():
        poor = unlearnt(comparison, nothing)
        comparison["warnings"] += warnings + poor
        as_published(comparison, output)
        for warning in poor:
            log.warning(warning if kind == INDEPENDENT else f"As {kind} sets: {warning}")
    entries = scorer.entries
    # As many cases as fit in little memory.
    timed = max(min(_TIMED_CASES, 2**27 // entries[0].load().image.size), 1)
    cases = [entry.load() for entry in entries[:: -(-len(entries) // timed)]]
    seconds = {
        kind: {
            row.name: row.seconds_per_mask(
                cases, scorer.num_samples, representative=kind == REPRESENTATIVE
            )
            for row in rows
        }
        for kind in kinds
    }
    content = {"format": _FORMAT, **comparisons, "models": models, "ged_of_nothing": nothing}
    content |= {_SECONDS[kind]: seconds[kind] for kind in kinds}
    leakage = {run["name"]: run["leakage"] for c in comparisons.values() for run in c["runs"]}
    output.retire(_TABLES[REPRESENTATIVE])
    with output.writing() as scratch:
        for kind, comparison in comparisons.items():
            notes = footnotes(comparison, scorer.scope, models, nothing)
            for table in _TABLES[kind]:
                write_table(scratch / table, comparison, notes)
        (scratch / PLOT).write_bytes(ged_against_time(comparisons, seconds))
        (scratch / FIGURE).write_bytes(scorer.figure(rows, saved, leakage))
        write_json(scratch / _RESULTS, content)
    return content


def _folders(names: Sequence[str]) -> list[str]:
    rows = [folder_of(row) for name in ("model", *names) for row in (name, level_sets_of(name))]
    scores = [f"{kind}/{row}" for kind in MEASURES for row in rows]
    return list(dict.fromkeys([*(f"runs/{folder_of(name)}" for name in names), *scores]))


def _fingerprint(model: Model) -> str:
    weights = (tensor.cpu().numpy().tobytes() for tensor in model.network.state_dict().values())
    return hashlib.sha256(b"".join(weights)).hexdigest()
