"""Scoring and picturing the rows of a benchmark, each case by a model that never saw it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.commands.compare import compare
from diffoseg.commands.evaluate import evaluate
from diffoseg.commands.score import score
from diffoseg.data.case import Entry
from diffoseg.data.cohort import Cohort, open_data
from diffoseg.data.listing import composed
from diffoseg.data.options import DataOptions
from diffoseg.data.structures.regions import members
from diffoseg.evaluation.benchmark.entrants import SavedMasks, folder_of
from diffoseg.evaluation.benchmark.folds import Repeat
from diffoseg.evaluation.benchmark.rows import Row, panel_only
from diffoseg.evaluation.comparison import Comparison
from diffoseg.evaluation.measures import INDEPENDENT, REPRESENTATIVE, SCORES_FILE
from diffoseg.evaluation.predictions import list_case, predicted_cases
from diffoseg.evaluation.report.side_by_side import SAMPLES_SHOWN, figure_row, side_by_side
from diffoseg.evaluation.runs import read_run
from diffoseg.evaluation.score_table import BINARY
from diffoseg.utils.console import log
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
    cases: Sequence[Sequence[Entry]]
    num_samples: int
    convention: str

    @cached_property
    def cohort(self) -> Cohort:
        return open_data(self.data, self.options, real_only=True)

    @property
    def has_folds(self) -> bool:
        return "data.fold" in self.repeats[0].settings

    @property
    def entries(self) -> list[Entry]:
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
        score(saved.folder, self.data, out=out, split=split, **self._shared({}))

    def compared(
        self, rows: Sequence[Row], saved: Sequence[SavedMasks], folder: Path, kind: str
    ) -> Comparison:
        for row in rows:
            for repeat, model in zip(self.repeats, row.models, strict=True):
                out = folder / kind / folder_of(row.name) / repeat.folder
                if not (out / SCORES_FILE).exists():
                    log.info("Scoring the %s samples of %s.", kind, repeat.title(row.name))
                    evaluate(
                        panel_only(model) if kind == REPRESENTATIVE else model,
                        self.data,
                        out=out,
                        split=self.split,
                        num_samples=self.num_samples,
                        representative=kind == REPRESENTATIVE,
                        seed=repeat.seed,
                        steps=row.steps,
                        **self._shared(repeat.data_settings),
                    )
        names = [row.name for row in rows] + [each.name for each in saved if each.sampling == kind]
        scored = [folder / kind / folder_of(name) for name in names]
        measured = {measure for path in scored for measure in read_run(path).values}
        comparison = compare(*scored, measures=[m for m in MEASURES[kind] if m in measured])
        for run, name in zip(comparison["runs"], names, strict=True):
            run["name"] = name
        return comparison

    def figure(self, rows: Sequence[Row], saved: Sequence[SavedMasks]) -> bytes:
        """Of cases that are evenly spaced in the data's order, so that none is picked."""
        owner = {e.id: n for n, part in reversed(list(enumerate(self.cases))) for e in part}
        entries, labels = self.entries, rows[0].model.labels
        files = {each.name: predicted_cases(each.folder) for each in saved}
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
            for name, paths in files.items():
                listed = list_case(paths[composed(entry.id)], self.cohort, labels)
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
            pictured.append(figure_row(case, BINARY if case.structures else labels, samples))
        return side_by_side(pictured)

    def _shared(self, settings: dict[str, Any]) -> dict[str, Any]:
        reading = {f"data.{key}": value for key, value in self.options.flat().items()}
        return {"convention": self.convention, "force": True, "overrides": reading | settings}
