"""The reviewer: the scorer, and the limit above which it flags an outline."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from diffoseg.bands import conformal_limit
from diffoseg.bundle.record import OutlineCalibration
from diffoseg.io.regions import Region
from diffoseg.panel import PanelSamples
from diffoseg.reviewing.reference import Reference
from diffoseg.reviewing.scorer import Examples, Loss, Scorer, anchored_margin_loss
from diffoseg.reviewing.spoiling import ERRORS

LEVEL = 0.9
_FOLDS = 5
_LEAST_LIMIT = 0.05
# What a difference from all that the panel draws scores at least.
_FAR = 3.0
# Outlining nothing where all the panel does, or the reverse, is worse than any misplaced border.
_WORST = 100.0


@dataclass(frozen=True)
class Reading:
    """A real outline that is not empty. With no `examples`, it is flagged without the scorer."""

    patient: str
    structure: str
    examples: Sequence[Examples]


def fitted_reviewer(
    readings: Sequence[Reading], seed: int, loss: Loss = anchored_margin_loss
) -> dict[str, Any]:
    """Its part of an `OutlineCalibration`, but with `folds` by the patients' ids in clear.

    A limit comes from scorers that never met the patient whom they score.
    """
    patients = list(dict.fromkeys(reading.patient for reading in readings))
    folds = {patient: number % _FOLDS for number, patient in enumerate(patients)}

    def fitted(without: int | None) -> Scorer | None:
        own = [e for r in readings if folds[r.patient] != without for e in r.examples]
        return Scorer.fitted(own, seed, loss) if own else None

    scorers, limits = [fitted(fold) for fold in range(_FOLDS)], dict[str, float]()
    for structure in dict.fromkeys(reading.structure for reading in readings):
        own = [reading for reading in readings if reading.structure == structure]
        scores = [
            float(scorer.scores(reading.examples[0].features[0]).sum())
            if (scorer := scorers[folds[reading.patient]]) and reading.examples
            else math.inf
            for reading in own
        ]
        limit = conformal_limit(scores, [reading.patient for reading in own], LEVEL)
        limits |= {} if math.isinf(limit) else {structure: round(max(limit, _LEAST_LIMIT), 4)}
    final, *others = (
        base64.b64encode(each.packed() if each else b"").decode()
        for each in (fitted(None), *scorers)
    )
    return {"scorer": final, "without_fold": tuple(others), "folds": folds, "limits": limits}


class Reviewer:
    """For a case with these digests. A scorer would pass any outline that it has learnt from."""

    def __init__(self, calibration: OutlineCalibration, digests: Sequence[str | None] = ()) -> None:
        self._limits, scorers = calibration.limits, dict(enumerate(calibration.without_fold))
        fold = next((calibration.folds[key] for key in digests if key in calibration.folds), None)
        packed = calibration.scorer if fold is None else scorers.get(fold, "")
        self._scorer = Scorer.unpacked(base64.b64decode(packed))

    def sub_scores(self, panel: PanelSamples, outline: Region, structure: str) -> dict[str, float]:
        """An outline is flagged if their sum is above 1."""
        scores = dict.fromkeys(ERRORS, 0.0)
        if not outline.size:
            # Above 1, under a tenth of the panel would leave it empty.
            agreeing = (panel.count - len(panel.regions)) / panel.count
            return scores | {"missed_part": ((1 - LEVEL) / agreeing) ** 2 if agreeing else _WORST}
        if not panel.regions:
            return scores | {"extra_part": _WORST}
        reference = Reference(panel)
        if (mask := reference.on_grid(outline)).any():
            found = self._scorer.scores(reference.features(mask)) / self._limits[structure]
            found *= _WORST / max(found.sum(), _WORST)
            scores = dict(zip(ERRORS, found.tolist(), strict=True))
        else:
            scores["missed_part"] = _FAR
        if not reference.holds(outline):
            scores["extra_part"] = max(scores["extra_part"], _FAR)
        return scores
