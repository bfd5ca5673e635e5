from pathlib import Path
from typing import Any

import click

from diffoseg.cli import options, scoring_options
from diffoseg.utils.defaults import FUSIONS, MARGIN


@click.command("raters")
@click.argument("data", type=options.EXISTING)
@options.out
@click.option(
    "--split", type=scoring_options.SPLIT, default="all", show_default=True, help="Cases to use."
)
@click.option(
    "--write",
    type=click.Choice(FUSIONS),
    multiple=True,
    help="Also write this fused mask for each case. Repeatable.",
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
@scoring_options.tolerance
@options.overrides
@options.force
def command(data: Path, out: Path, **settings: Any) -> None:
    """Measure how the raters of DATA agree. Needs no model."""
    from diffoseg.agreement.raters import raters
    from diffoseg.agreement.report import summary

    click.echo(f"{summary(raters(data, out=out, **settings))}\nReport: {out / 'report.html'}")
