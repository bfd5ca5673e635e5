from typing import Any

import click

import diffoseg
from diffoseg.cli import options
from diffoseg.utils.tables import as_text

_SHOWN = 20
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
@click.option("--resume", is_flag=True, hidden=True, expose_value=False)
def command(**arguments: Any) -> None:
    """Measure the nodules at a list of points, and their growth.

    POINTS is a table with the columns scan, x, y and z, in LPS millimetres, and optionally id,
    lesion and date. LUNA16's table and 3D Slicer's markups work too.
    """
    rows = diffoseg.measure(**arguments)
    cells = [["" if row[key] is None else str(row[key]) for key in _COLUMNS] for row in rows]
    if len(rows) <= _SHOWN:
        click.echo(as_text([_COLUMNS, *cells]), nl=False)
    click.echo(f"Tables: {arguments['out'] / 'measurements.csv'} and growth.csv")
