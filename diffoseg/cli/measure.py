from pathlib import Path
from typing import Any

import click

from diffoseg.cli import options
from diffoseg.utils.problems import raise_all
from diffoseg.utils.tables import as_text

_SHOWN = 20
_GROWTH = (
    *("patient", "lesion", "second_date", "ratio", "ratio_low", "ratio_high"),
    *("doubling_days", "doubling_days_low", "doubling_days_high"),
)
_COLUMNS = (
    "id",
    "volume_mm3",
    "volume_low",
    "volume_high",
    "diameter_mm",
    "nodule_probability",
    "warning",
)


@click.command("measure")
@click.argument("model")
@click.argument("points", type=options.EXISTING)
@options.out
@click.option(
    "--scans",
    type=options.PATH,
    help="The scans' folder, or the scan of a markups file.  [default: the table's folder]",
)
@options.format
@click.option(
    "--samples",
    "num_samples",
    type=click.IntRange(min=0),
    default=0,
    help="Also write this many independent samples of each lesion.",
)
@options.seed
@options.overrides
@options.device
@options.force
# It always resumes. The flag is for those who know it from `train` and `benchmark`.
@click.option("--resume", is_flag=True, hidden=True)
def command(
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
    from diffoseg.model import load
    from diffoseg.nodules.measure import Measurer

    measurer = Measurer(load(model, device=device), **settings)
    try:
        rows, growth, problems = measurer.run(points, scans, out, force)
    except KeyboardInterrupt:
        click.echo("\nRun the same command again to go on from here.", err=True)
        raise
    for columns, own in ((_COLUMNS, rows), (_GROWTH, growth)):
        if 0 < len(own) <= _SHOWN:
            cells = [["" if row[key] is None else str(row[key]) for key in columns] for row in own]
            click.echo(as_text([columns, *cells]))
    click.echo(f"Tables: {out / 'measurements.csv'} and growth.csv")
    raise_all(problems)
