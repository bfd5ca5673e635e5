"""Every score of one case."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from diffoseg.evaluation.measures import INDEPENDENT, MEASURES
from diffoseg.evaluation.table import CaseScores, Key
from diffoseg.evaluation.user_metrics import UserMetrics, user_scores
from diffoseg.metrics.components import count_pieces
from diffoseg.metrics.distance import diagonal, surface_scores
from diffoseg.metrics.fusion import majority, most_frequent
from diffoseg.metrics.mask_sets import MaskSets, Matched
from diffoseg.metrics.objects import object_scores
from diffoseg.metrics.overlap import Overlap
from diffoseg.metrics.packing import PackedMasks, align, join
from diffoseg.utils.names import identity


@dataclass(frozen=True)
class Prediction:
    """A model's answer for one case: its samples, and a mask for each prompt."""

    samples: PackedMasks
    prompted: Mapping[str, PackedMasks]

    @cached_property
    def unprompted(self) -> PackedMasks:
        """The samples' consensus. Taken from them, it is the same for a model and for its files."""
        return most_frequent(self.samples)

    def of_classes(self, chosen: np.ndarray) -> "Prediction":
        """As binary masks of the classes that the (K,) booleans choose."""

        def merged(masks: PackedMasks) -> PackedMasks:
            return replace(masks, bits=np.bitwise_or.reduce(masks.bits[chosen[1:]], keepdims=True))

        prompted = {name: merged(mask) for name, mask in self.prompted.items()}
        return Prediction(merged(self.samples), prompted)


@dataclass(frozen=True)
class ScoringOptions:
    labels: Sequence[int]
    convention: str
    tolerance: float
    sampling: str = INDEPENDENT
    user_metrics: UserMetrics = field(default_factory=dict)


def measure_case(
    prediction: Prediction,
    raters: Mapping[str, PackedMasks],
    spacing: Sequence[float],
    scoring: ScoringOptions,
    shape: Sequence[int],
) -> CaseScores:
    """Score `prediction`, and the reference rows, against the raters who read the case.

    Args:
        shape: The data's own, which is the same for every tool, though the masks may be larger.
    """
    case = _Case(prediction, raters, spacing, scoring, shape)
    case.score_samples()
    case.score_prompts()
    case.score_references()
    return case.scores


class _Case:
    """Single masks are named by their place in `singles`, where the raters come first."""

    def __init__(
        self,
        prediction: Prediction,
        raters: Mapping[str, PackedMasks],
        spacing: Sequence[float],
        scoring: ScoringOptions,
        shape: Sequence[int],
    ) -> None:
        self.scores = CaseScores(scoring.labels)
        self.scoring, self.spacing = scoring, spacing
        panel = join(list(raters.values()))
        self.widening = panel.pixels / math.prod(shape)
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
        spelt = {identity(name): index for name, index in self.raters.items()}
        prompts = {identity(name): index for name, index in self.prompts.items()}
        self.own = [(index, spelt[name]) for name, index in prompts.items() if name in spelt]

        # (F, singles, raters) tables.
        dice = Overlap.of(self.singles, self.panel).dice()
        marked = self.singles.volumes() > 0
        rater_marked = marked[:, None, : len(raters)]
        pairs = [(i, j) for i in range(self.unprompted + 1) for j in self.everyone if i != j]
        surfaces = surface_scores(self.singles, pairs + self.own, spacing, scoring.tolerance)
        surface_dice, hd95, hausdorff = surfaces[..., : len(raters)]
        own_marked = marked[:, :, None]
        # A failure gets the worst distance. Left out, it would improve the mean.
        failed, worst = own_marked != rater_marked, diagonal(shape, spacing)
        self.surfaces = {
            "surface_dice": surface_dice,
            "hd95": np.where(failed, worst, hd95),
            "hausdorff": np.where(failed, worst, hausdorff),
            "hd95_detected": np.where(own_marked & rater_marked, hd95, np.nan),
            "missed": np.where(rater_marked, ~own_marked, np.nan),
        }
        self.tables = {
            "dice": dice,
            "dice_nonempty": np.where(rater_marked, dice, np.nan),
            "presence": own_marked == rater_marked,
            **object_scores(self.singles, len(raters)),
        }

    def score_samples(self) -> None:
        sets = self._put_set(("metrics",), self.samples, self.panel)
        self._put_pieces(("metrics",), count_pieces(self.samples))
        for number, (pixels, predicted, observed) in enumerate(sets.votes.reliability().T):
            self.scores.put_ratio(("reliability", str(number), "predicted"), predicted, pixels)
            self.scores.put_ratio(("reliability", str(number), "observed"), observed, pixels)
        self._put_pairs(("metrics",), [(self.unprompted, rater) for rater in self.everyone])
        for name, value in user_scores(self.scoring.user_metrics, self.samples, self.panel):
            self.scores.put_overall(("metrics", name), value)

    def score_prompts(self) -> None:
        if self.own:
            self._put_pairs(("metrics",), self.own, prefix="rater_")
            (masks, raters), dice = np.transpose(self.own), self.tables["dice"]
            gain = dice[:, masks, raters] - dice[:, self.unprompted, raters]
            self.scores.put(("metrics", "prompt_gain"), gain)
            if len(self.prompts) > 1:
                own = dice[:, masks, raters]
                others = dice[:, list(self.prompts.values())].sum(1)[:, raters] - own
                gain = own - others / (len(self.prompts) - 1)
                self.scores.put(("metrics", "own_prompt_gain"), gain)
        rows: dict[Key, int] = {("prompts", name): mask for name, mask in self.prompts.items()}
        rows |= {("unprompted",): self.unprompted, ("nothing",): self.nothing}
        for measure, table in self.tables.items():
            for row, mask in rows.items():
                for name, rater in self.raters.items():
                    self.scores.put(("cross_rater", measure, *row, name), table[:, mask, rater])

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

    def _put_set(self, key: Key, masks: PackedMasks, panel: PackedMasks) -> MaskSets:
        sets = MaskSets(masks, panel, self.scoring.convention, math.prod(self.spacing))
        independent = self.scoring.sampling == INDEPENDENT
        for name, measure in MEASURES.items():
            wanted = key == ("metrics",) or measure.for_references
            if measure.compute and wanted and (independent or not measure.independent_only):
                value = measure.compute(sets)
                if name == "brier":  # It is a mean over the pixels.
                    value = value * self.widening
                if value is not None:
                    self.scores.put(
                        (*key, name), *(value if isinstance(value, Matched) else [value])
                    )
        return sets

    def _put_pieces(self, key: Key, pieces: np.ndarray) -> None:
        self.scores.put_ratio((*key, "pieces"), pieces.sum(1), (pieces > 0).sum(1))
        self.scores.put((*key, "objects"), pieces)

    def _put_pairs(self, key: Key, pairs: list[tuple[int, int]], prefix: str = "") -> None:
        masks, raters = np.transpose(pairs)
        for name, table in (self.tables | self.surfaces).items():
            self.scores.put((*key, prefix + name), table[:, masks, raters])
