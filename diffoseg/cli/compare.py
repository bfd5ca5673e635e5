from pathlib import Path
from typing import Any

import click

from diffoseg.cli import options


@click.command("compare")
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
def command(runs: tuple[Path, ...], **settings: Any) -> None:
    """Say whether scored runs differ, case by case.

    Each SCORES is a scores.json or its folder. A folder above several pools them, as folds or
    seeds of one method. Every later run is set against the first.
    """
    from diffoseg.report.comparison import summary
    from diffoseg.scoring.compare import compare

    click.echo(summary(compare(*runs, **settings)))
