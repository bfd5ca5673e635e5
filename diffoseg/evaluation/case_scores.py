"""Every score of one case."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from diffoseg.evaluation.measures import INDEPENDENT, SAMPLE_COUNTS
from diffoseg.evaluation.score_table import CaseScores, Key
from diffoseg.metrics.calibration import QUBIQ_THRESHOLDS, Votes, volume_crps
from diffoseg.metrics.distance import count_pieces, surface_scores
from diffoseg.metrics.overlap import Energy, Overlap, dice_match, dice_max, matched_iou
from diffoseg.metrics.packing import PackedMasks, align, join, majority


@dataclass(frozen=True)
class Prediction:
    """A model's answer for one case: its samples, its one best mask, and a mask for each prompt."""

    samples: PackedMasks
    unprompted: PackedMasks
    prompted: Mapping[str, PackedMasks]


@dataclass(frozen=True)
class ScoringOptions:
    labels: Sequence[int]
    convention: str
    tolerance: float
    sampling: str = INDEPENDENT


def measure_case(
    prediction: Prediction,
    raters: Mapping[str, PackedMasks],
    spacing: Sequence[float],
    scoring: ScoringOptions,
) -> CaseScores:
    """Score `prediction`, and the reference rows, against the raters who read the case."""
    case = _Case(prediction, raters, spacing, scoring)
    case.score_samples()
    case.score_prompts()
    case.score_references()
    return case.record


class _Case:
    """Single masks are named by their place in `singles`, where the raters come first."""

    def __init__(
        self,
        prediction: Prediction,
        raters: Mapping[str, PackedMasks],
        spacing: Sequence[float],
        scoring: ScoringOptions,
    ) -> None:
        self.record = CaseScores(scoring.labels)
        self.scoring, self.spacing = scoring, spacing
        panel = join(list(raters.values()))
        nothing = PackedMasks(panel.bits[:, :1, :0], panel.words[:0], panel.shape)
        singles = [panel, majority(panel), nothing, prediction.unprompted]
        self.samples, self.singles = align(
            [prediction.samples, join([*singles, *prediction.prompted.values()])]
        )
        self.raters = {name: index for index, name in enumerate(raters)}
        self.majority, self.nothing, self.unprompted = range(len(raters), len(raters) + 3)
        self.prompts = {n: i for i, n in enumerate(prediction.prompted, self.unprompted + 1)}
        self.everyone = list(self.raters.values())
        self.panel = self.singles[: len(raters)]
        self.own = [(i, self.raters[n]) for n, i in self.prompts.items() if n in self.raters]

        # (F, singles, raters) tables.
        dice = Overlap.of(self.singles, self.panel).dice()
        marked = self.singles.volumes() > 0
        rater_marked = marked[:, None, : len(raters)]
        pairs = [(i, j) for i in range(self.unprompted + 1) for j in self.everyone if i != j]
        surfaces = surface_scores(self.singles, pairs + self.own, spacing, scoring.tolerance)
        self.surfaces = dict(zip(("surface_dice", "hd95"), surfaces, strict=True))
        self.tables = {
            "dice": dice,
            "dice_nonempty": np.where(rater_marked, dice, np.nan),
            "presence": marked[:, :, None] == rater_marked,
        }

    def score_samples(self) -> None:
        samples, panel, put = self.samples, self.panel, self.record.put
        energy, votes = self._put_set(("metrics",), samples, panel)
        self._put_pieces(("metrics",), count_pieces(samples))
        if self.scoring.sampling == INDEPENDENT:
            self._put_independent(energy, votes)
        for name, term in zip(("cross", "samples", "raters"), energy.terms(), strict=True):
            put(("metrics", f"ged_{name}"), term)
        put(("metrics", "soft_dice_qubiq"), votes.soft_dice(QUBIQ_THRESHOLDS))
        dice = Overlap.of(samples, panel).dice()
        for name, pick in (("dice_max", dice_max), ("dice_match", dice_match)):
            put(("metrics", name), np.array([pick(d) for d in dice]), pick(dice.mean(0)))
        put(("metrics", "uncertainty_correlation"), votes.uncertainty_correlation())
        for number, (pixels, predicted, observed) in enumerate(votes.reliability().T):
            self.record.put_ratio(("reliability", str(number), "predicted"), predicted, pixels)
            self.record.put_ratio(("reliability", str(number), "observed"), observed, pixels)
        self._put_pairs(("metrics",), [(self.unprompted, rater) for rater in self.everyone])

    def score_prompts(self) -> None:
        if self.own:
            self._put_pairs(("metrics",), self.own, prefix="rater_")
        rows: dict[Key, int] = {("prompts", name): mask for name, mask in self.prompts.items()}
        rows |= {("unprompted",): self.unprompted, ("nothing",): self.nothing}
        for measure, table in self.tables.items():
            for row, mask in rows.items():
                for name, rater in self.raters.items():
                    self.record.put(("cross_rater", measure, *row, name), table[:, mask, rater])

    def score_references(self) -> None:
        rows: dict[Key, tuple[int, list[int]]] = {
            ("majority",): (self.majority, self.everyone),
            ("nothing",): (self.nothing, self.everyone),
        }
        for name, rater in self.raters.items():
            if others := [other for other in self.everyone if other != rater]:
                rows["raters", name] = (rater, others)
        pieces = count_pieces(self.singles[: self.unprompted])
        for row, (mask, panel) in rows.items():
            key = ("references", *row)
            self._put_set(key, self.singles[[mask]], self.singles[panel])
            self._put_pieces(key, pieces[:, [mask]])
            self._put_pairs(key, [(mask, rater) for rater in panel])

    def _put_independent(self, energy: Energy, votes: Votes) -> None:
        """These take any few of the samples for a fair draw, which an even spread's are not."""
        samples, put = self.samples, self.record.put
        put(("metrics", "ged_unbiased"), energy.unbiased_ged())
        for count in (count for count in SAMPLE_COUNTS if count <= len(samples)):
            fewer = votes if count == len(samples) else Votes.of(samples[:count], self.panel)
            put(("metrics", f"ged_{count}"), energy.first(count).ged())
            put(("metrics", f"soft_dice_{count}"), fewer.soft_dice())

    def _put_set(self, key: Key, masks: PackedMasks, panel: PackedMasks) -> tuple[Energy, Votes]:
        energy, votes = Energy.of(masks, panel, self.scoring.convention), Votes.of(masks, panel)
        iou, put = 1 - energy.cross, self.record.put
        put((*key, "ged"), energy.ged())
        put((*key, "soft_dice"), votes.soft_dice())
        overall = matched_iou(iou.mean(0)) if len(iou) > 1 else None
        put((*key, "hm_iou"), np.array([matched_iou(one) for one in iou]), overall)
        put((*key, "brier"), votes.brier())
        crps = volume_crps(masks.volumes(), panel.volumes()) * math.prod(self.spacing)
        put((*key, "volume_crps"), crps)
        return energy, votes

    def _put_pieces(self, key: Key, pieces: np.ndarray) -> None:
        self.record.put_ratio((*key, "pieces"), pieces.sum(1), (pieces > 0).sum(1))

    def _put_pairs(self, key: Key, pairs: list[tuple[int, int]], prefix: str = "") -> None:
        masks, raters = np.transpose(pairs)
        for name, table in (self.tables | self.surfaces).items():
            self.record.put((*key, prefix + name), table[:, masks, raters])
