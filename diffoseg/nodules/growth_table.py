"""The rows of growth.csv."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise

from diffoseg.data.case import Case
from diffoseg.model import Model
from diffoseg.nodules.growth import Comparison, Measured, compare
from diffoseg.nodules.measurement_tables import GROWTH_COLUMNS, Lesion, Row
from diffoseg.nodules.places import lies_elsewhere, lung_at, share_a_frame
from diffoseg.nodules.scan_finding import ScanPlace
from diffoseg.nodules.visits import histories
from diffoseg.nodules.volumes import LEVEL, Growth, Volume, doubling_days
from diffoseg.utils.console import progress
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect

Reader = Callable[[ScanPlace], Case]


def growth_rows(lesions: Sequence[Lesion], model: Model, read: Reader) -> list[Row]:
    """A row for each two successive dates of a lesion."""
    pairs: list[tuple[Lesion, Lesion]] = []
    rows: list[Row] = []
    for positions in histories(lesions):
        history = [lesions[position] for position in positions]
        patient = next((lesion.patient for lesion in history if lesion.patient), "")
        pairs += pairwise(history)
        rows += (_row(patient, *pair) for pair in pairwise(history))
    # The lesions of two scans come together, so that two scans in memory are enough.
    jobs = sorted(
        zip(pairs, rows, strict=True), key=lambda job: [e.listed.scan_name for e in job[0]]
    )
    read = lru_cache(maxsize=2)(read)
    for (first, second), row in progress(jobs, "Comparing") if jobs else ():
        problems: list[DiffosegError] = []
        with collect(problems):
            row |= _figures(first, second, row["days"], model, read)
        if problems:
            second.listed.problem = second.listed.problem or problems[0]
        doubts = (f"{each.listed.id}: {each.warning}" for each in (first, second) if each.warning)
        row["warning"] = "; ".join(filter(None, (row["warning"], *doubts)))
    return rows


def _row(patient: str, first: Lesion, second: Lesion) -> Row:
    return dict.fromkeys(GROWTH_COLUMNS) | {
        "patient": patient,
        "lesion": first.listed.lesion,
        "level": LEVEL,
        "days": (second.day - first.day).days if first.day and second.day else 0,
        "first_id": first.listed.id,
        "second_id": second.listed.id,
        "first_date": str(first.day),
        "second_date": str(second.day),
    }


def _figures(first: Lesion, second: Lesion, days: int, model: Model, read: Reader) -> Row:
    results = [each.result or {} for each in (first, second)]
    if not all(result.get("for_growth") for result in results):
        return {}
    if any(result["part_missing"] for result in results):
        return {"warning": "no growth: a scan ends in the middle of the lesion, or has a gap there"}
    earlier, later = (Volume(**result["for_growth"]) for result in results)
    pair = _measured(first, earlier, read), _measured(second, later, read)
    is_one_scan = results[0]["request"]["scan"] == results[1]["request"]["scan"]
    if model.profile.scans and (apart := _apart(*pair, is_one_scan)):
        raise DiffosegError(
            f"{first.listed.id} and {second.listed.id} are both called {first.listed.lesion!r}, "
            f"but lie {apart}, so they have no growth.",
            "Give each nodule a `lesion` of its own, or correct the point.",
        )
    if is_one_scan:
        found, warning = Comparison((earlier, later), 0.0), "both dates name the same scan"
    else:
        found, warning = compare(model, *pair), ""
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
        "warning": warning,
    }


def _apart(first: Measured, second: Measured, is_one_scan: bool) -> str:
    """Where the two lie, if that shows them to be different nodules."""
    sides = [lung_at(each.scan, each.middle) for each in (first, second)]
    if all(sides) and sides[0] != sides[1]:
        return f"in the {sides[0]} and the {sides[1]} lung"
    distance = math.dist(first.middle, second.middle)
    if is_one_scan and distance > max(first.diameter, second.diameter):
        return f"{distance:.0f} mm apart in one scan"
    if share_a_frame(first.scan, second.scan) and lies_elsewhere(
        first.scan, first.middle, second.scan, second.middle
    ):
        return f"{distance:.0f} mm apart in one frame of reference"
    return ""


def _measured(lesion: Lesion, volume: Volume, read: Reader) -> Measured:
    result, place = lesion.result, lesion.listed.scan
    assert result and place
    thickness = lesion.header and lesion.header.thickness
    return Measured(read(place), tuple(result["middle"]), result["diameter"], volume, thickness)
