from pathlib import Path
from typing import Any

import click

import diffoseg
from diffoseg.cli import options, scoring_options


@click.command("protocol")
@click.argument("name")
@click.argument("data", type=options.EXISTING)
@options.out
@click.option("--preset", help="The model to train.  [default: that paper's own]")
@click.option("--like-code", is_flag=True, help="Follow DiffOSeg's code wherever that is sound.")
@click.option("--minutes", type=float, help="Training time for each fold.")
@click.option("--iterations", type=int, help="Training iterations for each fold.")
@options.steps
@scoring_options.training_seed
@click.option("--resume", is_flag=True, help="Keep finished folds, and continue.")
@options.device
@options.overrides
@options.force
def command(name: str, data: Path, out: Path, **settings: Any) -> None:
    """Train and score as a paper did, and write its table.

    NAME is diffoseg-lidc, diffoseg-npc, dpersona-lidc or dpersona-npc. DATA is that paper's data.
    """
    from diffoseg.report.comparison import summary

    comparison = diffoseg.protocol(name, data, out=out, **settings)
    departures = "".join(f"\n- {text}" for text in comparison["departures"])
    click.echo(f"{summary(comparison)}\n\nNot reproduced:{departures}\n")
    click.echo(f"Table: {out / 'table.md'}, and as .csv and .tex")
