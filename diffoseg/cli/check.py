"""`diffoseg check`."""

from pathlib import Path

import click

from diffoseg.cli import options
from diffoseg.utils.settings import Overrides


@click.command("check")
@click.argument("data", type=options.EXISTING)
@options.overrides
def command(data: Path, overrides: Overrides) -> None:
    """Read all of DATA, summarise it and list every problem."""
    from diffoseg.commands.check import inspect

    report = inspect(data, overrides)
    click.echo(report)
    report.survey.raise_problems()
    warned = report.survey.warnings or report.cohort.warnings
    click.echo("No errors found, but read the warnings." if warned else "No problems found.")
