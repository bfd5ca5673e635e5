"""The reviewer: the scorer, and the limit above which it flags an outline."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass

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
# What a part beyond the panel's surroundings scores at least.
_FAR = 3.0


@dataclass(frozen=True)
class Reading:
    """A real outline that is not empty. With no `examples`, it is flagged without the scorer."""

    patient: str
    structure: str
    examples: Sequence[Examples]


def fitted_reviewer(
    readings: Sequence[Reading], seed: int, loss: Loss = anchored_margin_loss
) -> tuple[str, dict[str, float]]:
    """The scorer as text, and a limit for each structure that can have one.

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
    final = fitted(None)
    return base64.b64encode(final.packed() if final else b"").decode(), limits


class Reviewer:
    def __init__(self, calibration: OutlineCalibration) -> None:
        self._limits = calibration.limits
        self._scorer = Scorer.unpacked(base64.b64decode(calibration.scorer))

    def sub_scores(self, panel: PanelSamples, outline: Region, structure: str) -> dict[str, float]:
        """An outline is flagged if their sum is above 1."""
        scores = dict.fromkeys(ERRORS, 0.0)
        if not (outline.size and panel.regions):
            # Above 1, under a tenth of the panel would agree on whether there is anything.
            agreeing = len(panel.regions) if outline.size else panel.count - len(panel.regions)
            surprise = math.log10(panel.count / max(agreeing, 0.5))
            return scores | {"extra_part" if outline.size else "missed_part": surprise}
        reference = Reference(panel)
        if (mask := reference.on_grid(outline)).any():
            found = self._scorer.scores(reference.features(mask)) / self._limits[structure]
            scores = dict(zip(ERRORS, found.tolist(), strict=True))
        else:
            scores["missed_part"] = _FAR
        if not reference.holds(outline):
            scores["extra_part"] = max(scores["extra_part"], _FAR)
        return scores
