"""A lesion's diameter, and its sizes in words."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist

from diffoseg.data.geometry import Geometry
from diffoseg.inference.point_prompts.points import point_text

_EDGE_MIDPOINTS = np.array([(-0.5, 0), (0.5, 0), (0, -0.5), (0, 0.5)])


def longest_diameter(mask: np.ndarray, geometry: Geometry) -> float:
    """Millimetres across the (slice, row, column) mask's longest chord in any axial plane.

    The axial planes are those of the grid that lie nearest to it, or the only one of a 2-D image.
    """
    steps = geometry.affine[:3, :3]
    axis = int(np.abs(steps[2] / np.linalg.norm(steps, axis=0)).argmax())
    axis = axis if len(geometry.spacing) == 3 else 0
    pixel = np.delete(np.linalg.norm(steps, axis=0), axis)
    longest = 0.0
    for plane in np.moveaxis(mask, axis, 0):
        if plane.any():
            outline = (np.argwhere(plane)[:, None] + _EDGE_MIDPOINTS).reshape(-1, 2) * pixel
            longest = max(longest, pdist(outline[ConvexHull(outline).vertices]).max())
    return round(float(longest), 3)


def headline(folder: Path) -> str:
    """What `predict --at` found, from the summary in a case's folder."""
    summary = json.loads((folder / "summary.json").read_bytes())
    point, total = point_text(summary["settings"]["at"]), summary["settings"]["samples"]
    lines = []
    for label, sizes in summary["classes"].items():
        if marked := np.count_nonzero(sizes["samples"]):
            name = "a lesion" if len(summary["classes"]) == 1 else f"class {label}"
            lines += [
                f"{marked} of {total} model-made samples outline {name} at {point}.",
                _line(summary["measure"].capitalize(), sizes, summary["unit"], ",.0f"),
                _line("Diameter", sizes["diameter"], "mm", ".1f"),
            ]
    return "\n".join(lines) or f"Nothing was found at {point}: every sample is empty."


def _line(name: str, sizes: dict[str, Any], unit: str, style: str) -> str:
    def shown(size: float) -> str:
        return f"{size:{style}} {unit}" if size else "empty"

    marked = [size for size in sizes["samples"] if size]
    parts = [
        f"consensus {shown(sizes['consensus'])}",
        f"outlines from {min(marked):{style}} to {shown(max(marked))}",
        *(f"{rater} {shown(size)}" for rater, size in sizes["raters"].items()),
    ]
    return f"{name}: {'; '.join(parts)}"
