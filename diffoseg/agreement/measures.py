"""What an inter-observer study measures: of each case's raters together, and of each pair."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import IO, Any, NamedTuple

import numpy as np

from diffoseg.data.case import Case
from diffoseg.evaluation.masks import Panel, region_of
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.evaluation.table import BINARY, CaseScores, Key, ScoreTable, rounded
from diffoseg.io.regions import Region
from diffoseg.metrics.agreement import fleiss_kappa, staple
from diffoseg.metrics.packing import Overlap, PackedMasks, join, ratio
from diffoseg.metrics.shapes import added_path_lengths, diagonal, surface_scores
from diffoseg.utils.tables import Cell

DICE = ("metrics", "dice")
DISTANCES = ("hd95", "hausdorff")
MEAN_DISTANCE = "mean_surface_distance"
_OF_SURFACES = ("surface_dice", *DISTANCES, MEAN_DISTANCE)
MEASURES = ("dice", *_OF_SURFACES, "added_path_length", "conformity_index")
PAIR_MEASURES = (*MEASURES, "volume", "volume_difference", "volume_bias")
# These depend on the size of a pixel.
LENGTHS = (*_OF_SURFACES, "added_path_length", "volume", "volume_difference")
FAILED = "failed"
_PAIR_BYTES = len(PAIR_MEASURES) * 2 * np.dtype(float).itemsize


@dataclass(frozen=True)
class RaterMasks:
    """The raters' masks of one named structure, or of a label map's, which exclude each other.

    `rates` are STAPLE's (2, structures, raters) sensitivities and specificities.
    """

    structures: Sequence[str]
    raters: Sequence[str]
    masks: PackedMasks
    rates: np.ndarray

    @classmethod
    def of(cls, structures: Sequence[str], masks: Panel) -> "RaterMasks":
        joined = join(list(masks.values()))
        return cls(structures, list(masks), joined, np.array(staple(joined)[1:]))

    def by_rater(self) -> dict[str, PackedMasks]:
        return {name: self.masks[[index]] for index, name in enumerate(self.raters)}

    def regions(self, case: Case) -> dict[str, Region]:
        """Of its sole structure, by rater. A named one's keep their contours."""
        if case.structures:
            return {name: case.structures[name][self.structures[0]] for name in self.raters}
        return {name: region_of(mask) for name, mask in self.by_rater().items()}

    def by_structure(self) -> Iterator["RaterMasks"]:
        for index, name in enumerate(self.structures):
            masks = replace(self.masks, bits=self.masks.bits[index : index + 1])
            yield RaterMasks([name], self.raters, masks, self.rates[:, [index]])

    def scores(self, pixel: float, labels: Sequence[int] = BINARY) -> CaseScores:
        """Those that can be pooled over structures.

        Args:
            pixel: Its volume, so that a patient's weight in the bias does not depend on the grid.
        """
        scores, masks = CaseScores(labels), self.masks
        overlap, volumes = Overlap.of(masks, masks), masks.volumes()
        dice, others = overlap.dice(), ~np.eye(len(masks), dtype=bool)
        scores.put(DICE, dice[:, others].mean(1))
        scores.put(("metrics", "dice_marked"), np.where(overlap.total, dice, np.nan)[:, others])
        scores.put(("metrics", "fleiss_kappa"), *fleiss_kappa(masks))
        sizes = np.log1p(volumes.sum(0))
        for own, name in enumerate(self.raters):
            key, usual = ("by_rater", name), pixel * volumes[:, others[own]].mean(1)
            scores.put_overall(("log_size", name), sizes[own] - sizes.mean())
            scores.put((*key, "dice"), dice[:, own, others[own]].mean(1))
            scores.put_ratio((*key, "volume_bias"), pixel * volumes[:, own] - usual, usual)
            scores.put((*key, "sensitivity"), self.rates[0, :, own])
            scores.put((*key, "specificity"), self.rates[1, :, own])
        return scores


class PairTables:
    """Each measure from a row's binary mask to a column's, (n, n).

    Args:
        names: The observers, whose masks come first. One more mask is the candidate's.
        volumes: The masks', if their pixels may differ in size.
    """

    def __init__(
        self,
        masks: PackedMasks,
        names: Sequence[str],
        spacing: Sequence[float],
        tolerance: float,
        volumes: Sequence[float] = (),
    ) -> None:
        self.names, self._has_candidate = names, len(masks) > len(names)
        overlap, pairs = Overlap.of(masks, masks), list(combinations(range(len(masks)), 2))
        surfaces = surface_scores(masks, pairs, spacing, tolerance)[:, 0]
        self._tables = {
            "dice": overlap.dice()[0],
            **dict(zip(_OF_SURFACES, surfaces, strict=True)),
            "added_path_length": added_path_lengths(masks, spacing, tolerance),
        }
        self._shared, self._united = overlap.shared[0], (overlap.total - overlap.shared)[0]
        self._volumes = np.array(volumes or masks.volumes()[0] * float(np.prod(spacing)))
        outlined = np.flatnonzero(self._volumes[: len(names)])
        others = len(names) - (np.arange(len(masks)) < len(names))
        # To fail is to give nothing, though most of the other observers outline something.
        self._failed = (self._volumes == 0) & (2 * len(outlined) > others)
        if self._has_candidate and self._failed[-1]:
            # No outline is further off, so giving nothing never beats giving something.
            surfaces[1:, -1, outlined] = diagonal(masks.shape, spacing)

    def scores(self) -> CaseScores:
        """Over all pairs, for each observer, and for the candidate."""
        scores, panel = CaseScores(), list(range(len(self.names)))
        self._put(scores, ("metrics",), panel, panel)
        for own, name in enumerate(self.names):
            self._put(scores, ("by_rater", name), [own], panel[:own] + panel[own + 1 :])
        if self._has_candidate:
            self._put(scores, ("candidate", "metrics"), [len(panel)], panel)
            self._put(scores, ("candidate", "observers"), panel, panel)
            scores.put_overall(("candidate", "metrics", FAILED), float(self._failed[-1]))
            scores.put_overall(("candidate", "observers", FAILED), self._failed[:-1].mean())
        return scores

    def of_pairs(self) -> np.ndarray:
        """(observer, other, PAIR_MEASURES, 2) totals and counts, both 0 where undefined."""
        own, other = np.meshgrid(self._volumes, self._volumes, indexing="ij")
        index = ratio(self._shared, self._united, empty=np.nan)
        totals = np.stack([*self._tables.values(), index, own, own - other, own - other], -1)
        counts = np.isfinite(totals).astype(float)
        counts[..., PAIR_MEASURES.index("volume_bias")] = other
        table = np.stack([np.nan_to_num(totals), counts], -1)
        table[np.diag_indices(len(table))] = 0
        return table[: len(self.names), : len(self.names)]

    def _put(self, scores: CaseScores, key: Key, rows: list[int], columns: list[int]) -> None:
        """The mean over the pairs of different masks. Every case weighs the same."""
        chosen = np.zeros(self._shared.shape, bool)
        chosen[np.ix_(rows, columns)] = True
        np.fill_diagonal(chosen, False)
        for name, table in self._tables.items():
            if len(defined := table[chosen & ~np.isnan(table)]):
                scores.put_overall((*key, name), float(defined.mean()))
        index = ratio(self._shared[chosen].sum(), self._united[chosen].sum(), empty=np.nan)
        scores.put_overall((*key, "conformity_index"), float(index))
        if len(rows) == 1:
            volume, usual = self._volumes[rows[0]], self._volumes[columns].mean()
            scores.put_overall((*key, "volume"), volume)
            scores.put_overall((*key, "volume_difference"), volume - usual)
            scores.put_ratio((*key, "volume_bias"), [volume - usual], [usual])


class _Block(NamedTuple):
    """Where the file has one structure of one case."""

    case: int
    structure: str
    raters: Sequence[str]
    start: int


class PairScores:
    """These grow with the square of the raters, so they wait in the empty, binary `file`, and are
    read back for one rater at a time."""

    def __init__(self, file: IO[bytes], table: ScoreTable) -> None:
        self._file, self._table = file, table
        self._blocks: list[_Block] = []

    def add(self, structure: str, tables: PairTables) -> None:
        """Of the case that goes into the table next."""
        start = self._file.seek(0, os.SEEK_END)
        self._blocks.append(_Block(len(self._table.cases), structure, tables.names, start))
        self._file.write(tables.of_pairs().tobytes())

    def rows(self, left_out: Collection[str]) -> Iterator[list[Cell]]:
        """A header, then a row for each case, structure and ordered pair."""
        yield ["case", "patient", "structure", "rater", "other", *PAIR_MEASURES]
        for block in self._blocks:
            case = self._table.cases[block.case]
            for rater in block.raters:
                for other, own in zip(block.raters, self._read(block, rater), strict=True):
                    if other == rater:
                        continue
                    cells = (
                        rounded(total / count) if count and name not in left_out else None
                        for name, (total, count) in zip(PAIR_MEASURES, own.tolist(), strict=True)
                    )
                    yield [case.id, case.patient, block.structure, rater, other, *cells]

    def estimates(
        self, structure: str | None, measures: Collection[str], raters: Sequence[str]
    ) -> dict[str, Any]:
        """By rater, other rater and measure. With no `structure`, over all of them."""
        found: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
        blocks = [block for block in self._blocks if structure in (None, block.structure)]
        patients = self._table.patients
        place = {name: index for index, name in enumerate(raters)}
        for rater in raters:
            sums = np.zeros((len(patients), len(raters), len(PAIR_MEASURES), 2))
            for block in (block for block in blocks if rater in block.raters):
                sums[block.case, [place[name] for name in block.raters]] += self._read(block, rater)
            defined = sums[..., 1].any(0) & np.isin(PAIR_MEASURES, list(measures))
            bootstrap = Bootstrap(patients, *np.moveaxis(sums[:, defined], -1, 0))
            for column, (other, measure) in enumerate(np.argwhere(defined).tolist()):
                found[rater][raters[other]][PAIR_MEASURES[measure]] = bootstrap.counted(column)
        return {rater: dict(own) for rater, own in found.items()}

    def _read(self, block: _Block, rater: str) -> np.ndarray:
        """(others, PAIR_MEASURES, 2) totals and counts."""
        size = len(block.raters) * _PAIR_BYTES
        self._file.seek(block.start + block.raters.index(rater) * size)
        return np.frombuffer(self._file.read(size)).reshape(-1, len(PAIR_MEASURES), 2)
