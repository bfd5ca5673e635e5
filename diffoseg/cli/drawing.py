"""The commands that make data and models, and draw masks."""

from pathlib import Path
from typing import Any

import click

import diffoseg
from diffoseg.cli import options
from diffoseg.cli.group import command
from diffoseg.utils.console import counted
from diffoseg.utils.defaults import (
    DEMO_FOLDER,
    DEMO_MINUTES,
    PRESET,
    TRIAGE_ORDERS,
    TRIAGE_TABLE,
)
from diffoseg.utils.problems import raise_all
from diffoseg.utils.settings import Overrides
from diffoseg.utils.tables import as_text


@command
@click.option(
    "--out", type=options.PATH, help=f"Folder to write to.  [default: a new {DEMO_FOLDER}]"
)
@click.option(
    "--minutes",
    type=options.MINUTES,
    default=DEMO_MINUTES,
    show_default=True,
    help="Training budget.",
)
@options.device
@options.force
def demo(**arguments: Any) -> None:
    """Train and evaluate on phantoms with four synthetic raters."""
    folder = diffoseg.demo(**arguments).resolve()
    click.echo(f"Report: {folder / 'scores' / 'report.html'}")
    click.echo(f"Picture: {folder / 'samples.png'}")


@command
@click.argument("data", type=options.EXISTING)
@options.overrides
def check(data: Path, overrides: Overrides) -> None:
    """Read all of DATA, summarise it and list every problem."""
    from diffoseg.commands.check import inspect

    report = inspect(data, overrides)
    click.echo(report)
    report.survey.raise_problems()
    warned = report.survey.warnings or report.dataset.warnings
    click.echo("No errors found, but read the warnings." if warned else "No problems found.")


@command
@click.argument("data", type=options.EXISTING)
@options.out
@options.overrides
@options.force
def prepare(data: Path, out: Path, overrides: Overrides, force: bool) -> None:
    """Convert DATA to a folder of NIfTI files per case.

    Run it again to resume after an interruption.
    """

    diffoseg.prepare(data, out=out, force=force, overrides=overrides)


@command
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
    type=options.MINUTES,
    help="Budget of the whole command.  [default: the preset's, 20 for fast]",
)
@options.iterations
@options.training_seed
@click.option("--init", metavar="MODEL", help="Start from this model's Stage I.")
@click.option("--resume", is_flag=True, help="Continue the interrupted run in --out.")
@click.option("--config", type=options.PATH, help="YAML file of settings, or a run to copy.")
@options.overrides
@options.device
@options.force
def train(**arguments: Any) -> None:
    """Train a model on DATA, and write its run folder."""
    model = diffoseg.train(**arguments)
    click.echo(f"Model: {model.path}")


@command
@click.argument("model")
@click.argument("data", type=options.EXISTING)
@click.option("--rater", required=True, metavar="NAME", help="The new rater.")
@options.out
@click.option(
    "--minutes",
    type=options.MINUTES,
    help="Budget, once the data is checked.  [default: 1]",
)
@options.iterations
@options.seed
@options.overrides
@options.device
@options.force
def adapt(**arguments: Any) -> None:
    """Add a rater to a copy of MODEL, from a few of their cases in DATA."""
    click.echo(f"Model: {diffoseg.adapt(**arguments).path}")


@command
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
    "--inside",
    metavar="X,Y,Z",
    multiple=True,
    help="With --at, a point that the outline must hold. Repeatable.",
)
@click.option(
    "--outside", metavar="X,Y,Z", multiple=True, help="Likewise, one that it must leave out."
)
@click.option(
    "--coverage",
    type=float,
    help="Also write the band that holds this share of raters' outlines, such as 0.9.",
)
@options.split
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
def predict(**arguments: Any) -> None:
    """Draw masks for an image, or for every image in a folder."""
    points = {name: arguments[name] or None for name in ("at", "inside", "outside")}
    folders = diffoseg.predict(**arguments | points)
    if arguments["at"]:
        from diffoseg.nodules.predicting import headline

        click.echo("\n".join(map(headline, folders)))
    click.echo(
        f"Masks: {folders[0]}" if len(folders) == 1 else f"{len(folders)} cases: {arguments['out']}"
    )


_MEASURE_SHOWN = 20
_GROWTH = (
    *("patient", "lesion", "second_date", "ratio", "ratio_low", "ratio_high"),
    *("doubling_days", "doubling_days_low", "doubling_days_high"),
)
_MEASURE_COLUMNS = (
    "id",
    "volume_mm3",
    "volume_low",
    "volume_high",
    "diameter_mm",
    "nodule_probability",
    "warning",
)


@command
@click.argument("model")
@click.argument("points", type=options.EXISTING)
@options.out
@click.option(
    "--scans",
    type=options.PATH,
    help="The scans' folder, or the scan of a markups file.  [default: the table's folder]",
)
@options.format
@options.samples_if_asked(help="Also write this many independent samples of each lesion.")
@options.seed
@options.overrides
@options.device
@options.force
# It always resumes. The flag is for those who know it from `train` and `benchmark`.
@click.option("--resume", is_flag=True, hidden=True)
def measure(
    model: str,
    points: Path,
    scans: Path | None,
    out: Path,
    device: str | None,
    force: bool,
    resume: bool,
    **settings: Any,
) -> None:
    """Measure the nodules at a list of points, and their growth.

    POINTS is a table with the columns scan, x, y and z, in LPS millimetres, and optionally id,
    patient, lesion and date. LUNA16's table and 3D Slicer's markups work too.
    """
    if resume and force:
        raise click.UsageError("--resume keeps what is done, and --force replaces it. Give one.")
    from diffoseg.loading import load
    from diffoseg.nodules.measure import Measurer

    measurer = Measurer(load(model, device=device), **settings)
    try:
        rows, growth, problems = measurer.run(points, scans, out, force)
    except KeyboardInterrupt:
        click.echo("\nRun the same command again to go on from here.", err=True)
        raise
    for columns, own in ((_MEASURE_COLUMNS, rows), (_GROWTH, growth)):
        if 0 < len(own) <= _MEASURE_SHOWN:
            cells = [["" if row[key] is None else str(row[key]) for key in columns] for row in own]
            click.echo(as_text([columns, *cells]))
    click.echo(f"Tables: {out / 'measurements.csv'} and growth.csv")
    raise_all(problems)


_TRIAGE_SHOWN = 5
_TRIAGE_COLUMNS = {
    "rank": "Rank",
    "case": "Case",
    "disagreement_pixels": "Disputed pixels",
    "disagreement_relative": "1 - IoU",
    "size_pixels": "Size in pixels",
}


@command
@click.argument("model")
@click.argument("inputs", metavar="INPUT", type=options.EXISTING)
@options.out
@click.option(
    "--by",
    type=click.Choice(TRIAGE_ORDERS),
    default=TRIAGE_ORDERS[0],
    show_default=True,
    help="Rank by the pixels that two raters will differ on, or by their 1 - IoU.",
)
@options.samples
@options.steps
@options.seed
@options.overrides
@options.device
@options.force
def triage(**arguments: Any) -> None:
    """Map where raters will disagree, and rank the cases for a second read."""
    rows = diffoseg.triage(**arguments)
    top = [[str(row[column]) for column in _TRIAGE_COLUMNS] for row in rows[:_TRIAGE_SHOWN]]
    click.echo(as_text([list(_TRIAGE_COLUMNS.values()), *top]))
    click.echo(f"{counted(len(rows), 'case')}: {arguments['out'] / TRIAGE_TABLE}")


@command
@click.argument("model")
@click.argument("data", type=options.EXISTING)
@options.out
@click.option(
    "--rater",
    multiple=True,
    help="Draw this rater's mask: a name, or all. Repeatable.  [default: those missing]",
)
@options.samples_if_asked(help="Draw this many of the panel's samples.")
@click.option(
    "--given",
    multiple=True,
    metavar="RATER",
    help="Whose mask to start from where a case has several. Repeat it for second choices.",
)
@options.split
@options.steps
@options.seed
@options.overrides
@options.device
@options.force
def fill(**arguments: Any) -> None:
    """From each case's real mask, draw other raters' masks, marked as model-made."""
    summary = diffoseg.fill(**arguments)
    click.echo(
        f"{counted(summary['model_made'], 'model-made mask')} in "
        f"{counted(len(summary['cases']), 'case')}: {arguments['out']}"
    )
