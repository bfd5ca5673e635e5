from pathlib import Path
from typing import Any

import click

import diffoseg
from diffoseg.cli import options, scoring_options
from diffoseg.utils.defaults import BENCHMARK_PRESETS


def _seeds(_: click.Context, __: click.Parameter, text: str | None) -> int | list[int] | None:
    if text is None:
        return None
    try:
        return [int(seed) for seed in text.split(",") if seed] if "," in text else int(text)
    except ValueError:
        raise click.BadParameter("give a count such as 3, or a list such as 0,1,2.") from None


@click.command("benchmark")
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
@click.option("--split", type=scoring_options.SPLIT, help="Cases to score.  [default: val]")
@click.option("--folds", type=click.IntRange(min=2), help="Cross-validate by patient instead.")
@click.option("--seeds", callback=_seeds, help="How many seeds to train with, or which: 0,1,2.")
@options.samples
@click.option(
    "--representative/--no-representative",
    default=True,
    show_default=True,
    help="Also make the table of representative sets.",
)
@scoring_options.convention
@click.option("--steps", type=click.IntRange(min=1), help="Steps for paper.  [default: 250]")
@scoring_options.training_seed
@click.option("--resume", is_flag=True, help="Keep finished runs and scores, and continue.")
@options.device
@options.overrides
@options.force
def command(data: Path, out: Path, **settings: Any) -> None:
    """Train diffoseg and its baselines at one budget, and compare them."""
    from diffoseg.benchmarking.tables import FIGURE, PLOT
    from diffoseg.report.comparison import summary

    results = diffoseg.benchmark(data, out=out, **settings)
    for kind in filter(results.__contains__, ("independent", "representative")):
        click.echo(f"{summary(results[kind])}\n\nTable: {out / kind}.md, and as .csv and .tex\n")
    for name, seconds in results["seconds_per_mask"].items():
        click.echo(f"{name}: {1000 * seconds:,.2f} ms per mask")
    click.echo(f"Plot: {out / PLOT}\nMasks: {out / FIGURE}")
