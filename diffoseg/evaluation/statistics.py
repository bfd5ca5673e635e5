"""95% intervals from a bootstrap over patients.

A patient's slices rise and fall together, so resampling slices would claim too much certainty.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import special

from diffoseg.evaluation.measures import Estimate
from diffoseg.metrics.packing import ratio

RESAMPLES = 2000
# A two-sided sign test cannot reach 5% with fewer, so no verdict is drawn from fewer.
FEWEST_FOR_VERDICT = 6
_RESAMPLES_AT_ONCE = 100
_ROUNDING = 1e-9
_FEW = 10


class Bootstrap:
    """mean = sum(totals) / sum(counts) for each column, again on each resample of the patients.

    All columns share the resamples, so differences between them are paired.

    Args:
        patients: The patient of each of the n cases.
        totals: (n, columns) sums of the values in each case.
        counts: (n, columns) how many values each sum holds. 0 where a measure is undefined.
    """

    def __init__(self, patients: Sequence[str], totals: np.ndarray, counts: np.ndarray) -> None:
        names, owner = np.unique(np.asarray(patients), return_inverse=True)
        sums = np.zeros((2, len(names), totals.shape[1]))
        np.add.at(sums[0], owner, totals)
        np.add.at(sums[1], owner, counts)
        self.patients = (sums[1] > 0).sum(0)
        self.means = ratio(*sums.sum(1), empty=np.nan)
        blocks = [ratio(*(drawn @ sums), empty=np.nan) for drawn in resamples(len(names))]
        self.resampled = np.concatenate(blocks)

    def estimate(self, column: int) -> Estimate:
        return interval(self.means[column], self.resampled[:, column], self.patients[column])

    def counted(self, column: int) -> Estimate:
        """With the number of patients that it is of."""
        return self.estimate(column) | {"patients": int(self.patients[column])}

    def difference(self, column: int, baseline: int, *, among: int = 1) -> Estimate:
        """`column` minus `baseline`, and whether zero lies outside its interval.

        Args:
            among: How many pairs this one was picked from. The interval widens for that choice.
        """
        patients = min(self.patients[column], self.patients[baseline])
        estimate = interval(
            self.means[column] - self.means[baseline],
            self.resampled[:, column] - self.resampled[:, baseline],
            patients,
            tail=0.025 / among,
        )
        return with_verdict(estimate, patients)


def with_verdict(difference: Estimate, patients: int) -> Estimate:
    """With "detectable": enough patients define it, and zero lies outside its interval."""
    low, high = difference["low"], difference["high"]
    is_detectable = patients >= FEWEST_FOR_VERDICT and (low > _ROUNDING or high < -_ROUNDING)
    return {**difference, "detectable": bool(is_detectable)}


def resamples(patients: int) -> Iterator[np.ndarray]:
    """(resamples, patients) blocks of how often each patient is drawn."""
    random, chances = np.random.default_rng(0), np.full(patients, 1 / patients)
    for _ in range(RESAMPLES // _RESAMPLES_AT_ONCE):
        yield random.multinomial(patients, chances, _RESAMPLES_AT_ONCE)


def interval(mean: float, resampled: np.ndarray, patients: int, tail: float = 0.025) -> Estimate:
    if patients < 2:
        return {"mean": float(mean), "low": None, "high": None}
    # Plain percentiles are too narrow for few patients. Expand them to match Student's t.
    reach = np.sqrt(patients / (patients - 1)) * special.stdtrit(patients - 1, tail)
    share = special.ndtr(reach)
    low, high = np.quantile(resampled[~np.isnan(resampled)], (share, 1 - share))
    return {"mean": float(mean), "low": float(min(low, mean)), "high": float(max(high, mean))}


def few_patients(count: int) -> list[str]:
    """The warning, if any, about intervals over so many patients."""
    if count == 1:
        return ["All cases are of one patient, so there are no intervals."]
    return [f"With only {count} patients, the intervals may be too narrow."] * (count < _FEW)
