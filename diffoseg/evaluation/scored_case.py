"""One scored case, apart from the others, so that any process can score it."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.digests import digest_of
from diffoseg.evaluation.groups import MARKED_BY
from diffoseg.evaluation.masks import packed
from diffoseg.evaluation.per_case import Prediction, ScoringOptions, measure_case
from diffoseg.evaluation.table import CaseInfo, CaseScores
from diffoseg.metrics.packing import PackedMasks, pack
from diffoseg.report.closeups import CloseUp, close_ups
from diffoseg.utils.errors import DiffosegError

GED = ("metrics", "ged")


def packed_raters(
    case: Case, raters: Sequence[str], labels: Sequence[int]
) -> dict[str, PackedMasks]:
    """The mask of each of `raters` who read the case."""
    masks = {r: pack(case.stack([r], labels), len(labels)) for r in raters if r in case.masks}
    if not masks:
        raise DiffosegError(
            "no rater's mask was found.", "Add a mask, or remove the case.", case.path
        )
    return masks


def case_info(entry: CaseFiles, raters: Mapping[str, PackedMasks]) -> CaseInfo:
    marked = sum(bool(mask.bits.any()) for mask in raters.values())
    extra = {f"table/{k}" if k == MARKED_BY else k: v for k, v in entry.attributes.items()}
    return CaseInfo(entry.id, entry.patient, {MARKED_BY: str(marked), **extra})


@dataclass(frozen=True)
class ScoredCase:
    """All that is kept of a case. `draw` is called only if the gallery wants it.

    Attributes:
        fingerprint: Of the raters' masks, in any order of raters, classes and structures.
        sizes: Of their sizes alone. It is all that scores of format 1 hold.
    """

    info: CaseInfo
    scores: CaseScores
    samples: int
    prompts: tuple[str, ...]
    unit: tuple[str, int]
    fingerprint: str
    sizes: str
    draw: Callable[[], Sequence[CloseUp]]

    @classmethod
    def of(
        cls,
        entry: CaseFiles,
        case: Case,
        prediction: Prediction,
        names: Sequence[str],
        scoring: ScoringOptions,
        as_read: Case | None = None,
    ) -> Self:
        """Args:
        as_read: The case before its grid was widened for the prediction, if it was.
        """
        raters = packed_raters(case, names, scoring.labels)
        drawn = raters if as_read is None else packed_raters(as_read, names, scoring.labels)
        return cls._of(entry, case, prediction, raters, drawn, scoring, entry.id)

    @classmethod
    def _of(
        cls,
        entry: CaseFiles,
        case: Case,
        prediction: Prediction,
        raters: Mapping[str, PackedMasks],
        drawn: Mapping[str, PackedMasks],
        scoring: ScoringOptions,
        name: str,
    ) -> Self:
        shape = next(iter(drawn.values())).shape
        scores = measure_case(prediction, raters, case.geometry.spacing, scoring, shape)
        title = f"{name}, GED {scores.mean(GED):.3f}"
        return cls(
            case_info(entry, raters),
            scores,
            len(prediction.samples),
            tuple(prediction.prompted),
            ("mm" if case.geometry.physical else "px", case.image.ndim - 1),
            _fingerprint(drawn),
            _sizes(drawn),
            partial(close_ups, title, case.image, raters, prediction.samples, prediction.prompted),
        )

    @classmethod
    def of_structures(
        cls,
        entry: CaseFiles,
        case: Case,
        predictions: Mapping[str, Prediction],
        scoring: ScoringOptions,
        as_read: Case | None = None,
    ) -> Self:
        """Each structure is scored alone, against those who drew it. The worst is pictured."""
        scores, parts = CaseScores(), []
        for name, prediction in predictions.items():
            if raters := packed_structure(case, name):
                drawn = raters if as_read is None else packed_structure(as_read, name)
                title = f"{entry.id}, {name}"
                parts.append(cls._of(entry, case, prediction, raters, drawn, scoring, title))
                scores.include(parts[-1].scores, name)
        worst = max(parts, key=lambda part: part.scores.mean(GED))
        fingerprint = digest_of(sorted(part.fingerprint for part in parts))[:16]
        sizes = f"{zlib.crc32(''.join(part.sizes for part in parts).encode()):08x}"
        info = max((part.info for part in parts), key=lambda info: int(info.groups[MARKED_BY]))
        return replace(worst, info=info, scores=scores, fingerprint=fingerprint, sizes=sizes)

    def light(self) -> Self:
        """With its close-ups in place of the whole image, so it is cheap to hold and to send."""
        return replace(self, draw=partial(list, self.draw()))


def packed_structure(case: Case, name: str) -> dict[str, PackedMasks]:
    shape = case.image.shape[1:]
    return {rater: packed([region], shape) for rater, region in case.regions(name).items()}


def _fingerprint(raters: Mapping[str, PackedMasks]) -> str:
    """It tells apart cases that share an id, such as two tasks on one image."""
    drawn = ((mask.words, bits) for mask in raters.values() for bits in mask.bits[:, 0])
    each = [digest_of(words[bits > 0].astype("<i8"), bits[bits > 0]) for words, bits in drawn]
    return digest_of(sorted(each))[:16]


def _sizes(raters: Mapping[str, PackedMasks]) -> str:
    sizes = np.sort([mask.volumes().sum() for mask in raters.values()])
    return f"{zlib.crc32(sizes.astype('<i8').tobytes()):08x}"
