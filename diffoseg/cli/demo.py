from typing import Any

import click

import diffoseg
from diffoseg.cli import options
from diffoseg.utils.defaults import DEMO_FOLDER, DEMO_MINUTES


@click.command("demo")
@click.option(
    "--out", type=options.PATH, help=f"Folder to write to.  [default: a new {DEMO_FOLDER}]"
)
@click.option(
    "--minutes",
    type=click.FloatRange(min=0, min_open=True),
    default=DEMO_MINUTES,
    show_default=True,
    help="Training budget.",
)
@options.device
@options.force
def command(**arguments: Any) -> None:
    """Train and evaluate on phantoms with four synthetic raters."""
    folder = diffoseg.demo(**arguments).resolve()
    click.echo(f"Report: {folder / 'scores' / 'report.html'}")
    click.echo(f"Picture: {folder / 'samples.png'}")
