"""What a set of samples says as a whole: consensus, probability, uncertainty and sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import entr

from diffoseg.data.geometry import Geometry
from diffoseg.metrics.fusion import votes_for


class Votes:
    """How many of the (N, *S) samples hold each class. Each map is made only when asked for."""

    def __init__(self, samples: np.ndarray, num_classes: int) -> None:
        self._votes = [votes_for(samples, label) for label in range(num_classes)]
        self._shares = np.arange(len(samples) + 1) / len(samples)

    def consensus(self) -> np.ndarray:
        """The most frequent class. A tie goes to the higher one."""
        best, most = np.zeros(self._votes[0].shape, np.uint8), self._votes[0]
        for label, votes in enumerate(self._votes[1:], start=1):
            best[votes >= most] = label
            most = np.maximum(most, votes)
        return best

    def probability(self) -> np.ndarray:
        """The foreground's frequency (*S) for two classes, else every class's (K, *S)."""
        votes = self._votes[1] if len(self._votes) == 2 else np.stack(self._votes)
        return self._shares.astype(np.float32)[votes]

    def uncertainty(self) -> np.ndarray:
        """-sum_k p_k log p_k, in nats."""
        terms = entr(self._shares).astype(np.float32)
        total = terms[self._votes[0]]
        for votes in self._votes[1:]:
            total += terms[votes]
        return total


def size_unit(geometry: Geometry) -> str:
    dims = len(geometry.spacing)
    return f"mm^{dims}" if geometry.physical else {2: "pixels", 3: "voxels"}[dims]


def size_of(mask: np.ndarray, index: int, geometry: Geometry) -> float:
    return round(float(np.count_nonzero(mask == index) * np.prod(geometry.spacing)), 3)


def spread(sizes: Sequence[float]) -> dict[str, Any]:
    return {
        "mean": round(float(np.mean(sizes)), 3),
        "std": round(float(np.std(sizes, ddof=1)), 3) if len(sizes) > 1 else None,
        "min": min(sizes),
        "median": round(float(np.median(sizes)), 3),
        "max": max(sizes),
        "samples": list(sizes),
    }
