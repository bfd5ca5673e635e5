"""The training cases in their windows, and batches of them."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from scipy.spatial import KDTree

from diffoseg.counterfactuals.network import TURNS, Batch
from diffoseg.counterfactuals.window import View, Window, size_of
from diffoseg.data.case import CaseFiles
from diffoseg.utils.console import progress

# With more cases, the network cannot learn them by heart.
_MOST_CASES_TURNED = 2000
_NEIGHBOURHOOD, _MOST_NEIGHBOURS = 0.7, 2000
_MOST_WEIGHT = 10


def _arrays(view: View) -> tuple[np.ndarray, ...]:
    """Those of a `Batch`, but for the turn."""
    maps = (view.image, view.inward(view.consensus), view.inside)
    return *maps, view.drawn, view.marked, view.deviations()


def as_batch(arrays: Sequence[np.ndarray], turns: np.ndarray, device: torch.device) -> Batch:
    parts = [*arrays, np.eye(TURNS)[turns]]
    return Batch(*(torch.from_numpy(each.astype(np.float32)).to(device) for each in parts))


def batch_of(view: View, device: torch.device) -> Batch:
    return as_batch([each[None] for each in _arrays(view)], np.zeros(1, int), device)


class Examples:
    """They lie in a file with no name in `folder`, so that a kill leaves no images there.

    Attributes:
        sizes: Each case's, as `size_of` measures it.
    """

    def __init__(self, entries: Sequence[CaseFiles], window: Window, folder: Path) -> None:
        self.sizes = np.zeros(len(entries))
        for index, entry in enumerate(progress(entries, "Preparing cases")):
            arrays = _arrays(view := View(window, entry.load()))
            if not index:
                row = np.dtype([("", np.float16, each.shape) for each in arrays])
                with tempfile.TemporaryFile(dir=folder) as file:
                    self._rows = np.memmap(file, row, "w+", shape=len(entries))
            self._rows[index], self.sizes[index] = arrays, size_of(view.case)

    def batch(
        self, cases: np.ndarray, device: torch.device, rng: np.random.Generator | None = None
    ) -> Batch:
        """With `rng`, flipped and turned. The network is told how, so no attribute is spoilt."""
        rows, turns = self._rows[cases], np.zeros(len(cases), int)
        arrays = [rows[name] for name in rows.dtype.names or ()]
        if rng is not None and len(self._rows) <= _MOST_CASES_TURNED:
            turns = rng.integers(TURNS, size=len(cases))
            for maps in arrays[:3]:
                for own, turn in zip(maps, turns.tolist(), strict=True):
                    own[:] = np.rot90(own[..., ::-1] if turn > 3 else own, turn, (-2, -1)).copy()
        return as_batch(arrays, turns, device)


def shares_by_rarity(attributes: np.ndarray) -> np.ndarray:
    """How often to draw each case, by its encoded attributes.

    Rare ones are what the generator will be asked for. Weights that depend on the attributes alone
    change nothing that is learnt given them.
    """
    some = attributes[:: -(-len(attributes) // _MOST_NEIGHBOURS)]
    near = KDTree(some).query_ball_point(attributes, _NEIGHBOURHOOD, return_length=True)
    weights = np.maximum(near, 1) ** -0.5
    weights = weights.clip(None, _MOST_WEIGHT * weights.min())
    return weights / weights.sum()
