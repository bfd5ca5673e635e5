"""The commands that score radiology reports."""

from typing import Any

import click

import diffoseg
from diffoseg.cli import options
from diffoseg.cli.group import command
from diffoseg.utils.defaults import CRITERIA, TEXT_ENCODER
from diffoseg.utils.tables import as_text

_CRITERIA = "|".join([*CRITERIA, "FILE"])
_vocabulary = click.option(
    "--vocabulary", type=options.EXISTING, help="A file of further findings and phrases."
)


@command
@click.argument("pairs", type=options.EXISTING)
@options.out
@click.option("--criteria", metavar=_CRITERIA, help=f"The sub-scores.  [default: {CRITERIA[0]}]")
@_vocabulary
@click.option("--model", type=options.EXISTING, help="A learned scorer, from `diffoseg scorer`.")
@options.force
def reports(**arguments: Any) -> None:
    """Score radiology reports, and say what is wrong with each.

    PAIRS is a table with the columns reference and candidate, and perhaps id and system.
    """
    from diffoseg.report_scoring import tables
    from diffoseg.report_scoring.reports import PAGE, SCORES

    summary, out = diffoseg.reports(**arguments), arguments["out"]
    click.echo(" ".join(tables.notes(summary)) + "\n")
    for rows in filter(
        None, [tables.by_system(summary), tables.by_judgement(summary["agreement"])]
    ):
        click.echo(as_text(rows))
    click.echo(f"Table: {out / SCORES}\nReport: {out / PAGE}")


@command
@click.argument("reports", type=options.EXISTING)
@options.out
@click.option(
    "--criteria", metavar=_CRITERIA, default=CRITERIA[0], show_default=True, help="The sub-scores."
)
@_vocabulary
@click.option(
    "--encoder", default=TEXT_ENCODER, show_default=True, help="A name on the Hub, or a folder."
)
@options.seed
@options.force
def scorer(**arguments: Any) -> None:
    """Train a scorer of reports on a site's own, and on any ratings.

    REPORTS is a table with the column reference.
    """
    from diffoseg.report_scoring.tables import by_judgement

    validation = diffoseg.scorer(**arguments)
    for name, title in {
        "spoilt": "Held-out reports, spoilt by rules",
        "rated": "Held-out rated pairs",
    }.items():
        if rows := by_judgement(validation[name]):
            click.echo(f"{title}:\n{as_text(rows)}")
    click.echo(f"Scorer: {arguments['out']}")
