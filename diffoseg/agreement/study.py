"""An inter-observer study: cases go in one at a time, and only their scores are kept."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import IO, Any

import numpy as np

from diffoseg.agreement import measures
from diffoseg.agreement.candidate import Candidate
from diffoseg.agreement.measures import DICE, PairScores, PairTables, RaterMasks
from diffoseg.data.case import Case, CaseFiles
from diffoseg.evaluation.masks import LABEL_MAP, raters_masks
from diffoseg.evaluation.measures import Estimate
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT, Bootstrap
from diffoseg.evaluation.table import CaseScores, Key, ScoreTable, case_info
from diffoseg.metrics.packing import PackedMasks, join
from diffoseg.report.closeups import GalleryCase, close_ups
from diffoseg.utils.tables import Cell

# With more raters than this, raters.json leaves the pairs to pairs.csv.
MOST_PAIRED = 64
_DISPUTED_DRAWN, _DISPUTED_LISTED = 6, 20


class Study:
    """Args:
    raters: The observers, without the candidate.
    structures: The named ones, or a name for each of `labels` but the background.
    scratch: An empty file, for the pairs' scores.
    """

    def __init__(
        self,
        raters: Sequence[str],
        structures: Sequence[str],
        labels: Sequence[int],
        tolerance: float,
        candidate: Candidate | None,
        scratch: IO[bytes],
    ) -> None:
        self.raters, self.structures, self.labels = raters, structures, labels
        self.tolerance, self.candidate = tolerance, candidate
        self.table = ScoreTable()
        self.pairs = PairScores(scratch, self.table)
        # Pictures: of the most disputed cases in that order, and of each structure's.
        self.disputed: list[GalleryCase] = []
        self.worst: dict[str, GalleryCase] = {}
        self._disputes: list[tuple[float, dict[str, Any]]] = []
        # That of lengths, and the count of axes. None where the cases differ in them.
        self._unit: tuple[str | None, int | None] = (None, None)

    def panels(self, case: Case) -> list[RaterMasks]:
        case = case.with_raters({rater: rater for rater in self.raters if rater in case.raters})
        return [
            RaterMasks.of(self.structures if name == LABEL_MAP else [name], panel)
            for name, panel in raters_masks(case, self.labels).items()
        ]

    def add(self, entry: CaseFiles, case: Case, panels: Sequence[RaterMasks]) -> None:
        unit = ("mm" if case.geometry.physical else "px", case.image.ndim - 1)
        self._unit = unit if unit == self._unit or not self.table.cases else (None, None)
        scores = self._scores(case, [panel for panel in panels if len(panel.raters) > 1])
        largest = max(panels, key=lambda panel: panel.masks.volumes().sum())
        self.table.add(case_info(entry, masks := largest.by_rater()), scores)
        if math.isnan(dice := scores.mean(DICE)):
            return
        # Many cases tie, as when one rater alone marks something. Then the larger comes first.
        dispute = 1 - dice - 1e-9 / (1 + largest.masks.volumes().sum())
        self._disputes.append((dispute, {"case": entry.id, "dice": float(dice)}))
        place = sum(drawn.score > dispute for drawn in self.disputed)
        # Named structures may overlap, so each has a picture of its own.
        if place < _DISPUTED_DRAWN and not case.structures:
            rows = close_ups(f"{entry.id}, Dice {dice:.3f}", case.image, masks)
            self.disputed.insert(place, GalleryCase(entry.id, dispute, rows))
            del self.disputed[_DISPUTED_DRAWN:]

    def _scores(self, case: Case, panels: Sequence[RaterMasks]) -> CaseScores:
        pixel, scores = math.prod(case.geometry.spacing), CaseScores()
        its = self.candidate.masks(case, self.structures, self.labels) if self.candidate else {}
        for panel in panels:
            # The overall kappa and sizes of a label map are not the means of its labels'.
            if is_whole := len(panel.structures) > 1:
                scores = panel.scores(pixel, self.labels)
            for index, name in enumerate(panel.structures):
                own = panel.only(index)
                scores.include(own.scores(pixel), name, pooled=not is_whole)
                scores.include(self._contours(case, own, its.get(name)), name, pooled=False)
        # Pooled, a large structure's volume would hide a small one's bias.
        for key in (("by_rater", rater, "volume_bias") for rater in self.raters):
            keys = [("structures", name, *key) for name in self.structures]
            if keys := [own for own in keys if not math.isnan(scores.mean(own))]:
                scores.values[key] = scores.values[max(keys, key=lambda k: abs(scores.mean(k)))]
        return scores

    def _contours(self, case: Case, panel: RaterMasks, candidate: PackedMasks | None) -> CaseScores:
        masks, (name,) = panel.by_rater(), panel.structures
        if self.candidate and candidate:
            self.candidate.copied.add(case.id, name, candidate, masks)
            masks[self.candidate.name] = candidate
        joined = join(list(masks.values()))
        tables = PairTables(joined, panel.raters, case.geometry.spacing, self.tolerance)
        self.pairs.add(name, tables)
        scores = tables.scores()
        dice = scores.mean(DICE)
        is_pictured = case.structures or self.candidate
        if is_pictured and (name not in self.worst or dice < self.worst[name].score):
            rows = close_ups(f"{name} in {case.id}, Dice {dice:.3f}", case.image, masks, slices=1)
            self.worst[name] = GalleryCase(case.id, dice, rows)
        return scores

    @property
    def left_out(self) -> Sequence[str]:
        """The measures that have no one unit."""
        return () if self._unit[0] else measures.LENGTHS

    @property
    def keys(self) -> list[Key]:
        return [key for key in self.table.columns if key[-1] not in self.left_out]

    def results(self) -> dict[str, Any]:
        """The figures of raters.json. Its "classes" repeat some of those of "structures"."""
        content = {"classes": {}, **self.table.estimates(self.keys)}
        found = content["structures"]
        paired = self.raters if len(self.raters) <= MOST_PAIRED else ()
        kept = set(measures.PAIR_MEASURES) - set(self.left_out)
        parts = content["structures"] = {n: found[n] for n in self.structures if n in found}
        for name, part in parts.items():
            patients = self.patients_with(("structures", name, *DICE))
            part["cases"], part["patients"] = len(patients), len(set(patients))
            part["outlier"] = self._outlier("structures", name)
            if self.candidate:
                own = self.candidate.judged(self.table, name, self.tolerance, self.left_out)
                part["candidate"] |= own
            part["pairs"] = self.pairs.estimates(name, kept, paired)
            part["pairwise_dice"] = _dice_of(part["pairs"])
        for part, name in zip(content["classes"].values(), self.structures, strict=False):
            part["pairwise_dice"] = parts[name]["pairwise_dice"]
        # The overall volume bias is that of the structure where it is largest, which it names.
        for rater, overall in content["by_rater"].items():
            biases = [
                own | {"structure": name}
                for name, part in parts.items()
                if (own := part["by_rater"].get(rater, {}).get("volume_bias"))
            ]
            if len(biases) > 1:
                overall["volume_bias"] = max(biases, key=lambda bias: abs(bias["mean"]))
        disputed = sorted(self._disputes, key=lambda each: each[0])[::-1][:_DISPUTED_LISTED]
        return {
            "raters": self.raters,
            "labels": list(self.labels),
            "unit": self._unit[0],
            "spatial_dims": self._unit[1],
            "tolerance": self.tolerance,
            "candidate": self.candidate and self.candidate.summary(),
            **content,
            "pairwise_dice": _dice_of(self.pairs.estimates(None, {"dice"}, paired)),
            "outlier": self._outlier(),
            "personal_style": self._personal_style(),
            "most_disputed": [case for _, case in disputed],
        }

    def patients_with(self, key: Key) -> list[str]:
        """The patient of each case that has that score."""
        return list(compress(self.table.patients, self.table.values([key])[1][:, 0]))

    def case_rows(self) -> list[list[Cell]]:
        keys = [key for key in self.keys if key[0] != "structures" or key[2] != "log_size"]
        return self.table.table(sorted(keys, key=lambda key: key[0] == "structures"), {})

    def _outlier(self, *within: str) -> dict[str, Any] | None:
        """Who agrees least with the others, and how far below the next. Of two, neither does."""
        keys = {name: (*within, "by_rater", name, "dice") for name in self.raters}
        if len(names := [name for name in keys if keys[name] in self.table.columns]) < 3:
            return None
        bootstrap = Bootstrap(self.table.patients, *self.table.values([keys[n] for n in names]))
        lowest, following, *_ = np.argsort(bootstrap.means, kind="stable")
        gap = bootstrap.difference(following, lowest)
        verdict = "outlier" if gap["detectable"] else "not shown"
        if bootstrap.patients[[lowest, following]].min() < FEWEST_FOR_VERDICT:
            verdict = "cannot tell"
        return {"rater": names[lowest], "next": names[following], "gap": gap, "verdict": verdict}

    def _personal_style(self) -> Estimate | None:
        """The share of the variance in log size, within cases, that the rater's identity predicts.

        Each patient is predicted from the others, so raters without a steady bias give about zero.
        None unless sizes differ in enough patients.
        """
        keys = [key for name in self.raters if (key := ("log_size", name)) in self.table.columns]
        sizes, read = self.table.values(keys)
        if not sizes.any():
            return None
        patient = np.unique(self.table.patients, return_inverse=True)[1]
        own = np.zeros((patient.max() + 1, 2, len(keys)))
        np.add.at(own, patient, np.stack([sizes, read], 1))
        others = (own.sum(0) - own)[patient]
        bias = read * others[:, 0] / np.maximum(others[:, 1], 1)
        bias -= read * bias.sum(1, keepdims=True) / np.maximum(read.sum(1, keepdims=True), 1)
        total, left = ((each**2).sum(1, keepdims=True) for each in (sizes, sizes - bias))
        bootstrap = Bootstrap(self.table.patients, total - left, total)
        return bootstrap.estimate(0) if bootstrap.patients[0] >= FEWEST_FOR_VERDICT else None


def _dice_of(pairs: dict[str, Any]) -> dict[str, Any]:
    return {rater: {other: own[other]["dice"] for other in own} for rater, own in pairs.items()}
