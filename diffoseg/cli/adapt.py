from typing import Any

import click

import diffoseg
from diffoseg.cli import options


@click.command("adapt")
@click.argument("model")
@click.argument("data", type=options.EXISTING)
@click.option("--rater", required=True, metavar="NAME", help="The new rater.")
@options.out
@click.option(
    "--minutes",
    type=click.FloatRange(min=0, min_open=True),
    help="Budget, once the data is checked.  [default: 1]",
)
@click.option("--iterations", type=click.IntRange(min=1), help="Budget in place of --minutes.")
@options.seed
@options.overrides
@options.device
@options.force
def command(**arguments: Any) -> None:
    """Add a rater to a copy of MODEL, from a few of their cases in DATA."""
    click.echo(f"Model: {diffoseg.adapt(**arguments).path}")
