"""Reading attributes off a case without the generator: plain measurements, and kernel ridge.

Nothing here takes part in training, so a generator cannot have learnt to please it.
"""

import zlib
from collections.abc import Sequence

import numpy as np
from scipy import linalg, ndimage
from scipy.spatial.distance import cdist

from diffoseg.counterfactuals.variables import Variable
from diffoseg.counterfactuals.window import size_of
from diffoseg.data.case import Case
from diffoseg.io.regions import Region, common_box

_RING, _FOLDS, _MOST_CASES = 3, 4, 500
_RIDGES, _BENDS, _NEARLY = (1e-3, 1e-2, 0.1, 1), (0, 1), 1.25
_OF_SHAPE, _OF_A_CHANNEL = 9, 8


def measurements(case: Case) -> np.ndarray:
    """The size first, then shape and agreement, then each channel's intensities."""
    regions = [Region.of(mask) for mask in case.merged().masks.values()]
    marked = [region for region in regions if region.inside.size]
    if not marked:
        return np.zeros(_OF_SHAPE + _OF_A_CHANNEL * len(case.image))
    lesion = common_box(marked, case.image.ndim - 1)
    box = tuple(
        slice(max(side.start - _RING, 0), min(side.stop + _RING, length))
        for side, length in zip(lesion, case.image.shape[1:], strict=True)
    )
    votes = np.mean([region.within(box) for region in marked], axis=0)
    mask = votes >= min(0.5, votes.max())
    edge = ndimage.binary_dilation(mask) & ~ndimage.binary_erosion(mask)
    ring = (ndimage.binary_dilation(mask, iterations=_RING) & ~mask) | edge * mask.all()
    rows, columns = (each - each.mean() for each in np.nonzero(mask)[-2:])
    moments = np.array([rows @ rows - columns @ columns, 2 * rows @ columns])
    moments = moments / (rows @ rows + columns @ columns + 1)
    found = [size_of(case), np.log(mask.sum()), mask.sum() / max(edge.sum(), 1)]
    found += [edge.sum() ** 2 / mask.sum(), *moments, np.hypot(*moments)]
    found += [len(marked) / len(regions), votes[votes > 0].mean()]
    for channel in case.image:
        own = channel[box].astype(float)
        slopes = ndimage.morphological_gradient(own, 3)[edge | ring * ~edge.any()]
        whole = channel.ravel()[:: channel.size // 2**14 | 1].astype(float)
        found += [own[mask].mean(), np.quantile(own[mask], 0.9), own[mask].std(), slopes.mean()]
        found += [
            own[ring].mean(),
            own[ring].std(),
            np.median(whole),
            np.abs(np.diff(whole)).mean(),
        ]
    return np.array(found)


class Probe:
    """Predicts one variable from `measurements`, having seen real cases whose value is known.

    Attributes:
        patients, weights, errors: Of those cases, each predicted without its patient.

    Args:
        shares: What each case weighs. Else one attribute is read off another that it goes with.
    """

    def __init__(
        self,
        variable: Variable,
        measured: np.ndarray,
        values: np.ndarray,
        patients: Sequence[str],
        shares: np.ndarray,
    ) -> None:
        rows = np.flatnonzero(~np.isnan(values))
        if len(rows) > _MOST_CASES:  # Half of the weighing is then done by choosing.
            shares = np.sqrt(shares)
            chances = shares[rows] / shares[rows].sum()
            rows = np.random.default_rng(0).choice(rows, _MOST_CASES, replace=False, p=chances)
        self.weights = shares[rows]
        doubt = np.median(shares[rows]) / shares[rows]
        self._variable, self.patients = variable, [patients[row] for row in rows.tolist()]
        self._mean, self._scale = measured[rows].mean(0), measured[rows].std(0)
        self._scale[self._scale < 1e-12] = np.inf
        self._seen, targets = self._standard(measured[rows]), variable.encoded(values[rows])
        order = sorted(set(self.patients), key=lambda name: zlib.crc32(ascii(name).encode()))
        folds = np.array(
            [*map({name: n % _FOLDS for n, name in enumerate(order)}.get, self.patients)]
        )
        trials = []
        for bend, ridge in ((bend, ridge) for bend in _BENDS for ridge in _RIDGES):
            kernel, held_out = self._kernel(self._seen, bend), np.zeros_like(targets)
            for out in (folds == fold for fold in set(folds) if (folds != fold).any()):
                weights = _solved(kernel[~out][:, ~out], targets[~out], ridge * doubt[~out])
                held_out[out] = kernel[out][:, ~out] @ weights
            trials.append(((np.abs(held_out - targets).T / doubt).sum(), bend, ridge, held_out))
        # The last bit of accuracy comes from traces that a made case need not have.
        enough = _NEARLY * min(error for error, *_ in trials)
        good = (trial[1:] for trial in trials if trial[0] <= enough)
        self._bend, ridge, held_out = max(good, key=lambda trial: (trial[1], -trial[0]))
        self._weights = _solved(self._kernel(self._seen, self._bend), targets, ridge * doubt)
        found = measured[rows, 0] if variable.measured else self._decoded(held_out)
        self.errors = self.error(found, values[rows])

    def __call__(self, measured: np.ndarray) -> np.ndarray:
        if self._variable.measured:
            return measured[:, 0]
        return self._decoded(self._kernel(self._standard(measured), self._bend) @ self._weights)

    def error(self, found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """In the variable's own units, or 1 for a wrong category."""
        return (
            (found != wanted).astype(float) if self._variable.categories else np.abs(found - wanted)
        )

    def _standard(self, measured: np.ndarray) -> np.ndarray:
        return ((measured - self._mean) / self._scale).clip(-6, 6) / np.sqrt(len(self._mean))

    def _kernel(self, points: np.ndarray, bend: float) -> np.ndarray:
        return 1 + points @ self._seen.T + bend * np.exp(-cdist(points, self._seen, "sqeuclidean"))

    def _decoded(self, outputs: np.ndarray) -> np.ndarray:
        own = self._variable
        return outputs.argmax(1) if own.categories else own.mean + own.deviation * outputs[:, 0]


def _solved(kernel: np.ndarray, targets: np.ndarray, ridges: np.ndarray) -> np.ndarray:
    return linalg.cho_solve(linalg.cho_factor(kernel + np.diag(ridges)), targets)
