"""An inter-observer study: cases go in one at a time, and only their scores are kept."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

from diffoseg.agreement.candidate import judged
from diffoseg.agreement.contours import LENGTHS, PairTables
from diffoseg.agreement.pair_scores import MOST_PAIRED, PairScores
from diffoseg.agreement.raters import (
    DICE,
    agreement_scores,
    dispute,
    keep_largest_bias,
    most_disputed,
    outlier,
    patients_with,
    personal_style,
    report_largest_bias,
)
from diffoseg.data.case import Case, CaseFiles
from diffoseg.evaluation.masks import CopiedOutlines, packed, raters_masks
from diffoseg.evaluation.table import BINARY, CaseScores, Key, ScoreTable, case_info
from diffoseg.io.regions import label_name, nothing
from diffoseg.metrics.packing import PackedMasks, join
from diffoseg.metrics.staple import Staple, staple
from diffoseg.report.closeups import Gallery, GalleryCase, close_ups
from diffoseg.utils.names import folded
from diffoseg.utils.tables import Cell

_DISPUTED_DRAWN = 6


@dataclass(frozen=True)
class Panel:
    """The raters' masks of one named structure, or of all the labels of a case."""

    raters: Sequence[str]
    masks: PackedMasks
    estimate: Staple

    @classmethod
    def of(cls, masks: Mapping[str, PackedMasks]) -> "Panel":
        joined = join(list(masks.values()))
        return cls(list(masks), joined, staple(joined))

    def by_rater(self) -> dict[str, PackedMasks]:
        return {name: self.masks[[index]] for index, name in enumerate(self.raters)}

    def of_class(self, index: int) -> "Panel":
        fused, *rates = self.estimate
        own = Staple(replace(fused, bits=fused.bits[[index]]), *(r[[index]] for r in rates))
        return Panel(self.raters, replace(self.masks, bits=self.masks.bits[[index]]), own)


class Study:
    """Args:
    raters: The observers, without the candidate.
    labels: Those of data with no named structures, by the name to report each under.
    scratch: An empty file, for the pairs' scores.
    """

    def __init__(
        self,
        raters: Sequence[str],
        labels: Mapping[str, int],
        tolerance: float,
        candidate: str | None,
        scratch: IO[bytes],
    ) -> None:
        self.raters, self.tolerance, self.candidate = raters, tolerance, candidate
        self.names, self.labels = list(labels), (0, *labels.values()) if labels else BINARY
        self.table, self.gallery = ScoreTable(), Gallery(_DISPUTED_DRAWN)
        self.worst: dict[str, GalleryCase] = {}
        self.copied = CopiedOutlines(candidate or "")
        self._pairs = PairScores(scratch)
        self._units: set[tuple[str, int]] = set()

    def panels(self, case: Case) -> dict[str, Panel]:
        """By structure. Data with labels has one panel, under no name."""
        observed = case.with_raters({rater: rater for rater in self.raters if rater in case.raters})
        return {name: Panel.of(own) for name, own in raters_masks(observed, self.labels).items()}

    def add(
        self,
        entry: CaseFiles,
        case: Case,
        panels: Mapping[str, Panel],
        candidate: Mapping[str, PackedMasks],
    ) -> None:
        """Args:
        candidate: Its binary mask of each structure that it has. The rest count as empty.
        """
        pixel, scores = math.prod(case.geometry.spacing), CaseScores()
        self._units.add(("mm" if case.geometry.physical else "px", case.image.ndim - 1))
        if whole := panels.get(""):
            scores = agreement_scores(whole.masks, whole.raters, whole.estimate, self.labels, pixel)
            panels = {name: whole.of_class(index) for index, name in enumerate(self.names)}
        for name, panel in panels.items():
            own = agreement_scores(panel.masks, panel.raters, panel.estimate, BINARY, pixel)
            scores.include(own, name, pooled=not whole)
            if len(panel.raters) > 1:
                scores.include(self._contours(case, name, panel, candidate), name, pooled=False)
        keep_largest_bias(scores, self.raters)
        shown = whole or min(panels.values(), key=lambda each: -each.masks.volumes().sum())
        self.table.add(case_info(entry, shown.by_rater()), scores)
        if DICE in scores.values:
            title = f"{entry.id}, Dice {scores.mean(DICE):.3f}"
            # Named structures each have a picture of their own.
            draw = partial(close_ups, title, case.image, shown.by_rater()) if whole else list
            self.gallery.offer(entry.id, dispute(scores.mean(DICE), shown.masks), draw)

    def _contours(
        self, case: Case, name: str, panel: Panel, candidate: Mapping[str, PackedMasks]
    ) -> CaseScores:
        masks = panel.by_rater()
        if self.candidate is not None:
            shape = panel.masks.shape
            own = candidate.get(name) or packed([nothing(len(shape))], shape)
            self.copied.add(case.id, name, own, masks)
            masks[self.candidate] = own
        tables = PairTables(
            join(list(masks.values())), panel.raters, case.geometry.spacing, self.tolerance
        )
        self._pairs.add(len(self.table.cases), name, tables)
        scores = tables.scores()
        dice = scores.mean(DICE)
        is_pictured = case.structures or self.candidate is not None
        if is_pictured and (name not in self.worst or dice < self.worst[name].score):
            rows = close_ups(f"{name} in {case.id}, Dice {dice:.3f}", case.image, masks, slices=1)
            self.worst[name] = GalleryCase(case.id, dice, rows)
        return scores

    @property
    def unit(self) -> tuple[str | None, int | None]:
        """That of lengths, and the count of axes. None where the cases differ in them."""
        return next(iter(self._units)) if len(self._units) == 1 else (None, None)

    @property
    def left_out(self) -> Sequence[str]:
        """The measures that have no one unit."""
        return () if self.unit[0] else LENGTHS

    @property
    def keys(self) -> list[Key]:
        return [key for key in self.table.columns if key[-1] not in self.left_out]

    def results(self, order: Sequence[str], margin: float) -> dict[str, Any]:
        content = {"classes": {}, **self.table.estimates(self.keys)}
        found = content["structures"]
        content["structures"] = {name: found[name] for name in order or self.names if name in found}
        report_largest_bias(content)
        for name, part in content["structures"].items():
            dice = ("structures", name, *DICE)
            part["cases"] = int((self.table.values([dice])[1] > 0).sum())
            part["patients"] = patients_with(self.table, dice)
            part["outlier"] = outlier(self.table, self.raters, ("structures", name))
            if self.candidate is not None:
                part["candidate"] |= judged(
                    self.table,
                    name,
                    margin,
                    self.tolerance,
                    self.left_out,
                    self.copied.shares(name),
                )
        self._add_pairs(content)
        return content | {
            "outlier": outlier(self.table, self.raters),
            "personal_style": personal_style(self.table, self.raters),
            "most_disputed": most_disputed(self.table, self.gallery),
        }

    def _add_pairs(self, content: dict[str, Any]) -> None:
        raters, patients = (
            self.raters if len(self.raters) <= MOST_PAIRED else (),
            self.table.patients,
        )
        content["pairwise_dice"] = self._pairs.pooled_dice(raters, patients)
        for name, part in content["structures"].items():
            part["pairs"] = self._pairs.estimates(name, raters, patients, self.left_out)
            part["pairwise_dice"] = {
                rater: {other: pair["dice"] for other, pair in own.items()}
                for rater, own in part["pairs"].items()
            }
        for label, part in content["classes"].items():
            name = self.names[self.labels.index(int(label)) - 1]
            part["pairwise_dice"] = content["structures"][name]["pairwise_dice"]

    def case_rows(self) -> list[list[Cell]]:
        keys = [key for key in self.keys if key[0] != "structures" or key[2] != "log_size"]
        return self.table.table(keys, {})

    def pair_rows(self) -> Iterator[list[Cell]]:
        return self._pairs.rows(self.table.cases, self.left_out)


def label_names(
    labels: Sequence[int], legend: Mapping[int, set[str]], written: Collection[str]
) -> dict[str, int]:
    """Each label under its segment's name, where the files give it just one.

    Args:
        legend: The names that each label has, in lower case.
        written: Those names as the files or the settings spell them.
    """
    spelt = {folded(name): name for name in reversed(list(written))}
    named = {label: min(own) for label in labels[1:] if len(own := legend.get(label, set())) == 1}
    return {spelt.get(named[n], named[n]) if n in named else label_name(n): n for n in labels[1:]}
