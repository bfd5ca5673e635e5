"""Every score of one case. It needs no other case, so any process can work it out."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.digests import digest_of
from diffoseg.evaluation.masks import LABEL_MAP, Panel, Prediction
from diffoseg.evaluation.measures import (
    CROSS_RATER,
    FOR_REFERENCES,
    INDEPENDENT,
    MEASURES,
    OF_PAIRS,
    OF_SETS,
)
from diffoseg.evaluation.table import BINARY, CaseInfo, CaseScores, Key, case_info
from diffoseg.metrics.features import as_numbers, feature_values, is_feature, mean_and_deviation
from diffoseg.metrics.fusion import majority
from diffoseg.metrics.mask_sets import MaskPairs, MaskSets, Matched
from diffoseg.metrics.packing import PackedMasks, align, check_convention, join
from diffoseg.metrics.shapes import diagonal
from diffoseg.utils.defaults import CONVENTION, TOLERANCE
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import identity

GED = ("metrics", "ged")
# The user's own, by name: metric(samples, raters) -> (B,) on tensors, or a feature.
UserMetrics = Mapping[str, Callable[..., Any]]

_OF_FEATURES = ("", "_sd", "_raters", "_raters_sd")
_COLUMNS = ("case", "patient", "convention", "samples", "sampling", "leakage")
_CONTRACT = (
    "A metric takes samples (B, N, *S) and raters (B, M, *S), and returns one number for each "
    "case: (B,). NaN leaves a case out."
)


@dataclass(frozen=True)
class ScoringOptions:
    """What the user asks for, checked at once. The data and the masks then settle the last two."""

    convention: str = CONVENTION
    tolerance: float = TOLERANCE
    metrics: UserMetrics | None = None
    labels: Sequence[int] = BINARY
    sampling: str = INDEPENDENT

    def __post_init__(self) -> None:
        check_options(self.convention, self.tolerance, self.metrics)


def check_options(convention: str, tolerance: float, metrics: UserMetrics | None = None) -> None:
    check_convention(convention)
    if not 0 <= tolerance < math.inf:
        raise DiffosegError(f"the tolerance is {tolerance}.", "Pass a distance of 0 or more.")
    if metrics is not None and not isinstance(metrics, Mapping):
        raise DiffosegError("metrics has no names.", 'Write metrics={"mine": my_metric}.')
    for name, metric in (metrics or {}).items():
        if not isinstance(name, str) or not name.strip() or name in (*MEASURES, *_COLUMNS):
            cause = f"a metric cannot be called {name!r}, which is empty or taken."
            raise DiffosegError(cause, "Give it another name.")
        if isinstance(metric, type) or not callable(metric):
            raise DiffosegError(f"the metric {name!r} is not a function.", _CONTRACT)
    if len(set(names := user_measures(metrics))) < len(names):
        cause = "a metric has the name of a feature's column, such as NAME_sd."
        raise DiffosegError(cause, "Give it another name.")


@dataclass(frozen=True)
class ScoredCase:
    """All that is kept of a case.

    Attributes:
        geds: By structure.
        unit: That of lengths, and the count of axes.
        fingerprint: Of the raters' masks, in any order of raters, classes and structures. It tells
            apart cases that share an id, such as two tasks on one image.
        sizes: Of their sizes alone. It is all that scores of format 1 hold.
    """

    info: CaseInfo
    scores: CaseScores
    geds: Mapping[str, float]
    samples: int
    prompts: tuple[str, ...]
    unit: tuple[str, int]
    fingerprint: str
    sizes: str


def score_case(
    entry: CaseFiles,
    case: Case,
    raters: Mapping[str, Panel],
    predictions: Mapping[str, Prediction],
    scoring: ScoringOptions,
    as_read: Mapping[str, Panel],
) -> ScoredCase:
    """Score each structure, and the reference rows, against those who drew it.

    Args:
        as_read: `raters` on the data's own grid, where the case was widened for the predictions.
    """
    if not raters:
        raise DiffosegError("has no rater's mask.", "Add a mask, or remove the case.", case.path)
    scores, geds = CaseScores(), {}
    for name, panel in raters.items():
        prediction, shape = predictions[name], next(iter(as_read[name].values())).shape
        own = _Structure(prediction, panel, case.geometry.spacing, scoring, shape).scores
        _score_features(own, case, prediction.samples, panel, scoring)
        scores.include(own, name)
        geds[name] = own.mean(GED)
    sizes = {name: _sizes(panel) for name, panel in as_read.items()}
    return ScoredCase(
        case_info(entry, *raters.values()),
        scores,
        geds,
        len(prediction.samples),
        tuple(prediction.prompted),
        ("mm" if case.geometry.physical else "px", case.image.ndim - 1),
        digest_of(sorted(map(_fingerprint, as_read.values())))[:16],
        sizes.get(LABEL_MAP) or f"{zlib.crc32(''.join(sizes.values()).encode()):08x}",
    )


class _Structure:
    """Works out `scores`. Single masks are named by their place in `singles`, raters first.

    Args:
        shape: The data's own, which is the same for every tool, though the masks may be larger.
    """

    def __init__(
        self,
        prediction: Prediction,
        raters: Panel,
        spacing: Sequence[float],
        scoring: ScoringOptions,
        shape: Sequence[int],
    ) -> None:
        self.scores, self.scoring = CaseScores(scoring.labels), scoring
        panel = join(list(raters.values()))
        self.pixel_volume, self.widening = math.prod(spacing), panel.pixels / math.prod(shape)
        nothing = PackedMasks(panel.bits[:, :1, :0], panel.words[:0], panel.shape)
        singles = [panel, majority(panel), nothing, prediction.unprompted]
        samples, self.singles = align(
            [prediction.samples, join([*singles, *prediction.prompted.values()])]
        )
        self.raters = {name: index for index, name in enumerate(raters)}
        self.majority, self.nothing, self.unprompted = range(len(raters), len(raters) + 3)
        self.prompts = {n: i for i, n in enumerate(prediction.prompted, self.unprompted + 1)}
        self.everyone = list(self.raters.values())
        spelt = {identity(name): index for name, index in self.raters.items()}
        prompts = {identity(name): index for name, index in self.prompts.items()}
        self.own = [(index, spelt[name]) for name, index in prompts.items() if name in spelt]

        wanted = [(i, j) for i in range(self.unprompted + 1) for j in self.everyone if i != j]
        worst = diagonal(shape, spacing)
        pairs = MaskPairs(
            self.singles, len(raters), wanted + self.own, spacing, scoring.tolerance, worst
        )
        self.tables = {name: measure.of(pairs, name) for name, measure in OF_PAIRS.items()}
        ged = self._score_samples(samples)
        self._score_prompts()
        self._score_references(ged)

    def _score_samples(self, samples: PackedMasks) -> np.ndarray:
        """Returns their GED."""
        draws = len(samples) if self.scoring.sampling == INDEPENDENT else 0
        names = [name for name, measure in OF_SETS.items() if measure.draws <= draws]
        sets = self._put_sets(("metrics",), samples, self.everyone, names)
        for number, (pixels, predicted, observed) in enumerate(sets.reliability().T):
            self.scores.put_ratio(("reliability", str(number), "predicted"), predicted, pixels)
            self.scores.put_ratio(("reliability", str(number), "observed"), observed, pixels)
        self._put_pairs(("metrics",), [(self.unprompted, rater) for rater in self.everyone])
        for name, metric in (self.scoring.metrics or {}).items():
            if not is_feature(metric):
                self.scores.put_overall(("metrics", name), _user_score(name, metric, sets))
        return sets.ged()

    def _score_prompts(self) -> None:
        if self.own:
            self._put_pairs(("metrics",), self.own, prefix="rater_")
            (masks, raters), dice = np.transpose(self.own), self.tables["dice"]
            own = dice[:, masks, raters]
            self.scores.put(("metrics", "prompt_gain"), own - dice[:, self.unprompted, raters])
            if len(self.prompts) > 1:
                others = dice[:, list(self.prompts.values())].sum(1)[:, raters] - own
                gain = own - others / (len(self.prompts) - 1)
                self.scores.put(("metrics", "own_prompt_gain"), gain)
        rows: dict[Key, int] = {("prompts", name): mask for name, mask in self.prompts.items()}
        rows |= {("unprompted",): self.unprompted, ("nothing",): self.nothing}
        for measure, row, name in product(CROSS_RATER, rows, self.raters):
            values = self.tables[measure][:, rows[row], self.raters[name]]
            self.scores.put(("cross_rater", measure, *row, name), values)

    def _score_references(self, ged: np.ndarray) -> None:
        """What the scores mean: the same for the majority, for nothing, and for each rater."""
        for row, mask in (("majority", self.majority), ("nothing", self.nothing)):
            sets = self._put_reference(("references", row), mask, self.everyone)
            self.scores.put(("differences", row, "ged"), ged - sets.ged())
        if (count := len(self.raters)) < 2:
            return
        for name, rater in self.raters.items():
            others = [other for other in self.everyone if other != rater]
            self._put_reference(("references", "raters", name), rater, others)
        for name in ("dice", "missed"):
            own, panel = self.tables[name][:, self.unprompted], self.tables[name][:, :count]
            # For each rater, the mean of the others against them.
            usual = panel.mean(1, where=~np.eye(count, dtype=bool))
            self.scores.put(("references", "between_raters", name), usual)
            self.scores.put(("differences", "between_raters", name), own - usual)

    def _put_reference(self, key: Key, mask: int, raters: list[int]) -> MaskSets:
        sets = self._put_sets(key, self.singles[[mask]], raters, FOR_REFERENCES)
        self._put_pairs(key, [(mask, rater) for rater in raters])
        return sets

    def _put_sets(
        self, key: Key, masks: PackedMasks, raters: list[int], names: Sequence[str]
    ) -> MaskSets:
        panel = self.singles[raters]
        sets = MaskSets(masks, panel, self.scoring.convention, self.pixel_volume, self.widening)
        for name in names:
            value = OF_SETS[name].of(sets, name)
            self.scores.put((*key, name), *(value if isinstance(value, Matched) else [value]))
        return sets

    def _put_pairs(self, key: Key, pairs: list[tuple[int, int]], prefix: str = "") -> None:
        masks, raters = np.transpose(pairs)
        for name, table in self.tables.items():
            self.scores.put((*key, prefix + name), table[:, masks, raters])


def user_measures(metrics: UserMetrics | None) -> list[str]:
    """A feature gives its mean and standard deviation over the samples, and over the raters."""
    return [
        f"{name}{suffix}"
        for name, metric in (metrics or {}).items()
        for suffix in (_OF_FEATURES if is_feature(metric) else [""])
    ]


def _score_features(
    scores: CaseScores, case: Case, samples: PackedMasks, raters: Panel, scoring: ScoringOptions
) -> None:
    features = {name: each for name, each in (scoring.metrics or {}).items() if is_feature(each)}
    if not features:
        return
    if not case.has_image or np.isnan(case.image).any() or case.image.shape[1:] != samples.shape:
        cause = "has no image on the masks' grid, which a feature needs."
        raise DiffosegError(cause, "Add the image, or leave the feature out.", case.path)
    image, sets = as_numbers(case.image), (samples, join(list(raters.values())))
    for name, feature in features.items():
        rows = []
        for label in range(1, len(scoring.labels)):
            row: list[float] = []
            for masks in sets:
                each = (masks.labels(index) == label for index in range(len(masks)))
                row += mean_and_deviation(
                    feature_values(name, feature, image, each, case.geometry.spacing)
                )
            rows.append(row)
        for suffix, values in zip(_OF_FEATURES, np.transpose(rows), strict=True):
            scores.put(("metrics", name + suffix), values)


def _user_score(name: str, metric: Callable[[Any, Any], Any], sets: MaskSets) -> float:
    """Each metric gets its own int8 batches of one case, with the raters who read that case."""
    import torch  # Saved masks are otherwise scored without it.

    def batch(masks: PackedMasks) -> torch.Tensor:
        labels = np.empty((1, len(masks), *masks.shape), np.int8)
        for index, mask in enumerate(labels[0]):
            mask[...] = masks.labels(index)
        return torch.from_numpy(labels)

    result = metric(batch(sets.samples), batch(sets.raters))
    try:
        value = torch.as_tensor(result).detach().double()
    except (TypeError, ValueError, RuntimeError):
        cause = f"the metric {name!r} returned a {type(result).__name__}."
        raise DiffosegError(cause, _CONTRACT) from None
    if value.numel() != 1 or value.isinf().any():
        got = "an infinite value" if value.numel() == 1 else f"the shape {tuple(value.shape)}"
        raise DiffosegError(f"the metric {name!r} returned {got} for one case.", _CONTRACT)
    return float(value)


def _fingerprint(raters: Panel) -> str:
    drawn = ((mask.words, bits) for mask in raters.values() for bits in mask.bits[:, 0])
    each = [digest_of(words[bits > 0].astype("<i8"), bits[bits > 0]) for words, bits in drawn]
    return digest_of(sorted(each))


def _sizes(raters: Panel) -> str:
    sizes = np.sort([mask.volumes().sum() for mask in raters.values()])
    return f"{zlib.crc32(sizes.astype('<i8').tobytes()):08x}"
