"""The commands that score masks, raters and methods."""

from pathlib import Path
from typing import Any

import click

import diffoseg
from diffoseg.cli import options
from diffoseg.cli.group import command
from diffoseg.utils.defaults import BENCHMARK_PRESETS, FUSIONS, MARGIN


@command
@click.argument("model")
@click.argument("data", type=options.EXISTING)
@options.out
@click.option("--split", type=options.SPLIT, help="Cases to score.  [default: test, or else val]")
@options.samples
@options.representative
@options.seed
@options.steps
@options.convention
@options.tolerance
@options.device
@options.overrides
@options.force
def evaluate(model: str, data: Path, out: Path, **settings: Any) -> None:
    """Score MODEL against the raters of DATA, and write a report."""
    from diffoseg.report.headline import summary
    from diffoseg.utils.distributed import distributed_context

    with distributed_context(settings["device"]) as context:
        scores = diffoseg.evaluate(model, data, out=out, **settings)
    if context.is_main:
        click.echo(f"{summary(scores)}\nReport: {out / 'report.html'}")


@command
@click.argument("predictions", type=options.EXISTING)
@click.argument("data", type=options.EXISTING)
@options.out
@click.option(
    "--split",
    type=options.SPLIT,
    help="Cases to score, all of which must be predicted.  [default: the predicted splits]",
)
@options.convention
@options.tolerance
@options.overrides
@options.force
def score(predictions: Path, data: Path, out: Path, **settings: Any) -> None:
    """Score any tool's saved masks against the raters of DATA.

    PREDICTIONS holds <case>/sample_00.nii.gz and so on, or one mask per case.
    """
    from diffoseg.report.headline import summary

    scores = diffoseg.score(predictions, data, out=out, **settings)
    click.echo(f"{summary(scores)}\nReport: {out / 'report.html'}")


@command
@click.argument(
    "runs", metavar="SCORES_A [SCORES_B]...", type=options.PATH, nargs=-1, required=True
)
@click.option("--out", type=options.PATH, help="Also write the table, as .md, .csv or .tex.")
@click.option(
    "--measure",
    "measures",
    multiple=True,
    metavar="NAME",
    help="A key of metrics in scores.json. Repeatable.  [default: the headline ones]",
)
@options.force
def compare(runs: tuple[Path, ...], **settings: Any) -> None:
    """Say whether scored runs differ, case by case.

    Each SCORES is a scores.json or its folder. A folder above several pools them, as folds or
    seeds of one method. Every later run is set against the first.
    """
    from diffoseg.report.comparison import summary

    click.echo(summary(diffoseg.compare(*runs, **settings)))


@command
@click.argument("data", type=options.EXISTING)
@options.out
@options.split
@click.option(
    "--write",
    type=click.Choice(FUSIONS),
    multiple=True,
    help="Also write this fused mask or map for each case. Repeatable.",
)
@options.format
@click.option(
    "--candidate",
    metavar="NAME|FOLDER",
    help="Judge this rater, or this folder of masks, against the spread between the others.",
)
@click.option(
    "--margin",
    type=float,
    default=MARGIN,
    show_default=True,
    help="By what share the candidate may disagree more than the others, and be within.",
)
@options.tolerance
@click.option(
    "--dose/--no-dose",
    default=True,
    show_default=True,
    help="Give each outline's dose, where a patient has an RTDOSE.",
)
@click.option("--plan", help="Which of a patient's doses: the plan's label, or the file's name.")
@click.option(
    "--dose-metric",
    "dose_metrics",
    multiple=True,
    metavar="NAME",
    help="A further one, such as D0.03cc or V20. Repeatable.",
)
@click.option(
    "--constraints",
    type=options.EXISTING,
    help="A table with the columns structure and constraint, such as D95 >= 57 Gy.",
)
@click.option("--model", help="Also give the dose to this model's samples.")
@options.overrides
@options.force
def raters(data: Path, out: Path, **settings: Any) -> None:
    """Measure how the raters of DATA agree. Needs no model."""
    from diffoseg.agreement.report import summary

    click.echo(
        f"{summary(diffoseg.raters(data, out=out, **settings))}\nReport: {out / 'report.html'}"
    )


@command
@click.argument("name")
@click.argument("data", type=options.EXISTING)
@options.out
@click.option("--preset", help="The model to train.  [default: that paper's own]")
@click.option("--like-code", is_flag=True, help="Follow DiffOSeg's code wherever that is sound.")
@click.option("--minutes", type=float, help="Training time for each fold.")
@click.option("--iterations", type=int, help="Training iterations for each fold.")
@options.steps
@options.training_seed
@click.option("--resume", is_flag=True, help="Keep finished folds, and continue.")
@options.device
@options.overrides
@options.force
def protocol(name: str, data: Path, out: Path, **settings: Any) -> None:
    """Train and score as a paper did, and write its table.

    NAME is diffoseg-lidc, diffoseg-npc, dpersona-lidc or dpersona-npc. DATA is that paper's data.
    """
    from diffoseg.report.comparison import summary

    comparison = diffoseg.protocol(name, data, out=out, **settings)
    departures = "".join(f"\n- {text}" for text in comparison["departures"])
    click.echo(f"{summary(comparison)}\n\nNot reproduced:{departures}\n")
    click.echo(f"Table: {out / 'table.md'}, and as .csv and .tex")


def _seeds(_: click.Context, __: click.Parameter, text: str | None) -> int | list[int] | None:
    if text is None:
        return None
    try:
        return [int(seed) for seed in text.split(",") if seed] if "," in text else int(text)
    except ValueError:
        raise click.BadParameter("give a count such as 3, or a list such as 0,1,2.") from None


@command
@click.argument("data", type=options.EXISTING)
@options.out
@click.option("--model", help="A trained model for the first row. The presets take its budget.")
@click.option(
    "--preset",
    multiple=True,
    help="A preset to train, or a YAML file of settings. Repeatable.  "
    f"[default: {', '.join(BENCHMARK_PRESETS)}]",
)
@click.option(
    "--masks", type=options.PATH, multiple=True, help="Any tool's masks, as a row. Repeatable."
)
@click.option("--minutes", type=float, help="Time for each training run.  [default: 20]")
@click.option("--iterations", type=int, help="Iterations for each training run.")
@click.option("--split", type=options.SPLIT, help="Cases to score.  [default: val]")
@click.option("--folds", type=click.IntRange(min=2), help="Cross-validate by patient instead.")
@click.option("--seeds", callback=_seeds, help="How many seeds to train with, or which: 0,1,2.")
@options.samples
@click.option(
    "--representative/--no-representative",
    default=True,
    show_default=True,
    help="Also make the table of representative sets.",
)
@options.convention
@click.option("--steps", type=click.IntRange(min=1), help="Steps for paper.  [default: 250]")
@options.training_seed
@click.option("--resume", is_flag=True, help="Keep finished runs and scores, and continue.")
@options.device
@options.overrides
@options.force
def benchmark(data: Path, out: Path, **settings: Any) -> None:
    """Train diffoseg and its baselines at one budget, and compare them."""
    from diffoseg.benchmarking.results import FIGURE, PLOT
    from diffoseg.report.comparison import summary

    results = diffoseg.benchmark(data, out=out, **settings)
    for kind in filter(results.__contains__, ("independent", "representative")):
        click.echo(f"{summary(results[kind])}\n\nTable: {out / kind}.md, and as .csv and .tex\n")
    for name, seconds in results["seconds_per_mask"].items():
        click.echo(f"{name}: {1000 * seconds:,.2f} ms per mask")
    click.echo(f"Plot: {out / PLOT}\nMasks: {out / FIGURE}")
