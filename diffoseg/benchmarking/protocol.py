"""`protocol`: a paper's folds, sample counts, raters and convention, by name."""

from collections.abc import Mapping
from dataclasses import dataclass

from diffoseg.benchmarking.folder import as_published, resumable
from diffoseg.benchmarking.folds import Fold, FoldRunner
from diffoseg.benchmarking.methods import Method, check_given_once
from diffoseg.config import Config, preset_config
from diffoseg.data.opening import open_data
from diffoseg.evaluation.comparison import Comparison, paired_comparison
from diffoseg.evaluation.measures import INDEPENDENT
from diffoseg.evaluation.runs import read_run
from diffoseg.report.comparison import TABLE_SUFFIXES, write_table
from diffoseg.scoring.evaluate import steps_without_effect
from diffoseg.training.budget import stage_budget
from diffoseg.training.settings import GivenSettings, refuse_unused
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError, suggest, whole_number
from diffoseg.utils.files import StrPath
from diffoseg.utils.settings import Overrides
from diffoseg.utils.tables import as_markdown

_BY_IDENTITY = "takes each expert's Dice after matching masks to experts. Here it is by identity."
_ON_TEST = "picks its checkpoint by the score on the test fold. Here the last weights are scored."
_PROBABILITIES = (
    "takes soft Dice from the mean of the samples' probabilities, which no user gets as masks. "
    "Here it is from the masks' vote, for every method."
)
_RANKED = {f"fold{i}": {"data.fold": f"dpersona-{i}", "data.rank": True} for i in range(4)}


@dataclass(frozen=True)
class Protocol:
    """What a paper's released code does, and which parts of it `protocol` leaves out.

    Attributes:
        folds: The settings that make each fold, by its name.
        cases: How many cases the paper's own data holds.
        unsound: What that code does and `protocol` never does.
        optional: What that code does and `protocol` does with `like_code`.
        inputs_of: A preset whose input and augmentation settings the protocol fixes.
    """

    paper: str
    preset: str
    folds: Mapping[str, Overrides]
    cases: int
    unsound: tuple[str, ...]
    optional: tuple[str, ...] = ()
    inputs_of: str | None = None

    def settings(
        self, overrides: Overrides, *, like_code: bool
    ) -> tuple[Overrides, dict[str, Overrides]]:
        """Those that all folds share, and each fold's own."""
        if fixed := sorted(set(overrides) & set(self.folds["fold0"])):
            raise DiffosegError(f"the protocol fixes {fixed[0]}.", "Leave that setting out.")
        preset = preset_config(self.inputs_of).flat() if self.inputs_of else {}
        inputs = {k: v for k, v in preset.items() if k.startswith(("input.", "augment."))}
        ranks = {"data.rank": False} if like_code and "data.rank" in self.folds["fold0"] else {}
        return {**inputs, **overrides}, {name: {**own, **ranks} for name, own in self.folds.items()}

    def departures(self, *, like_code: bool) -> list[str]:
        left_out = [f"{fact} --like-code does too." for fact in self.optional if not like_code]
        return [f"{self.paper}'s code {fact}" for fact in (*self.unsound, *left_out)]


PROTOCOLS = {
    "diffoseg-lidc": Protocol(
        "DiffOSeg",
        "paper",
        _RANKED,
        1609,
        (
            "shuffles slices into folds, so test slices share scans with training. "
            "Here the folds are by patient.",
            "scores the whole set, training slices included, or only fold 0. "
            "Here each slice is scored once, by the fold that held it out.",
            _BY_IDENTITY,
        ),
        ("does not rank the masks by area.", "takes GED from the Stage I model."),
    ),
    "diffoseg-npc": Protocol(
        "DiffOSeg",
        "paper",
        {"fold0": {}},
        170,
        (
            "scores the slices in training_2d, which are of the training volumes. "
            "Here the held-out volumes are scored, on their own grid.",
            _BY_IDENTITY,
        ),
        ("takes GED from the Stage I model.",),
        inputs_of="npc",
    ),
    "dpersona-lidc": Protocol("D-Persona", "d-persona", _RANKED, 1609, (_ON_TEST, _PROBABILITIES)),
    "dpersona-npc": Protocol(
        "D-Persona", "d-persona", {"fold0": {}}, 170, (_ON_TEST, _PROBABILITIES), inputs_of="npc"
    ),
}
_RECORD = "protocol.json"
_TABLES = [f"table{suffix}" for suffix in TABLE_SUFFIXES]
# Those of every protocol, since one may replace another.
_PARTS = [
    f"{kind}{suffix}/{fold}"
    for kind in ("runs", "scores")
    for suffix in ("-stage1", "")
    for fold in sorted({fold for each in PROTOCOLS.values() for fold in each.folds})
]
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

    Example:
        >>> tiny = {"input.size": (32, 32), "network.width": 4, "train.batch_size": 2}
        >>> data = diffoseg.data.write_phantoms("four-raters", cases=4, shape=(16, 16))
        >>> table = diffoseg.protocol(
        ...     "diffoseg-npc", data, out="protocol", preset="unet", iterations=2, overrides=tiny
        ... )
        >>> table["runs"][0]["samples"], table["convention"]
        (50, 'diffoseg')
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
    shared, own = chosen.settings(overrides or {}, like_code=like_code)
    settings = {**shared, **own["fold0"]}
    first = GivenSettings(preset, None, settings, minutes, iterations, seed).applied_to(None)
    if steps is not None and not first.method.diffuses:
        raise steps_without_effect(preset)
    asked = GivenSettings(preset, None, overrides, minutes, iterations, seed)
    refuse_unused(asked.changes(None), first.unused())
    dataset = open_data(data, first.data)
    if len(dataset.raters) != _RATERS:
        raise DiffosegError(
            f"has {len(dataset.raters)} raters, but {name} is defined for {_RATERS}.",
            "Pass the paper's data. For other data, use `diffoseg benchmark --folds`.",
            data,
        )
    warnings = []
    if (cases := len(dataset.select(None))) != chosen.cases:
        warnings.append(
            f"This data has {cases:,} cases and the paper's has {chosen.cases:,}, "
            "so the table is not comparable with the paper's."
        )
        log.warning(warnings[0])
    record = {"protocol": name, "cases": cases, "steps": steps, "settings": first.flat()}
    record, before = record | {"like_code": like_code}, {"like_code": False}
    folds = [Fold(fold, first.seed, data, first.data, own[fold], None) for fold in own]
    runner = FoldRunner(folds, _SAMPLES, _CONVENTION, device)
    with resumable(
        out, _RECORD, record, _TABLES, _PARTS, resume=resume, force=force, assumed=before
    ) as output:
        folder, runs, init = output.working_folder(), {}, None
        for stage in (1, 2) if like_code else ("both",):
            # Stage I is kept apart only to be scored.
            suffix, remark = ("-stage1", ", Stage I") if stage == 1 else ("", "")
            row = f"{name}, {preset}{remark}"
            method = Method(row, first if isinstance(stage, str) else _stage_of(first, stage))
            models = runner.train(method, folder / f"runs{suffix}", stage=stage, init=init)
            scores = runner.score(row, models, folder / f"scores{suffix}", steps, INDEPENDENT)
            runs[row] = read_run(scores)
            init = folder / f"runs{suffix}"
        comparison = paired_comparison(runs, _MEASURES)
        comparison["warnings"] += warnings
        comparison["departures"] = departures = chosen.departures(like_code=like_code)
        with output.writing() as scratch:
            notes = as_markdown([["Not reproduced"], *([text] for text in departures)])
            for table in _TABLES:
                write_table(scratch / table, comparison, notes)
    return as_published(comparison, output)


def _stage_of(config: Config, stage: int) -> Config:
    """With that stage's share of the budget."""
    whole = config.train.minutes or 0
    if count := stage_budget(config.train, stage, (1, 2), whole).iterations:
        return config.updated({"train.iterations": count})
    first = stage_budget(config.train, 1, (1, 2), whole).seconds
    return config.updated({"train.minutes": first if stage == 1 else whole - first})
