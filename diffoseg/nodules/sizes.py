"""A lesion's diameter, and its sizes in words."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist

from diffoseg.io.geometry import Geometry
from diffoseg.nodules.points import point_text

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


def in_words(lesion: dict[str, Any], measure: str = "volume", unit: str = "mm^3") -> str:
    """A measurement's summary as one line."""
    if lesion["volume"] is None:
        return "Nothing was found."
    kind = "calibrated" if lesion["calibrated"] else "not calibrated"
    return (
        f"A reader outlines it with probability {lesion['probability']:.2f}. If so: {measure} "
        f"{lesion['volume']:,.1f} {unit} ({lesion['level']:.0%} range {lesion['volume_low']:,.1f} "
        f"to {lesion['volume_high']:,.1f}, {kind}), diameter {lesion['diameter']:.1f} mm."
    )


def headline(folder: Path) -> str:
    """What `predict --at` found, from the summary in a case's folder."""
    summary = json.loads((folder / "summary.json").read_bytes())
    point, total = point_text(summary["settings"]["at"]), summary["settings"]["samples"]
    if summary["lesion"]["volume"] is None:
        return f"Nothing was found at {point}: every sample is empty."
    unit = summary["unit"]
    lines = [f"At {point}: {in_words(summary['lesion'], summary['measure'], unit)}"]
    for label, sizes in summary["classes"].items():
        name = "it" if len(summary["classes"]) == 1 else f"class {label}"
        masks = {"consensus": sizes["consensus"], **sizes["raters"]}
        shown = (
            f"{who} {f'{size:,.1f} {unit}' if size else 'empty'}" for who, size in masks.items()
        )
        marked = np.count_nonzero(sizes["samples"])
        lines.append(f"{marked} of {total} model-made samples outline {name}: {'; '.join(shown)}.")
    return "\n".join(lines)
