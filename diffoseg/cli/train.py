from typing import Any

import click

import diffoseg
from diffoseg.cli import options
from diffoseg.utils.defaults import PRESET, SEED


@click.command("train")
@click.argument("data", type=options.EXISTING)
@options.out
@click.option("--preset", help=f"fast, paper, npc, unet or prob-unet.  [default: {PRESET}]")
@click.option(
    "--stage",
    type=click.Choice(["1", "2", "both"]),
    default="both",
    show_default=True,
    help="1 learns the panel, 2 adds each rater's prompt.",
)
@click.option(
    "--minutes",
    type=click.FloatRange(min=0, min_open=True),
    help="Budget of the whole command.  [default: the preset's, 20 for fast]",
)
@click.option("--iterations", type=click.IntRange(min=1), help="Budget in place of --minutes.")
@click.option("--seed", type=click.IntRange(min=0), help=f"Random seed.  [default: {SEED}]")
@click.option("--init", metavar="MODEL", help="Start from this model's Stage I.")
@click.option("--resume", is_flag=True, help="Continue the interrupted run in --out.")
@click.option("--config", type=options.PATH, help="YAML file of settings, or a run to copy.")
@options.overrides
@options.device
@options.force
def command(**arguments: Any) -> None:
    """Train a model on DATA, and write its run folder."""
    model = diffoseg.train(**arguments)
    click.echo(f"Model: {model.path}")
