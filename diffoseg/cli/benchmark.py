from pathlib import Path
from typing import Any

import click

import diffoseg
from diffoseg.cli import options, scoring_options
from diffoseg.utils.defaults import BENCHMARK_PRESETS


@click.command("benchmark")
@click.argument("data", type=options.PATH)
@options.out
@click.option("--model", help="A trained model for the first row. The presets take its budget.")
@click.option(
    "--preset",
    multiple=True,
    help=f"A preset to train. Repeatable.  [default: {', '.join(BENCHMARK_PRESETS)}]",
)
@click.option("--minutes", type=float, help="Training time for each preset.  [default: 20]")
@click.option("--iterations", type=int, help="Training iterations for each preset.")
@click.option(
    "--split", type=scoring_options.SPLIT, default="val", show_default=True, help="Cases to score."
)
@options.samples
@click.option("--steps", type=click.IntRange(min=1), help="Steps for paper.  [default: 250]")
@options.seed
@click.option("--resume", is_flag=True, help="Keep finished runs and scores, and continue.")
@options.device
@options.overrides
@options.force
def command(data: Path, out: Path, **settings: Any) -> None:
    """Train diffoseg and its baselines at one budget, and compare them."""
    from diffoseg.commands.benchmark import PLOT
    from diffoseg.evaluation.report.comparison import summary

    results = diffoseg.benchmark(data, out=out, **settings)
    for kind in ("independent", "representative"):
        click.echo(f"{summary(results[kind])}\n\nTable: {out / kind}.md, and as .csv and .tex\n")
    for name, seconds in results["seconds_per_mask"].items():
        click.echo(f"{name}: {1000 * seconds:,.2f} ms per mask")
    click.echo(f"Plot: {out / PLOT}")
