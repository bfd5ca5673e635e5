"""Options of the commands that score."""

import click

from diffoseg.utils.defaults import CONVENTION, TOLERANCE

SPLIT = click.Choice(["train", "val", "test", "all"])

convention = click.option(
    "--convention",
    type=click.Choice(["standard", "diffoseg"]),
    default=CONVENTION,
    show_default=True,
    help="Two empty masks have IoU 1 under standard, and 0 under diffoseg.",
)
tolerance = click.option(
    "--tolerance",
    type=float,
    default=TOLERANCE,
    show_default=True,
    help="Of surface Dice, in mm, or in pixels where the files give no size.",
)
