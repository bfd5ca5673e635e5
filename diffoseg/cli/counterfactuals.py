"""The commands that make the cases that a data set lacks."""

from typing import Any

import click

import diffoseg
from diffoseg.cli import options
from diffoseg.cli.group import command
from diffoseg.utils.console import counted
from diffoseg.utils.defaults import CONDITIONINGS, MODES
from diffoseg.utils.tables import as_text


@command
@click.argument("data", type=options.EXISTING)
@options.out
@click.option(
    "--cause",
    "causes",
    multiple=True,
    metavar="CAUSE:EFFECT",
    help="One attribute causes another. Repeatable.",
)
@click.option(
    "--attribute",
    "attributes",
    multiple=True,
    metavar="NAME",
    help="One to learn beside those. Repeatable.  [default: every category]",
)
@click.option(
    "--category",
    "categories",
    multiple=True,
    metavar="NAME",
    help="An attribute whose numbers are codes. Repeatable.",
)
@click.option("--minutes", type=options.MINUTES, help="Budget of the command.  [default: 20]")
@options.iterations
@options.training_seed
@click.option("--resume", is_flag=True, help="Continue the interrupted run in --out.")
@options.overrides
@options.device
@options.force
def generator(**arguments: Any) -> None:
    """Learn what the cases of DATA look like, given their attributes."""
    click.echo(f"Generator: {diffoseg.generator(**arguments)}")


def _values(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    values = dict(pair.partition("=")[::2] for pair in pairs)
    if len(values) < len(pairs) or not all(values.values()):
        raise click.BadParameter("Write NAME=VALUE, once for each attribute.")
    return values


@command
@click.argument("generator", type=options.EXISTING)
@click.argument("data", type=options.EXISTING)
@options.out
@click.option(
    "--balance",
    multiple=True,
    metavar="NAME",
    help="Fill up this attribute's groups. Repeat it for their combinations.",
)
@click.option(
    "--do",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_values,
    help="Or edit every training case to have this. Repeatable.",
)
@click.option("--count", type=click.IntRange(min=1), help="Make this many cases instead.")
@click.option(
    "--conditioning",
    type=click.Choice(CONDITIONINGS),
    default=CONDITIONINGS[0],
    show_default=True,
    help="Effects follow what is set, or all else is drawn anew, or all else stays.",
)
@click.option(
    "--mode",
    type=click.Choice(MODES),
    default=MODES[0],
    show_default=True,
    help="Keep each source's own shape and look, or draw new ones.",
)
@options.seed
@options.overrides
@options.device
@options.force
def augment(**arguments: Any) -> None:
    """Write DATA with synthetic training cases from GENERATOR.

    Run it again to resume after an interruption.
    """
    from diffoseg.counterfactuals.augment import REPORT
    from diffoseg.counterfactuals.report import effectiveness_rows

    summary = diffoseg.augment(**arguments)
    click.echo(f"{counted(summary['made'], 'synthetic case')}, beside the real ones.\n")
    click.echo(as_text(effectiveness_rows(summary)))
    click.echo(f"Data: {arguments['out']}\nReport: {arguments['out'] / REPORT}")
