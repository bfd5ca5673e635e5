"""The tables and the report of `measure`."""

import base64
import io
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from PIL import Image

from diffoseg.data.case import Case
from diffoseg.model import Model
from diffoseg.nodules.growth import Comparison, Growth, Measured, doubling_days
from diffoseg.nodules.measuring import LEVEL, Volume
from diffoseg.nodules.points import ListedPoint, trying
from diffoseg.nodules.scans import ScanPlace
from diffoseg.nodules.visits import apart, histories
from diffoseg.outputs import Output
from diffoseg.report.templating import template_named
from diffoseg.utils.console import counted, progress
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import write_text
from diffoseg.utils.tables import as_csv

TABLES = ("measurements.csv", "growth.csv", "report.html")
_GROWTH_COLUMNS = (
    *("lesion", "ratio", "ratio_low", "ratio_high", "doubling_days", "level", "days"),
    *("first_id", "second_id", "first_date", "second_date", "warning", "patient"),
    *("doubling_days_low", "doubling_days_high", "first_mm3", "second_mm3", "blur_mm"),
)

Row = dict[str, Any]
Reader = Callable[[ScanPlace], Case]


def measurement_row(point: ListedPoint) -> Row:
    result = point.result or {}
    calibrated = "yes" if result.get("calibrated") else "no"
    return {
        "id": point.id,
        "volume_mm3": result.get("volume"),
        "volume_low": result.get("volume_low"),
        "volume_high": result.get("volume_high"),
        "diameter_mm": result.get("diameter"),
        "nodule_probability": result.get("probability"),
        "warning": _warning(point),
        "level": LEVEL if result.get("calibrated") else None,
        "calibrated": "" if result.get("volume") is None else calibrated,
        "lesion": point.lesion,
        "date": str(point.day or ""),
        "scan": point.scan_name,
        **dict(zip("xyz", point.point or [None] * 3, strict=True)),
        "folder": point.folder if result else "",
        "patient": point.patient,
    }


def _warning(point: ListedPoint) -> str:
    warnings = list((point.result or {}).get("warnings", ()))
    if problem := point.problem:
        cause = problem.cause.rstrip(".")
        named = f"{Path(problem.path).name}: {cause}" if problem.path else cause
        warnings.append(cause if point.result else f"not measured: {named}")
        if "RAS" in problem.fix:
            warnings.append("the point may be RAS")
    return "; ".join(warnings + point.notes)


def growth_rows(points: Sequence[ListedPoint], model: Model, read: Reader) -> list[Row]:
    """A row for each two successive dates of a lesion."""
    rows: dict[tuple[ListedPoint, ListedPoint], Row] = {}
    for history in histories(points):
        for first, second in pairwise(history):
            rows[first, second] = dict.fromkeys(_GROWTH_COLUMNS) | {
                "patient": next((point.patient for point in history if point.patient), ""),
                "lesion": first.lesion,
                "level": LEVEL if model.calibration else None,
                "days": (second.day - first.day).days if first.day and second.day else 0,
                "first_id": first.id,
                "second_id": second.id,
                "first_date": str(first.day),
                "second_date": str(second.day),
            }
    # The lesions of two scans come together, so that two scans in memory are enough.
    pairs = sorted(rows, key=lambda pair: [point.scan_name for point in pair])
    read = lru_cache(maxsize=2)(read)
    for first, second in progress(pairs, "Comparing") if pairs else ():
        row = rows[first, second]
        with trying(second):
            row |= _growth(first, second, row["days"], model, read)
        doubts = (f"{each.id}: {_warning(each)}" for each in (first, second) if _warning(each))
        row["warning"] = "; ".join(filter(None, (row["warning"], *doubts)))
    return list(rows.values())


def _growth(first: ListedPoint, second: ListedPoint, days: int, model: Model, read: Reader) -> Row:
    results = [each.result or {} for each in (first, second)]
    if not all(result.get("for_growth") for result in results):
        return {}
    if any(result["part_missing"] for result in results):
        return {"warning": "no growth: a scan ends in the middle of the lesion, or has a gap there"}
    earlier, later = _measured(first, read), _measured(second, read)
    is_one_scan = first.request["scan"] == second.request["scan"]
    if model.profile.scans and (where := apart(earlier, later, is_one_scan)):
        raise DiffosegError(
            f"{first.id} and {second.id} are both called {first.lesion!r}, "
            f"but lie {where}, so they have no growth.",
            "Give each nodule a `lesion` of its own, or correct the point.",
        )
    found = Comparison(model, earlier, later, is_one_scan)
    if found.merged:
        return {"warning": "no growth: at the coarser resolution it runs into a neighbour"}
    if (growth := found.growth()) is None:
        return {"warning": "no growth: at the resolution of the coarser scan no nodule is found"}
    # Doubling times follow from the ratios as they are printed.
    growth = Growth(*(round(value, 3) for value in (growth.ratio, growth.low, growth.high)))
    doubling, (low, high) = doubling_days(growth.ratio, days), growth.doubling_range(days)
    volumes = [volume and round(volume.estimate, 1) for volume in found.volumes]
    return {
        "ratio": growth.ratio,
        "ratio_low": growth.low,
        "ratio_high": growth.high,
        "doubling_days": doubling and round(doubling, 1),
        "doubling_days_low": round(low, 1),
        "doubling_days_high": round(high, 1),
        "first_mm3": volumes[0],
        "second_mm3": volumes[1],
        "blur_mm": round(found.blur, 2),
        "warning": "both dates name the same scan" if is_one_scan else "",
    }


def _measured(point: ListedPoint, read: Reader) -> Measured:
    result, thickness = point.result, point.header and point.header.thickness
    assert result and point.scan
    middle, volume = tuple(result["middle"]), Volume(**result["for_growth"])
    return Measured(read(point.scan), middle, result["diameter"], volume, thickness)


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


def write(output: Output, rows: list[Row], growth: list[Row], model: Model) -> None:
    # Streamed, so that one picture at a time is in memory.
    page = template_named("measurements.html", "diffoseg.nodules").stream(
        rows=rows,
        growth=growth,
        counts=growth_counts(growth),
        pictures=((row["id"], _picture(output, row["folder"])) for row in rows if row["folder"]),
        model=model.path.absolute().name,
        calibrated=model.calibration is not None,
        level=f"{LEVEL:.0%}" if model.calibration else "",
    )
    with output.writing(*TABLES) as folder:
        write_text(folder / TABLES[0], as_csv([list(rows[0]), *(list(r.values()) for r in rows)]))
        write_text(
            folder / TABLES[1], as_csv([_GROWTH_COLUMNS, *(list(r.values()) for r in growth)])
        )
        with (folder / TABLES[2]).open("w", encoding="utf-8") as file:
            file.writelines(page)


def _picture(output: Output, name: str) -> str | None:
    paths = (place / name / "overlay.png" for place in (output.staging, output.folder))
    if (path := next((path for path in paths if path.is_file()), None)) is None:
        return None
    with Image.open(path) as picture:
        picture.save(content := io.BytesIO(), "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
