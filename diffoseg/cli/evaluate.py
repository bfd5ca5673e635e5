from pathlib import Path
from typing import Any

import click

import diffoseg
from diffoseg.cli import options, scoring_options


@click.command("evaluate")
@click.argument("model")
@click.argument("data", type=options.EXISTING)
@options.out
@click.option(
    "--split", type=scoring_options.SPLIT, help="Cases to score.  [default: test, or else val]"
)
@options.samples
@options.representative
@options.seed
@options.steps
@scoring_options.convention
@scoring_options.tolerance
@options.device
@options.overrides
@options.force
def command(model: str, data: Path, out: Path, **settings: Any) -> None:
    """Score MODEL against the raters of DATA, and write a report."""
    from diffoseg.report.headline import summary
    from diffoseg.utils.distributed import distributed_context

    with distributed_context(settings["device"]) as context:
        scores = diffoseg.evaluate(model, data, out=out, **settings)
    if context.is_main:
        click.echo(f"{summary(scores)}\nReport: {out / 'report.html'}")
