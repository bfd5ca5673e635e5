from typing import Any

import click

import diffoseg
from diffoseg.cli import options, scoring_options
from diffoseg.utils.console import counted


@click.command("fill")
@click.argument("model")
@click.argument("data", type=options.EXISTING)
@options.out
@click.option(
    "--rater",
    multiple=True,
    help="Draw this rater's mask: a name, or all. Repeatable.  [default: those missing]",
)
@click.option(
    "--samples",
    "num_samples",
    type=click.IntRange(min=0),
    default=0,
    help="Draw this many of the panel's samples.",
)
@click.option(
    "--given",
    multiple=True,
    metavar="RATER",
    help="Whose mask to start from where a case has several. Repeat it for second choices.",
)
@click.option(
    "--split", type=scoring_options.SPLIT, default="all", show_default=True, help="Cases to write."
)
@options.steps
@options.seed
@options.overrides
@options.device
@options.force
def command(**arguments: Any) -> None:
    """From each case's real mask, draw other raters' masks, marked as model-made."""
    summary = diffoseg.fill(**arguments)
    click.echo(
        f"{counted(summary['model_made'], 'model-made mask')} in "
        f"{counted(len(summary['cases']), 'case')}: {arguments['out']}"
    )
