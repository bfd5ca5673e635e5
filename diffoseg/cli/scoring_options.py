"""Options of the commands that score."""

import click

from diffoseg.utils.defaults import CONVENTION, SEED, TOLERANCE

SPLIT = click.Choice(["train", "val", "test", "all"])

# No default, which would take the place of `--set seed=`.
training_seed = click.option(
    "--seed", type=click.IntRange(min=0), help=f"Random seed.  [default: {SEED}]"
)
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
