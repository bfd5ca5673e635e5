"""The sizes of masks, and their spread over the samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffoseg.io.geometry import Geometry


def size_unit(geometry: Geometry) -> str:
    dims = len(geometry.spacing)
    return f"mm^{dims}" if geometry.physical else {2: "pixels", 3: "voxels"}[dims]


def size_of(mask: np.ndarray, geometry: Geometry) -> float:
    return round(float(np.count_nonzero(mask) * np.prod(geometry.spacing)), 3)


def spread(sizes: Sequence[float]) -> dict[str, Any]:
    return {
        "mean": round(float(np.mean(sizes)), 3),
        "std": round(float(np.std(sizes, ddof=1)), 3) if len(sizes) > 1 else None,
        "min": min(sizes),
        "median": round(float(np.median(sizes)), 3),
        "max": max(sizes),
        "samples": list(sizes),
    }
