"""Scoring and picturing the rows of a benchmark, each case by a model that never saw it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.benchmarking.entrants import SavedMasks, folder_of
from diffoseg.benchmarking.folds import Repeat
from diffoseg.benchmarking.rows import Row, panel_only
from diffoseg.benchmarking.side_by_side import SAMPLES_SHOWN, figure_row, side_by_side
from diffoseg.benchmarking.studies import ScoredSplit, every_setting
from diffoseg.data.case import CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.opening import open_data
from diffoseg.data.options import DataOptions, data_options
from diffoseg.evaluation.comparison import Comparison
from diffoseg.evaluation.locating import locate
from diffoseg.evaluation.measures import INDEPENDENT, REPRESENTATIVE, marked_name
from diffoseg.evaluation.predictions import SavedCase, list_cases, predicted_cases
from diffoseg.evaluation.runs import read_run
from diffoseg.evaluation.saved_structures import Legend
from diffoseg.evaluation.selection import check_cases
from diffoseg.evaluation.table import BINARY
from diffoseg.io.regions import members
from diffoseg.scoring.cases import Sampling
from diffoseg.scoring.compare import compare_named
from diffoseg.scoring.score import score
from diffoseg.utils.files import StrPath

MEASURES = {
    INDEPENDENT: ("ged", "ged_unbiased", "hm_iou", "soft_dice", "rater_dice"),
    REPRESENTATIVE: ("ged", "hm_iou", "soft_dice"),
}
_PICTURED = 5


@dataclass(frozen=True)
class Scorer:
    """Attributes:
    split: The cases of each repeat to score.
    cases: Those cases, for each repeat.
    """

    data: StrPath
    options: DataOptions
    split: str
    repeats: Sequence[Repeat]
    cases: Sequence[Sequence[CaseFiles]]
    num_samples: int
    convention: str

    @cached_property
    def cohort(self) -> Dataset:
        return open_data(self.data, self.options, real_only=True)

    @property
    def has_folds(self) -> bool:
        return "data.fold" in self.repeats[0].settings

    @property
    def entries(self) -> list[CaseFiles]:
        return list({entry.id: entry for part in self.cases for entry in part}.values())

    @property
    def scope(self) -> str:
        seeds = len({repeat.seed for repeat in self.repeats})
        where = f"on the {self.split} split"
        if self.has_folds:
            where = f"of every case, from {len(self.repeats) // seeds} folds by patient"
        return where + f", averaged over {seeds} seeds" * (seeds > 1)

    def score_saved(self, saved: SavedMasks, folder: Path) -> None:
        """Always anew, because the files may have changed."""
        out = folder / saved.sampling / folder_of(saved.name)
        split = "all" if self.has_folds else self.split
        options: dict[str, Any] = {"split": split, "convention": self.convention, "force": True}
        score(saved.folder, self.data, out=out, overrides=every_setting(self.options), **options)

    def compared(
        self, rows: Sequence[Row], saved: Sequence[SavedMasks], folder: Path, kind: str
    ) -> Comparison:
        scored: list[list[Path]] = []
        for row in rows:
            scored.append([folder / kind / folder_of(row.name) / r.folder for r in self.repeats])
            for repeat, cases, model, out in zip(
                self.repeats, self._splits, row.models, scored[-1], strict=True
            ):
                evenly = kind == REPRESENTATIVE
                sampling = Sampling(self.num_samples, evenly, row.steps, repeat.seed)
                drawn_by = panel_only(model) if evenly else model
                cases.score(drawn_by, sampling, out, repeat.title(row.name))
        masks = [each.name for each in saved if each.sampling == kind]
        names = [row.name for row in rows] + masks
        scored += [[folder / kind / folder_of(name)] for name in masks]
        measured = {measure for path in scored for measure in read_run(path).values}
        wanted = [measure for measure in MEASURES[kind] if measure in measured]
        return compare_named(dict(zip(names, scored, strict=True)), wanted)

    def figure(
        self, rows: Sequence[Row], saved: Sequence[SavedMasks], leakage: Mapping[str, str]
    ) -> bytes:
        """Of cases that are evenly spaced in the data's order, so that none is picked."""
        owner = {e.id: n for n, part in reversed(list(enumerate(self.cases))) for e in part}
        entries, labels = self.entries, rows[0].model.labels
        files = {each.name: self._listed(each, labels) for each in saved}
        count, pictured = min(_PICTURED, len(entries)), []
        for number in range(count):
            entry = entries[(2 * number + 1) * len(entries) // (2 * count)]
            case, repeat = entry.load(), owner[entry.id]
            options: dict[str, Any] = {"num_samples": SAMPLES_SHOWN, "seed": self.repeats[0].seed}
            samples = {
                row.name: row.models[repeat].sample_case(case, steps=row.steps, **options).numpy()
                for row in rows
            }
            if case.structures:  # Outlines of several would be too many for one tile.
                structure = next(n for n in case.structure_names if case.regions(n))
                inside = members(labels, case.structure_names)[structure]
                samples = {name: inside[masks].view(np.uint8) for name, masks in samples.items()}
            for name, own in files.items():
                listed = own[entry.id]
                if case.structures:
                    masks = listed.read_structures(case, self.options)[structure]
                else:
                    masks = listed.read(case, labels, self.options)
                shown = range(min(SAMPLES_SHOWN, len(masks.samples)))
                samples[name] = np.stack([masks.samples.labels(index) for index in shown])
            if case.structures:
                alone = {r: {structure: region} for r, region in case.regions(structure).items()}
                case = replace(
                    case.with_structures(alone, (structure,)), id=f"{case.id}, {structure}"
                )
            samples = {marked_name(name, leakage[name]): own for name, own in samples.items()}
            pictured.append(figure_row(case, BINARY if case.structures else labels, samples))
        return side_by_side(pictured)

    def _listed(self, saved: SavedMasks, labels: Sequence[int]) -> dict[str, SavedCase]:
        places = locate(saved.folder, predicted_cases(saved.folder), self.cohort).places
        scored = {entry.id: places[entry.id] for entry in self.entries if entry.id in places}
        return list_cases(scored, self.cohort, labels, self._legend)

    @cached_property
    def _legend(self) -> Legend:
        return check_cases(self.cohort, self.entries).legend

    @cached_property
    def _splits(self) -> list[ScoredSplit]:
        options = [data_options(repeat.data_settings, self.options) for repeat in self.repeats]
        return [
            ScoredSplit(self.data, self.split, own, cases, self.convention)
            for own, cases in zip(options, self.cases, strict=True)
        ]
