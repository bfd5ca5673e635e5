"""Reading a point in millimetres, and finding it in a scan."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from diffoseg.data.case import Case
from diffoseg.io.geometry import LPS_TO_RAS
from diffoseg.utils.errors import DiffosegError

Point = tuple[float, ...]


def parse_point(at: str | Sequence[float]) -> Point:
    """Three numbers, or the text X,Y,Z, perhaps in the brackets that viewers copy with it."""
    parts = at.replace("\N{MINUS SIGN}", "-").strip().strip("()[]") if isinstance(at, str) else at
    try:
        point = tuple(map(float, parts.split(",") if isinstance(parts, str) else parts))
    except (TypeError, ValueError):
        point = ()
    if len(point) != 3 or not np.isfinite(point).all():
        raise DiffosegError(
            f"{at!r} is not a point.",
            "Give three numbers in millimetres, with decimal points, as in --at -12.5,40,-180.",
        )
    return point


def parse_points(at: Any) -> tuple[Point, ...]:
    """One point, or a list of them. Repeats count once."""
    try:
        return (parse_point(at),)
    except DiffosegError:
        if isinstance(at, str) or not np.iterable(at) or not all(map(np.iterable, at)):
            raise
    return tuple(dict.fromkeys(map(parse_point, at)))


def point_text(point: Sequence[float]) -> str:
    return ",".join(f"{round(value, 2) + 0:g}" for value in point)


def from_ras(point: Point) -> Point:
    return tuple((LPS_TO_RAS.diagonal()[:3] * point).tolist())


def index_in(scan: Case, point: Point, given_as: str = "--at") -> np.ndarray:
    """The fractional (slice, row, column) of a point, which must lie in the scan.

    Args:
        given_as: What stands before a corrected point in an error's fix.
    """
    geometry, shape = scan.geometry, np.array(scan.volume_shape)
    if not geometry.physical:
        raise DiffosegError(
            "has no position or pixel size in millimetres, so a point cannot be placed in it.",
            "Give the scan as DICOM or NIfTI. For a centred crop, use `predict` without --at.",
            scan.path,
        )

    def inside(candidate: Point) -> bool:
        return bool((np.abs(geometry.index_at(candidate) + 0.5 - shape / 2) <= shape / 2).all())

    if inside(point):
        return np.clip(geometry.index_at(point), 0, shape - 1)
    corners = np.array(list(product(*[(-0.5, size - 0.5) for size in shape], [1])))
    extent = ", ".join(
        f"{name} {values.min():.1f} to {values.max():.1f}"
        for name, values in zip("xyz", geometry.affine[:3] @ corners.T, strict=True)
    )
    fix = "Give millimetres, not voxel numbers, in LPS: x grows leftwards, y backwards, z upwards."
    if inside(from_ras(point)):
        fix = (
            "It would be inside if it is RAS, as 3D Slicer and NIfTI viewers show points. "
            f"If so, give it as LPS: {given_as} {point_text(from_ras(point))}"
        )
    raise DiffosegError(
        f"the point {point_text(point)} lies outside the scan, which spans {extent} mm.",
        fix,
        scan.path,
    )
