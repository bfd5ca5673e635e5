"""`benchmark`: train every preset at one budget, score them alike, and write the table."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffoseg.benchmarking.folder import resumable, started_with
from diffoseg.benchmarking.folds import Fold, FoldRunner, Transform
from diffoseg.benchmarking.methods import (
    LEVEL_SETS,
    Method,
    SavedMasks,
    check_given_once,
    check_settings_used,
    methods_to_train,
    saved_masks,
)
from diffoseg.benchmarking.results import FILES, MEASURES, Results
from diffoseg.bundle.migrations import as_started
from diffoseg.bundle.record import WEIGHTS
from diffoseg.config import Config
from diffoseg.data.listing import full_path
from diffoseg.data.options import DataOptions
from diffoseg.evaluation.measures import INDEPENDENT, REPRESENTATIVE
from diffoseg.evaluation.per_case import UserMetrics, check_options
from diffoseg.loading import load
from diffoseg.model import Model
from diffoseg.networks.backbones import BackboneFactory
from diffoseg.outputs.manifest import MANIFEST
from diffoseg.training.own_code import code_digest
from diffoseg.training.settings import GivenSettings
from diffoseg.utils.console import counted, log
from diffoseg.utils.defaults import CONVENTION, NUM_SAMPLES, SEED, TOLERANCE
from diffoseg.utils.distributed import distributed_context
from diffoseg.utils.errors import DiffosegError, whole_number
from diffoseg.utils.files import StrPath
from diffoseg.utils.names import case_id
from diffoseg.utils.settings import Overrides

_RECORD, _GIVEN = "benchmark.json", "model"
_MOST_SEEDS = 100
_BEARABLE_CPU_STEPS = 25


def benchmark(
    data: StrPath,
    *,
    out: StrPath,
    model: StrPath | Model | None = None,
    preset: Sequence[StrPath] = (),
    backbones: Mapping[str, BackboneFactory] | None = None,
    masks: Mapping[str, StrPath] | Sequence[StrPath] = (),
    transform: Transform | None = None,
    metrics: UserMetrics | None = None,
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
        preset: The presets to train, methods that you have registered, or files of settings.
            By default `fast`, `unet`, `prob-unet` and `paper`.
        backbones: Further rows by name: `fast` with each of these as its backbone.
        masks: Further rows: folders of masks as `score` takes them, by name or named by folder.
        transform: As `train` takes it, for every row that is trained. A resume refuses another.
        metrics: As `evaluate` takes them, for every row. A resume computes them again.
        minutes: The budget of each training run, as is `iterations`.
        split: The cases to score, "val" by default.
        folds: Score every case by cross-validation over patients, in place of one split.
        seeds: Train this many times from `seed` on, or with these seeds, and average by case.
        representative: Also make the table of representative sets.
        steps: Sampling steps for `paper`, whose own 250 take minutes a slice on a CPU.
        resume: Keep the runs and scores whose inputs are unchanged. Times are measured anew.
        overrides: Settings for every row that has a use for them.

    Returns:
        The content of results.json: what `compare` returns, under "independent" and
        "representative", `ged_of_nothing`, and by row the conditions under "models",
        `seconds_per_mask` and `seconds_per_representative_mask`.

    Example:
        >>> data = diffoseg.data.write_phantoms("few", cases=4, shape=(16, 16))
        >>> area = {"area": lambda samples, raters: samples.float().mean((1, 2, 3))}
        >>> quick = {"iterations": 2, "num_samples": 2, "representative": False}
        >>> results = diffoseg.benchmark(data, out="table", preset=["unet"], metrics=area, **quick)
        >>> results["independent"]["measures"][-1]
        'area'
    """
    num_samples = whole_number("num_samples", num_samples, least=1)
    steps = None if steps is None else whole_number("steps", steps, least=1)
    check_options(convention, TOLERANCE, metrics)
    with distributed_context(device) as context:
        if context.size > 1:
            raise DiffosegError("benchmark times one process.", "Run it without torchrun.")
    given = None if model is None else load(model, device=device)
    check_given_once(overrides, minutes=minutes, iterations=iterations, folds=folds, seed=seed)
    listed = _seeds(seeds, seed, overrides)
    overrides = {key: value for key, value in (overrides or {}).items() if key != "seed"}
    asked = GivenSettings(None, None, overrides, minutes, iterations, listed[0])
    stored = started_with(out, _RECORD, resume=resume) or {}
    # A resume may go on without some of its rows, or with more. It keeps the settings of all.
    resumed = stored if resume else {}
    settings = resumed.get("settings", {})
    methods = methods_to_train(preset, backbones or {}, given, asked)
    methods = [
        replace(m, config=as_started(m.config, settings[m.name])) if m.name in settings else m
        for m in methods
    ]
    if not resumed:
        check_settings_used(asked, methods)
    settings = settings | {method.name: method.config.flat() for method in methods}
    kinds_trained = [own["network.kind"] for own in settings.values()]
    if steps is not None and "paper" not in [*kinds_trained, given and given.config.network.kind]:
        cause = "--steps is for `paper` alone, which has no row."
        raise DiffosegError(cause, "Leave it out. A preset's file can set diffusion.steps.")
    saved = saved_masks(masks)
    names = [_GIVEN] * bool(given) + [m.name for m in methods] + [s.name for s in saved]
    _check_names([names[0] + LEVEL_SETS, *names])
    _check_saved(saved, data, representative=representative)
    if given and folds is not None:
        raise DiffosegError(
            "a trained model cannot be cross-validated: it may have seen every fold.",
            "Leave out --folds, or give its settings as a file with --preset.",
        )
    each_fold = _folds(data, methods[0].config.data, split, folds, listed)
    runner = FoldRunner(each_fold, num_samples, convention, device, transform, metrics or {})
    code = {m.name: code_digest([m.config.method, m.backbone]) for m in methods}
    if given:
        code[_GIVEN] = code_digest([given.config.method, given.network.options.user_backbone])
    record = {
        "model": given and _fingerprint(given),
        "cases": list(runner.fold_of),
        "samples": num_samples,
        "steps": steps,
        "presets": list(settings),
        "settings": settings,
        "masks": list(dict.fromkeys([*resumed.get("masks", []), *(each.name for each in saved)])),
        "convention": convention,
        "folds": folds,
        "seeds": listed,
        "transform": None if transform is None else code_digest(transform),
        "code": resumed.get("code", {}) | {f"the code of {row}": own for row, own in code.items()},
    }
    # While one benchmark replaces another, each has its own record.
    records = (stored, started_with(out, _RECORD, resume=False) or {}, record)
    named = [name for own in records for key in ("presets", "masks") for name in own.get(key, [])]
    with resumable(
        out,
        _RECORD,
        record,
        FILES,
        _folders(named),
        resume=resume,
        force=force,
        inputs=[] if given is None else [given.path / WEIGHTS],
        may_grow=("presets", "masks"),
        assumed={"convention": CONVENTION, "folds": None, "seeds": listed[:1], "transform": None},
    ) as output:
        results = Results(
            runner, output, list(MEASURES) if representative else [INDEPENDENT], steps
        )
        plan = ", ".join(f"{method.name} for {_budget(method.config)}" for method in methods)
        plan += f", each {len(each_fold)} times" * (len(each_fold) > 1)
        log.info(f"To train: {plan}. To score: {counted(len(runner.fold_of), 'case')}.")
        _warn_of_slow_sampling(methods, steps, cpu=context.device.type == "cpu")
        if given and (own := _budget(given.config)) != (theirs := _budget(methods[0].config)):
            results.warn(f"The budgets differ: {_GIVEN} had {own}, and each preset {theirs}.")
        if given and transform is not None:
            results.warn(f"Each preset is trained with the transform, but {_GIVEN} is as it came.")
        # First, so that a missing file shows before hours of training.
        for each in saved:
            results.add_saved(each)
        if given:
            results.add(_GIVEN, [given] * len(each_fold))
        for method in methods:
            runs = output.working_folder() / "runs" / case_id(method.name)
            results.add(method.name, list(runner.train(method, runs)))
        return results.write()


def _seeds(
    seeds: int | Sequence[int] | None, seed: int | None, overrides: Overrides | None
) -> list[int]:
    """A count stands for that many seeds from `seed` on."""
    if "seed" in (overrides or {}):
        seed = Config().updated(overrides).seed
    if not isinstance(seeds, Sequence):
        first = SEED if seed is None else whole_number("seed", seed, least=0)
        count = 1 if seeds is None else whole_number("seeds", seeds, least=1)
        listed = list(range(first, first + min(count, _MOST_SEEDS + 1)))
    elif seed is None:
        listed = list(dict.fromkeys(whole_number("seeds", each, least=0) for each in seeds))
    else:
        raise DiffosegError("both a seed and a list of seeds are given.", "Leave one out.")
    if not 0 < len(listed) <= _MOST_SEEDS:
        raise DiffosegError(f"seeds is {seeds}.", f"Give from 1 to {_MOST_SEEDS} seeds.")
    return listed


def _folds(
    data: StrPath, options: DataOptions, split: str | None, count: int | None, seeds: list[int]
) -> list[Fold]:
    """All seeds share the folds, so that a case's scores can be averaged."""
    if count is None:
        split, several = split or "val", len(seeds) > 1
        return [Fold(f"seed{seed}" * several, seed, data, options, {}, split) for seed in seeds]
    count = whole_number("folds", count, least=2)
    if options.fold is not None or split not in (None, "all"):
        fix = "Leave out --split and data.fold, or --folds."
        raise DiffosegError("folds score every case.", fix)
    settings = [{"data.fold": fold, "data.folds": count} for fold in range(count)]
    return [
        Fold(f"seed{seed}-fold{fold}", seed, data, options, own, "test")
        for seed in seeds
        for fold, own in enumerate(settings)
    ]


def _check_names(names: Sequence[str]) -> None:
    folded = [name.casefold() for name in names]
    for name in names:
        if not name or folded.count(name.casefold()) > 1:
            raise DiffosegError(
                f"two rows would be called {name!r}." if name else "a row has no name.",
                "A row is named after its file or folder. Rename one.",
            )


def _check_saved(saved: Sequence[SavedMasks], data: StrPath, *, representative: bool) -> None:
    for each in saved:
        is_inside = full_path(each.folder).is_relative_to(full_path(Path(data)))
        if is_inside and not (each.folder / MANIFEST).exists():
            cause = "lies inside the data, so training could take its masks for a rater's."
            raise DiffosegError(cause, "Move it out of the data's folder.", each.folder)
        if each.sampling == REPRESENTATIVE and not representative:
            cause = "holds representative sets, whose table is left out."
            raise DiffosegError(cause, "Leave out --no-representative.", each.folder)


def _warn_of_slow_sampling(methods: Sequence[Method], steps: int | None, *, cpu: bool) -> None:
    for method in methods:
        count = steps or method.config.diffusion.steps
        is_slow = cpu and count != "auto" and count > _BEARABLE_CPU_STEPS
        if is_slow and method.config.network.kind == "paper":
            log.warning(
                f"on a CPU, {method.name}'s {count} steps take minutes for each 128 x 128 slice. "
                "Lower --steps, or name the other presets with --preset."
            )


def _budget(config: Config) -> str:
    iterations, minutes = config.train.iterations, config.train.minutes
    return f"{minutes:g} min" if iterations is None else counted(iterations, "iteration")


def _folders(names: Sequence[str]) -> list[str]:
    rows = [case_id(row) for name in (_GIVEN, *names) for row in (name, name + LEVEL_SETS)]
    scores = [f"{kind}/{row}" for kind in MEASURES for row in rows]
    return list(dict.fromkeys([*(f"runs/{case_id(name)}" for name in names), *scores]))


def _fingerprint(model: Model) -> str:
    weights = (tensor.cpu().numpy().tobytes() for tensor in model.network.state_dict().values())
    return hashlib.sha256(b"".join(weights)).hexdigest()
