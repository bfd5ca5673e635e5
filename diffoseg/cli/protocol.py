from pathlib import Path
from typing import Any

import click

import diffoseg
from diffoseg.cli import options
from diffoseg.utils.defaults import PROTOCOL_PRESET


@click.command("protocol")
@click.argument("name")
@click.argument("data", type=options.PATH)
@options.out
@click.option("--preset", default=PROTOCOL_PRESET, show_default=True, help="The model to train.")
@click.option("--minutes", type=float, help="Training time for each fold.")
@click.option("--iterations", type=int, help="Training iterations for each fold.")
@options.steps
@options.seed
@click.option("--resume", is_flag=True, help="Keep finished folds, and continue.")
@options.device
@options.overrides
@options.force
def command(name: str, data: Path, out: Path, **settings: Any) -> None:
    """Train and score as a paper did, and write its table.

    NAME is diffoseg-lidc or diffoseg-npc, and DATA is that paper's data.
    """
    from diffoseg.evaluation.report.comparison import summary

    comparison = diffoseg.protocol(name, data, out=out, **settings)
    click.echo(f"{summary(comparison)}\n\nTable: {out / 'table.md'}, and as .csv and .tex")
