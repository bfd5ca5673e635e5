from typing import Any

import click

import diffoseg
from diffoseg.cli import options, scoring_options


@click.command("predict")
@click.argument("model")
@click.argument("inputs", metavar="INPUT", type=options.EXISTING)
@options.out
@click.option(
    "--at",
    metavar="X,Y,Z",
    multiple=True,
    help="Outline the lesion at this point of a whole scan, in LPS millimetres, with no spaces. "
    "Repeatable.",
)
@click.option(
    "--split", type=scoring_options.SPLIT, default="all", show_default=True, help="Of a data set."
)
@options.samples
@options.representative
@click.option(
    "--rater",
    multiple=True,
    help="Also write this rater's mask: a name, all, or a blend such as a=0.3,b=0.7. Repeatable.",
)
@options.format
@options.steps
@options.seed
@options.overrides
@options.device
@options.force
def command(**arguments: Any) -> None:
    """Draw masks for an image, or for every image in a folder."""
    folders = diffoseg.predict(**arguments | {"at": arguments["at"] or None})
    if arguments["at"]:
        from diffoseg.nodules.predicting import headline

        click.echo("\n".join(map(headline, folders)))
    click.echo(
        f"Masks: {folders[0]}" if len(folders) == 1 else f"{len(folders)} cases: {arguments['out']}"
    )
