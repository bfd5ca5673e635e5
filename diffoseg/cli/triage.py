from typing import Any

import click

import diffoseg
from diffoseg.cli import options
from diffoseg.utils.console import counted
from diffoseg.utils.defaults import TRIAGE_ORDERS, TRIAGE_TABLE
from diffoseg.utils.tables import as_text

_SHOWN = 5
_COLUMNS = {
    "rank": "Rank",
    "case": "Case",
    "disagreement_pixels": "Disputed pixels",
    "disagreement_relative": "1 - IoU",
    "size_pixels": "Size in pixels",
}


@click.command("triage")
@click.argument("model")
@click.argument("inputs", metavar="INPUT", type=options.EXISTING)
@options.out
@click.option(
    "--by",
    type=click.Choice(TRIAGE_ORDERS),
    default=TRIAGE_ORDERS[0],
    show_default=True,
    help="Rank by the pixels that two raters will differ on, or by their 1 - IoU.",
)
@options.samples
@options.steps
@options.seed
@options.overrides
@options.device
@options.force
def command(**arguments: Any) -> None:
    """Map where raters will disagree, and rank the cases for a second read."""
    rows = diffoseg.triage(**arguments)
    top = [[str(row[column]) for column in _COLUMNS] for row in rows[:_SHOWN]]
    click.echo(as_text([list(_COLUMNS.values()), *top]))
    click.echo(f"{counted(len(rows), 'case')}: {arguments['out'] / TRIAGE_TABLE}")
