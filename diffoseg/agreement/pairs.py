"""The scores of every pair of raters. They grow with the square of the raters, so they wait on
disk and are read back for one rater at a time."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from diffoseg.agreement.measures import PAIR_MEASURES, PairTables
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.evaluation.table import CaseInfo, rounded
from diffoseg.utils.tables import Cell

_PAIR_BYTES = len(PAIR_MEASURES) * 2 * np.dtype(float).itemsize


class _Block(NamedTuple):
    """Where the file has one structure of one case."""

    case: int
    structure: str
    raters: Sequence[str]
    start: int


class PairScores:
    """Args:
    file: Empty, and open for reading and writing.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._blocks: list[_Block] = []

    def add(self, case: int, structure: str, tables: PairTables) -> None:
        """`case` is its place among the study's cases."""
        self._blocks.append(_Block(case, structure, tables.names, self._file.seek(0, os.SEEK_END)))
        self._file.write(tables.of_pairs().tobytes())

    def rows(self, cases: Sequence[CaseInfo], left_out: Collection[str]) -> Iterator[list[Cell]]:
        """A header, then a row for each case, structure and ordered pair."""
        yield ["case", "patient", "structure", "rater", "other", *PAIR_MEASURES]
        for block in self._blocks:
            case = cases[block.case]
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
        self,
        structure: str | None,
        measures: Collection[str],
        raters: Sequence[str],
        patients: Sequence[str],
    ) -> dict[str, Any]:
        """By rater, other rater and measure. With no `structure`, over all of them."""
        found: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
        blocks = [block for block in self._blocks if structure in (None, block.structure)]
        place = {name: index for index, name in enumerate(raters)}
        for rater in raters:
            sums = np.zeros((len(patients), len(raters), len(PAIR_MEASURES), 2))
            for block in (block for block in blocks if rater in block.raters):
                sums[block.case, [place[name] for name in block.raters]] += self._read(block, rater)
            defined = sums[..., 1].any(0) & np.isin(PAIR_MEASURES, list(measures))
            bootstrap = Bootstrap(patients, *np.moveaxis(sums[:, defined], -1, 0))
            for column, (other, measure) in enumerate(np.argwhere(defined).tolist()):
                found[rater][raters[other]][PAIR_MEASURES[measure]] = bootstrap.estimate(column)
        return {rater: dict(own) for rater, own in found.items()}

    def _read(self, block: _Block, rater: str) -> np.ndarray:
        """(others, PAIR_MEASURES, 2) totals and counts."""
        size = len(block.raters) * _PAIR_BYTES
        self._file.seek(block.start + block.raters.index(rater) * size)
        return np.frombuffer(self._file.read(size)).reshape(-1, len(PAIR_MEASURES), 2)
