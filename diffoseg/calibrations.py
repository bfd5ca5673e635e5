"""What a model is calibrated for. It states no level that is not here."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from diffoseg.bands import LEVELS, level_index, patients_needed
from diffoseg.bundle.record import OutlineCalibration
from diffoseg.utils.errors import DiffosegError


@dataclass(frozen=True)
class OutlineCalibrations:
    """Of the model at `path`, by the kind of image."""

    by_kind: Mapping[str, OutlineCalibration]
    path: Path

    def of(self, kind: str | None) -> OutlineCalibration:
        """For one kind of image, or for any."""
        known = self.by_kind
        if known and (kind is None or kind in known):
            return known[kind or next(iter(known))]
        cause = "this model is not calibrated, so it has no level to state."
        if known:
            cause = f"this model is calibrated for {' and '.join(known)}, and not for {kind}."
        fix = "Run `diffoseg calibrate MODEL DATA --out RUN` on such images, and use that run."
        if f"{kind} at a point" in known:
            fix = "Give the lesion's place in a scan, with `predict --at`."
        raise DiffosegError(cause, fix, self.path)

    def band_width(self, kind: str, structure: str, coverage: float) -> float:
        index, calibration = level_index(coverage), self.of(kind)
        if index < len(widths := calibration.widths.get(structure, ())):
            return widths[index]
        name = structure or "all structures together"
        reached = f"bands of up to {LEVELS[len(widths) - 1]:.0%}" if widths else "no bands"
        raise DiffosegError(
            f"this model has {reached} for {name}, from {calibration.patients} patients.",
            f"For {LEVELS[index]:.0%}, calibrate it on {patients_needed(LEVELS[index])} or more "
            "that have that structure. Each outline that the model misses takes more.",
            self.path,
        )
