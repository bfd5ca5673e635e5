"""An inter-observer study: cases go in one at a time, and only their scores are kept."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from diffoseg.agreement import measures
from diffoseg.agreement.candidate import Candidate
from diffoseg.agreement.direction import DIRECTIONS, margins
from diffoseg.agreement.measures import DICE, PairScores, PairTables, RaterMasks
from diffoseg.agreement.record import LeftOut
from diffoseg.data.case import Case, CaseFiles
from diffoseg.evaluation.masks import LABEL_MAP, Panel, packed, raters_masks
from diffoseg.evaluation.measures import Estimate
from diffoseg.evaluation.statistics import FEWEST_FOR_VERDICT, Bootstrap
from diffoseg.evaluation.table import CaseScores, Key, ScoreTable, case_info
from diffoseg.io.geometry import Geometry
from diffoseg.io.regions import Region, Structures
from diffoseg.metrics.packing import join
from diffoseg.report.closeups import GalleryCase, close_ups
from diffoseg.utils.tables import Cell
from diffoseg.utils.threads import in_threads

if TYPE_CHECKING:
    from diffoseg.agreement.dose.study import DoseStudy

# With more raters than this, raters.json leaves the pairs to pairs.csv.
MOST_PAIRED = 64
_DISPUTED_DRAWN, _DISPUTED_LISTED = 6, 20


class Worst(NamedTuple):
    """A structure's most disputed case, with the observers' outlines."""

    picture: GalleryCase
    outlines: Sequence[Region]
    geometry: Geometry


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
        omitted: LeftOut,
        dose: "DoseStudy | None",
    ) -> None:
        self.omitted, self.dose = omitted, dose
        self.raters, self.structures, self.labels = raters, structures, labels
        self.tolerance, self.candidate = tolerance, candidate
        self.table = ScoreTable()
        self.pairs = PairScores(scratch, self.table)
        # Pictures: of the most disputed cases in that order, and of each structure's.
        self.disputed: list[GalleryCase] = []
        self.worst: dict[str, Worst] = {}
        self._disputes: list[tuple[float, dict[str, Any]]] = []
        # That of lengths, and the count of axes. None where the cases differ in them.
        self._unit: tuple[str | None, int | None] = (None, None)

    def panels(self, case: Case) -> list[RaterMasks]:
        case = case.with_raters({rater: rater for rater in self.raters if rater in case.raters})

        def panel(named: tuple[str, Panel]) -> RaterMasks:
            return RaterMasks.of(self.structures if named[0] == LABEL_MAP else named[:1], named[1])

        return in_threads(panel, list(raters_masks(case, self.labels).items()))

    def add(self, entry: CaseFiles, case: Case, panels: Sequence[RaterMasks]) -> None:
        unit = ("mm" if case.geometry.physical else "px", case.image.ndim - 1)
        self._unit = unit if unit == self._unit or not self.table.cases else (None, None)
        self._note_missing(case, panels)
        judged = self.candidate
        its = judged.outlines(case, self.structures, self.labels) if judged else {}
        scores = self._scores(case, [panel for panel in panels if len(panel.raters) > 1], its)
        if self.dose:
            each = [own for panel in panels for own in panel.by_structure()]
            observers = {own.structures[0]: own.regions(case) for own in each}
            self.dose.add(case, observers, (judged.name, its) if judged else None)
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
            rows = close_ups(f"Dice {dice:.3f}", case.image, masks)
            self.disputed.insert(place, GalleryCase(entry.id, dispute, rows))
            del self.disputed[_DISPUTED_DRAWN:]

    def _note_missing(self, case: Case, panels: Sequence[RaterMasks]) -> None:
        readers = [rater for rater in self.raters if rater in case.raters]
        for panel in panels:
            where = f"{panel.structures[0]} in {case.id}" if case.structures else case.id
            if len(panel.raters) < 2:
                self.omitted.add("Only one observer drew it, so it is in no pair", where)
            else:
                lacking = (f"{where}, by {rater}" for rater in readers if rater not in panel.raters)
                self.omitted.add("This observer read the case, but did not draw it", *lacking)

    def _scores(self, case: Case, panels: Sequence[RaterMasks], its: Structures) -> CaseScores:
        pixel, scores = math.prod(case.geometry.spacing), CaseScores()
        # The overall kappa and sizes of a label map are not the means of its labels'.
        if is_whole := any(len(panel.structures) > 1 for panel in panels):
            scores = panels[0].scores(pixel, self.labels)
        each = [own for panel in panels for own in panel.by_structure()]
        compared = in_threads(lambda own: self._compared(case, own, its), each)
        for own, (tables, contours) in zip(each, compared, strict=True):
            (name,) = own.structures
            self.pairs.add(name, tables)
            scores.include(own.scores(pixel), name, pooled=not is_whole)
            scores.include(contours, name, pooled=False)
            self._keep_if_worst(case, own, its.get(name), contours.mean(DICE))
        # Pooled, a large structure's volume would hide a small one's bias.
        for key in (("by_rater", rater, "volume_bias") for rater in self.raters):
            keys = [("structures", name, *key) for name in self.structures]
            if keys := [own for own in keys if not math.isnan(scores.mean(own))]:
                scores.values[key] = scores.values[max(keys, key=lambda k: abs(scores.mean(k)))]
        return scores

    def _compared(
        self, case: Case, panel: RaterMasks, its: Structures
    ) -> tuple[PairTables, CaseScores]:
        """Of one structure. It keeps nothing, so that threads can share the structures."""
        candidate, geometry = its.get(panel.structures[0]), case.geometry
        masks = (
            join([panel.masks, packed([candidate], panel.masks.shape)])
            if candidate
            else panel.masks
        )
        outlines = panel.regions(case) if geometry.is_placed_volume else {}
        every = [*outlines.values(), *([candidate] if candidate and outlines else [])]
        volumes = [each.volume(geometry) for each in every]
        tables = PairTables(masks, panel.raters, geometry.spacing, self.tolerance, volumes)
        scores = tables.scores()
        for rater, own in margins(outlines, candidate, geometry).items():
            whose = ("candidate", "metrics") if rater is None else ("by_rater", rater)
            for direction, margin in zip(DIRECTIONS, own.tolist(), strict=True):
                scores.put_overall((*whose, "margins", direction), margin)
        return tables, scores

    def _keep_if_worst(
        self, case: Case, panel: RaterMasks, candidate: Region | None, dice: float
    ) -> None:
        masks, (name,) = panel.by_rater(), panel.structures
        if self.candidate and candidate:
            own = packed([candidate], panel.masks.shape)
            self.candidate.copied.add(case.id, name, own, masks)
            masks[self.candidate.name] = own
        is_pictured = case.structures or self.candidate or case.geometry.is_placed_volume
        if is_pictured and (name not in self.worst or dice < self.worst[name].picture.score):
            rows = close_ups(f"Dice {dice:.3f}", case.image, masks, slices=1)
            outlines = list(panel.regions(case).values())
            self.worst[name] = Worst(GalleryCase(case.id, dice, rows), outlines, case.geometry)

    @property
    def left_out(self) -> Sequence[str]:
        """The measures that have no one unit."""
        return () if self._unit[0] else measures.LENGTHS

    @property
    def keys(self) -> list[Key]:
        return [key for key in self.table.columns if key[-1] not in self.left_out]

    def results(self) -> dict[str, Any]:
        """The figures of raters.json. Its "classes" repeat some of those of "structures"."""
        content: dict[str, Any] = {"metrics": {}, "by_rater": {}, "classes": {}, "structures": {}}
        content |= self.table.estimates(self.keys, counted=True)
        found = content["structures"]
        paired = self.raters if len(self.raters) <= MOST_PAIRED else ()
        kept = set(measures.PAIR_MEASURES) - set(self.left_out)
        parts = content["structures"] = {n: found[n] for n in self.structures if n in found}
        for name, part in parts.items():
            patients = self.patients_with(("structures", name, *DICE))
            part["cases"], part["patients"] = len(patients), len(set(patients))
            part["outlier"] = self._outlier("structures", name)
            self._share_volumes(name, part["by_rater"])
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
            "dose": self.dose and self.dose.results(),
            "most_disputed": [case for _, case in disputed],
        }

    def _share_volumes(self, structure: str, by_rater: dict[str, Any]) -> None:
        """Take mean volumes over the cases that all drew, or they would compare the patients."""
        keys = {r: ("structures", structure, "by_rater", r, "volume") for r in by_rater}
        keys = {r: key for r, key in keys.items() if by_rater[r].pop("volume", None)}
        totals, counts = self.table.values(list(keys.values()))
        if keys and (shared := counts.all(1, keepdims=True)).any():
            bootstrap = Bootstrap(self.table.patients, totals * shared, counts * shared)
            for column, rater in enumerate(keys):
                by_rater[rater]["volume"] = bootstrap.counted(column)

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
        patients = int(bootstrap.patients[[lowest, following]].min())
        gap = bootstrap.difference(following, lowest) | {"patients": patients}
        verdict = "outlier" if gap["detectable"] else "not shown"
        if patients < FEWEST_FOR_VERDICT:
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
        return bootstrap.counted(0) if bootstrap.patients[0] >= FEWEST_FOR_VERDICT else None


def _dice_of(pairs: dict[str, Any]) -> dict[str, Any]:
    return {rater: {other: own[other]["dice"] for other in own} for rater, own in pairs.items()}
