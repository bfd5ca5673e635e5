"""The tables and the report of `measure`."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from PIL import Image

from diffoseg.data.point_lists import ListedPoint
from diffoseg.evaluation.report.templating import template_named
from diffoseg.inference.model import Model
from diffoseg.inference.point_prompts.volumes import LEVEL, Growth, Volume, doubling_days
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import write_text
from diffoseg.utils.tables import as_csv

FORMAT, MEASUREMENT = 1, "measurement.json"
TABLES = ("measurements.csv", "growth.csv", "report.html")
_GROWTH_COLUMNS = (
    *("lesion", "ratio", "ratio_low", "ratio_high", "doubling_days", "level", "days"),
    *("first_id", "second_id", "first_date", "second_date", "warning"),
)

Row = dict[str, Any]


@dataclass
class Lesion:
    """`result` is the content of its MEASUREMENT, or None if it could not be measured."""

    listed: ListedPoint
    folder: str
    result: dict[str, Any] | None = None


def write_tables(
    folder: Path, lesions: Sequence[Lesion], places: Sequence[Path], model: Model
) -> tuple[list[Row], list[Row]]:
    """Returns the rows of both tables. `places` are where the lesions' folders may be."""
    growth, rows = list(_growth_rows(lesions)), [_row(lesion) for lesion in lesions]
    write_text(folder / TABLES[0], as_csv([list(rows[0]), *(list(r.values()) for r in rows)]))
    cells = ([row.get(column) for column in _GROWTH_COLUMNS] for row in growth)
    write_text(folder / TABLES[1], as_csv([_GROWTH_COLUMNS, *cells]))
    # Streamed, so that one picture at a time is in memory.
    page = template_named("measurements.html").stream(
        rows=rows,
        growth=growth,
        pictures=((each.listed.id, _picture(each, places)) for each in lesions if each.result),
        model=model.path.absolute().name,
        calibrated=model.calibration is not None,
        level=f"{LEVEL:.0%}",
    )
    with (folder / TABLES[2]).open("w", encoding="utf-8") as file:
        file.writelines(page)
    return rows, growth


def _row(lesion: Lesion) -> Row:
    listed, result = lesion.listed, lesion.result or {}
    warnings = list(result.get("warnings", ()))
    if listed.problem:
        path, cause = listed.problem.path, listed.problem.cause.rstrip(".")
        named = f"{Path(path).name}: {cause}" if path else cause
        warnings.append(cause if result else f"not measured: {named}")
        if "RAS" in listed.problem.fix:
            warnings.append("the point may be RAS")
    elif listed.lesion and not listed.day:
        warnings.append("no date, so no growth")
    return {
        "id": listed.id,
        "volume_mm3": result.get("volume"),
        "volume_low": result.get("volume_low"),
        "volume_high": result.get("volume_high"),
        "diameter_mm": result.get("diameter"),
        "nodule_probability": result.get("probability"),
        "warning": "; ".join(warnings),
        "level": LEVEL,
        "calibrated": ""
        if result.get("volume") is None
        else "yes"
        if result["calibrated"]
        else "no",
        "lesion": listed.lesion,
        "date": str(listed.day or ""),
        "scan": listed.scan_name,
        **dict(zip("xyz", listed.point or [None] * 3, strict=True)),
        "folder": lesion.folder if result else "",
    }


def _growth_rows(lesions: Sequence[Lesion]) -> Iterator[Row]:
    series = defaultdict(list)
    for lesion in lesions:
        if lesion.listed.lesion and lesion.listed.day:
            series[lesion.listed.lesion].append(lesion)
    for name, visits in series.items():
        visits.sort(key=lambda visit: str(visit.listed.day))
        days = [list(same) for _, same in groupby(visits, lambda visit: visit.listed.day)]
        if repeated := [visit for same in days if len(same) > 1 for visit in same]:
            for visit in repeated:
                visit.listed.problem = visit.listed.problem or DiffosegError(
                    f"the lesion {name!r} is listed twice on one date, so it has no growth.",
                    "Give each lesion a name of its own in the whole table.",
                )
            continue
        yield from (_growth(name, *pair) for pair in pairwise(visits))


def _growth(name: str, first: Lesion, second: Lesion) -> Row:
    start, end = first.listed.day, second.listed.day
    days = (end - start).days if start and end else 0
    row: Row = {
        **dict.fromkeys(_GROWTH_COLUMNS),
        **{"lesion": name, "level": LEVEL, "days": days},
        **{"first_id": first.listed.id, "second_id": second.listed.id},
        **{"first_date": str(start), "second_date": str(end)},
    }
    warnings = ((each.listed.id, _row(each)["warning"]) for each in (first, second))
    doubts = [f"{point}: {text}" for point, text in warnings if text]
    if first.listed.scan and first.listed.scan == second.listed.scan:
        doubts.append("both dates name the same scan")
    row["warning"] = "; ".join(doubts)
    volumes = [(each.result or {}).get("for_growth") for each in (first, second)]
    if not (volumes[0] and volumes[1]):
        return row
    growth = Growth.between(Volume(**volumes[0]), Volume(**volumes[1]))
    doubling = doubling_days(round(growth.ratio, 3), days)
    return row | {
        "ratio": round(growth.ratio, 3),
        "ratio_low": round(growth.low, 3),
        "ratio_high": round(growth.high, 3),
        "doubling_days": doubling and round(doubling, 1),
    }


def _picture(lesion: Lesion, places: Sequence[Path]) -> str | None:
    paths = (place / lesion.folder / "overlay.png" for place in places)
    if (path := next((path for path in paths if path.is_file()), None)) is None:
        return None
    with Image.open(path) as picture:
        picture.save(content := io.BytesIO(), "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
