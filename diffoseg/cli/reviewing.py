"""The commands that calibrate a model, and review outlines with it."""

from typing import Any

import click

import diffoseg
from diffoseg.cli import options
from diffoseg.cli.group import command
from diffoseg.utils.defaults import COVERAGE, REVIEW_TABLE
from diffoseg.utils.tables import as_text

_SHOWN = 10


@command
@click.argument("model")
@click.argument("data", type=options.EXISTING)
@options.out
@click.option(
    "--coverage",
    type=float,
    default=COVERAGE,
    show_default=True,
    help="The level that bands must reach.",
)
@click.option("--split", type=options.SPLIT, help="Cases to use.  [default: all but test]")
@options.seed
@options.overrides
@options.device
@options.force
def calibrate(**arguments: Any) -> None:
    """Fit a copy of MODEL's bands and reviewer to patients it never saw."""
    click.echo(f"Model: {diffoseg.calibrate(**arguments).path}")


@command
@click.argument("model")
@click.argument("data", type=options.EXISTING)
@click.option("--rater", required=True, metavar="NAME", help="Whose outlines to review.")
@options.out
@options.split
@options.overrides
@options.device
@options.force
def review(**arguments: Any) -> None:
    """Score one rater's or tool's outlines, and say what is wrong."""
    from diffoseg.reviewing.review import headline

    rows = diffoseg.review(**arguments)
    click.echo(headline(rows))
    if flagged := [row for row in rows[:_SHOWN] if row["flagged"] == "yes"]:
        lines = [[r["case"], r["structure"], f"{r['score']:.2f}", r["finding"]] for r in flagged]
        click.echo(as_text([["Case", "Structure", "Score", "Finding"], *lines]), nl=False)
    click.echo(f"Table: {arguments['out'] / REVIEW_TABLE}")
    click.echo(f"Report: {arguments['out'] / 'report.html'}")
