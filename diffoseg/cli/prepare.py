"""`diffoseg prepare`."""

from pathlib import Path

import click

from diffoseg.cli import options
from diffoseg.utils.settings import Overrides


@click.command("prepare")
@click.argument("data", type=options.EXISTING)
@options.out
@options.overrides
@options.force
def command(data: Path, out: Path, overrides: Overrides, force: bool) -> None:
    """Convert DATA to a folder of NIfTI files per case.

    Run it again to resume after an interruption.
    """
    from diffoseg.commands.prepare import prepare

    prepare(data, out=out, force=force, overrides=overrides)
