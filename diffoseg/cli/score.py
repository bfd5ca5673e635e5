from pathlib import Path
from typing import Any

import click

import diffoseg
from diffoseg.cli import options, scoring_options


@click.command("score")
@click.argument("predictions", type=options.EXISTING)
@click.argument("data", type=options.EXISTING)
@options.out
@click.option(
    "--split",
    type=scoring_options.SPLIT,
    help="Cases to score, all of which must be predicted.  [default: the predicted splits]",
)
@scoring_options.convention
@scoring_options.tolerance
@options.overrides
@options.force
def command(predictions: Path, data: Path, out: Path, **settings: Any) -> None:
    """Score any tool's saved masks against the raters of DATA.

    PREDICTIONS holds <case>/sample_00.nii.gz and so on, or one mask per case.
    """
    from diffoseg.report.headline import summary

    scores = diffoseg.score(predictions, data, out=out, **settings)
    click.echo(f"{summary(scores)}\nReport: {out / 'report.html'}")
