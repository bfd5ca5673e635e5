"""A study's own figures. They hold no names, so the blinded report shows the same ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from diffoseg.agreement.direction import DIRECTIONS, Spread
from diffoseg.agreement.dose.study import CANDIDATE, CONSENSUS, OBSERVER, SAMPLE, Curves
from diffoseg.io.geometry import Geometry
from diffoseg.report.colours import PALETTE
from diffoseg.report.pages import embedded
from diffoseg.report.pictures import as_file

# For each side that it is seen from: what is at the picture's top, and at its right.
_VIEWS = {
    "anterior": ("superior", "left"),
    "posterior": ("superior", "right"),
    "left": ("superior", "posterior"),
    "right": ("superior", "anterior"),
    "superior": ("anterior", "right"),
    "inferior": ("anterior", "left"),
}
_WIDTH_INCHES, _DPI = 7.5, 130


def spread_figure(spread: Spread, geometry: Geometry) -> str:
    """The consensus's surface from each side, coloured by the local spread."""
    return embedded(as_file(lambda: _views(spread, geometry), format="png", dpi=_DPI))


def _views(spread: Spread, geometry: Geometry) -> Figure:
    """On one pair of axes, which draws far faster than axes for each. A view is 1 wide."""
    points, steps = geometry.in_space(spread.places), geometry.affine[:3, :3]
    side = 1.05 * np.ptp(points, axis=0).max() + 2 * np.abs(steps).max()
    top = max(float(spread.values.max()), 1)
    figure = Figure(figsize=(_WIDTH_INCHES, _WIDTH_INCHES * 1.35 / 6.6))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    style: dict[str, Any] = {"vmin": 0, "vmax": top, "cmap": "viridis", "origin": "lower"}
    for number, (seen_from, (up, across)) in enumerate(_VIEWS.items()):
        plane, middle = np.array([DIRECTIONS[up], DIRECTIONS[across]]), number + 0.5
        # As wide as a voxel is from this side, so that the surface has no holes.
        pixel, flat = np.abs(plane @ steps).sum(1), points @ plane.T
        flat = np.rint((flat - flat.min(0)) / pixel).astype(int)
        order = np.argsort(points @ DIRECTIONS[seen_from], kind="stable")
        seen = np.full(flat.max(0) + 1, np.nan)
        seen[*flat[order].T] = spread.values[order]
        tall, wide = seen.shape * pixel / side / 2
        box = (middle - wide, middle + wide, -tall, tall)
        axes.imshow(seen, extent=box, interpolation="nearest", **style)
        axes.text(middle, 0.55, f"From {seen_from}", size=8, ha="center")
        axes.text(middle, -0.6, f"↑ {up}  → {across}", size=5.5, ha="center", color="#59616e")
    axes.imshow(np.linspace(0, top, 64)[:, None], extent=(6.05, 6.12, -0.45, 0.45), **style)
    for height, value in ((-0.45, 0), (0.45, top)):
        axes.text(6.15, height, f"{value:.1f} mm", size=7, va="center")
    axes.set(xlim=(0, 6.6), ylim=(-0.65, 0.7))
    return figure


def histograms(cases: Sequence[Curves]) -> str:
    """Side by side."""
    return embedded(as_file(lambda: _histograms(cases), format="png", dpi=_DPI))


def _histograms(cases: Sequence[Curves]) -> Figure:
    figure, keys = Figure(figsize=(_WIDTH_INCHES, 2.5)), {}
    figure.subplots_adjust(0.07, 0.18, 0.99, 0.87, 0.08)
    row = figure.subplots(1, len(cases), sharey=True, squeeze=False)[0]
    bands = ((SAMPLE, "Model's samples", PALETTE[2]), (OBSERVER, "Observers", PALETTE[0]))
    lines = ((CONSENSUS, "Consensus", "black", "-"), (CANDIDATE, "Candidate", PALETTE[5], "--"))
    for axes, case in zip(row, cases, strict=True):
        for role, label, colour in (band for band in bands if band[0] in case.by_role):
            own = case.by_role[role]
            band = axes.fill_between(case.doses, own.min(0), own.max(0), fc=colour, alpha=0.4)
            keys[label] = band
        axes.plot(case.doses, case.by_role[OBSERVER].T, color=PALETTE[6], lw=0.6)
        for role, label, colour, dashes in (line for line in lines if line[0] in case.by_role):
            (keys[label],) = axes.plot(case.doses, case.by_role[role][0], c=colour, ls=dashes, lw=1)
        reached = max(np.count_nonzero(each != 0, axis=1).max() for each in case.by_role.values())
        axes.set(xlim=(0, 1.05 * reached * case.doses[1]), ylim=(0, 102))
        axes.set_xlabel("Dose, Gy", size=8)
        axes.tick_params(labelsize=7)
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set_ylabel("Volume, %", size=8)
    figure.legend(keys.values(), keys, loc="upper center", ncols=4, frameon=False, fontsize=8)
    return figure
