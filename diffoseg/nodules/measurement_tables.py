"""The tables and the report of `measure`."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from diffoseg.model import Model
from diffoseg.nodules.visits import Visit
from diffoseg.nodules.volumes import LEVEL
from diffoseg.report.templating import template_named
from diffoseg.utils.console import counted
from diffoseg.utils.files import write_text
from diffoseg.utils.tables import as_csv

FORMAT, MEASUREMENT = 2, "measurement.json"
TABLES = ("measurements.csv", "growth.csv", "report.html")
GROWTH_COLUMNS = (
    *("lesion", "ratio", "ratio_low", "ratio_high", "doubling_days", "level", "days"),
    *("first_id", "second_id", "first_date", "second_date", "warning", "patient"),
    *("doubling_days_low", "doubling_days_high", "first_mm3", "second_mm3", "blur_mm"),
)

Row = dict[str, Any]


@dataclass(kw_only=True)
class Lesion(Visit):
    """`result` is the content of its MEASUREMENT, or None if it could not be measured."""

    folder: str
    result: dict[str, Any] | None = None

    @property
    def warning(self) -> str:
        warnings = list((self.result or {}).get("warnings", ()))
        if problem := self.listed.problem:
            cause = problem.cause.rstrip(".")
            named = f"{Path(problem.path).name}: {cause}" if problem.path else cause
            warnings.append(cause if self.result else f"not measured: {named}")
            if "RAS" in problem.fix:
                warnings.append("the point may be RAS")
        return "; ".join(warnings + self.notes)


def write_tables(
    folder: Path, lesions: Sequence[Lesion], growth: list[Row], places: Sequence[Path], model: Model
) -> list[Row]:
    """Returns the rows of measurements.csv. `places` are where the lesions' folders may be."""
    rows = [_row(lesion) for lesion in lesions]
    write_text(folder / TABLES[0], as_csv([list(rows[0]), *(list(r.values()) for r in rows)]))
    cells = ([row[column] for column in GROWTH_COLUMNS] for row in growth)
    write_text(folder / TABLES[1], as_csv([GROWTH_COLUMNS, *cells]))
    # Streamed, so that one picture at a time is in memory.
    page = template_named("measurements.html").stream(
        rows=rows,
        growth=growth,
        counts=growth_counts(growth),
        pictures=((each.listed.id, _picture(each, places)) for each in lesions if each.result),
        model=model.path.absolute().name,
        calibrated=model.calibration is not None,
        level=f"{LEVEL:.0%}",
    )
    with (folder / TABLES[2]).open("w", encoding="utf-8") as file:
        file.writelines(page)
    return rows


def growth_counts(growth: Sequence[Row]) -> str:
    """Such as "3 lesions of 2 patients", of those that have a ratio."""
    lesions = {(row["patient"], row["lesion"]) for row in growth if row["ratio"] is not None}
    patients = {patient for patient, _ in lesions if patient}
    unknown = sum(not patient for patient, _ in lesions)
    parts = []
    if patients or not unknown:
        named = counted(len(lesions) - unknown, "lesion")
        parts.append(f"{named} of {counted(len(patients), 'patient')}")
    if unknown:
        parts.append(f"{counted(unknown, 'lesion')} with no patient named")
    return ", and ".join(parts)


def _row(lesion: Lesion) -> Row:
    listed, result = lesion.listed, lesion.result or {}
    calibrated = "yes" if result.get("calibrated") else "no"
    return {
        "id": listed.id,
        "volume_mm3": result.get("volume"),
        "volume_low": result.get("volume_low"),
        "volume_high": result.get("volume_high"),
        "diameter_mm": result.get("diameter"),
        "nodule_probability": result.get("probability"),
        "warning": lesion.warning,
        "level": LEVEL,
        "calibrated": "" if result.get("volume") is None else calibrated,
        "lesion": listed.lesion,
        "date": str(lesion.day or ""),
        "scan": listed.scan_name,
        **dict(zip("xyz", listed.point or [None] * 3, strict=True)),
        "folder": lesion.folder if result else "",
        "patient": lesion.patient,
    }


def _picture(lesion: Lesion, places: Sequence[Path]) -> str | None:
    paths = (place / lesion.folder / "overlay.png" for place in places)
    if (path := next((path for path in paths if path.is_file()), None)) is None:
        return None
    with Image.open(path) as picture:
        picture.save(content := io.BytesIO(), "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
