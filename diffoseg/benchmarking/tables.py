"""A benchmark's results: each row's scores, its conditions and its speed, beside the first's."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.benchmarking.figures import ged_against_time, masks_figure
from diffoseg.benchmarking.folder import as_published
from diffoseg.benchmarking.folds import FoldRunner, every_setting
from diffoseg.benchmarking.methods import Row, SavedMasks
from diffoseg.bundle.record import read_record
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.opening import open_data
from diffoseg.evaluation.comparison import Comparison
from diffoseg.evaluation.masks import raters_masks
from diffoseg.evaluation.measures import INDEPENDENT, REPRESENTATIVE, Estimate, shown
from diffoseg.evaluation.runs import read_run
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.metrics.mask_sets import MaskSets
from diffoseg.metrics.packing import join
from diffoseg.networks.encoder import EncoderNetwork
from diffoseg.outputs import Output
from diffoseg.report.comparison import TABLE_SUFFIXES, write_table
from diffoseg.scoring.compare import compare_named
from diffoseg.scoring.score import score
from diffoseg.utils.console import counted, log
from diffoseg.utils.files import write_json
from diffoseg.utils.names import case_id
from diffoseg.utils.tables import as_markdown

MEASURES = {
    INDEPENDENT: ("ged", "ged_unbiased", "hm_iou", "soft_dice", "rater_dice"),
    REPRESENTATIVE: ("ged", "hm_iou", "soft_dice"),
}
PLOT, FIGURE, _RESULTS = "ged-time.png", "masks.pdf", "results.json"
_TABLES = {kind: [kind + suffix for suffix in TABLE_SUFFIXES] for kind in MEASURES}
FILES = [*_TABLES[INDEPENDENT], *_TABLES[REPRESENTATIVE], PLOT, FIGURE, _RESULTS]

_FORMAT = 1
_SECONDS = {INDEPENDENT: "seconds_per_mask", REPRESENTATIVE: "seconds_per_representative_mask"}
_TIMED_CASES, _TIMED_SECONDS = 100, 20


class Tables:
    """Rows go in one at a time, and a table for each kind of sampling comes out.

    Attributes:
        fold_of: For each case to score, the number of a fold that holds it out.
    """

    def __init__(self, runner: FoldRunner, kinds: Sequence[str]) -> None:
        self.fold_of: dict[str, int] = {}
        for number, fold in enumerate(runner.folds):
            for case in fold.held_out()[1]:
                self.fold_of.setdefault(case.id, number)
        self._runner, self._fold = runner, runner.folds[0]
        self._rows: list[Row] = []
        self._saved: list[SavedMasks] = []
        self._scores: dict[str, dict[str, list[Path]]] = {kind: {} for kind in kinds}
        self._warnings: list[str] = []

    def warn(self, message: str) -> None:
        """Say it now, and keep it for the tables."""
        log.warning(message)
        self._warnings.append(message)

    def add(self, row: Row, folder: Path) -> None:
        self._rows.append(row)
        for kind, scores in self._scores.items():
            out, evenly = folder / kind / case_id(row.name), kind == REPRESENTATIVE
            scores[row.name] = self._runner.score(
                row.name, row.models, out, row.steps, representative=evenly
            )

    def add_saved(self, saved: SavedMasks, folder: Path) -> None:
        """These are always scored anew, because the files may have changed."""
        out = folder / saved.sampling / case_id(saved.name)
        score(
            saved.folder,
            self._fold.data,
            out=out,
            split="all" if self._fold.settings else self._fold.split,
            convention=self._runner.convention,
            metrics=self._runner.metrics,
            force=True,
            overrides=every_setting(self._fold.shared),
        )
        self._saved.append(saved)
        self._scores[saved.sampling][saved.name] = [out]

    def write(self, output: Output) -> dict[str, Any]:
        """Write the tables and the figures, and return the content of results.json."""
        rows, saved = self._rows, self._saved
        dataset = open_data(self._fold.data, self._fold.shared, real_only=True)
        by_id = {case.id: case for case in dataset.entries}
        cases = [by_id[name] for name in self.fold_of]
        nothing = _ged_of_nothing(cases, rows[0].models[0].labels, self._runner.convention)
        comparisons = {k: as_published(self._compared(k, nothing), output) for k in self._scores}
        models = {row.name: _conditions(row) for row in rows}
        # As many cases as fit in little memory.
        count = max(min(_TIMED_CASES, 2**27 // cases[0].load().image.size), 1)
        timed = [case.load() for case in cases[:: -(-len(cases) // count)]]
        seconds = {k: {row.name: self._timed(row, timed, k) for row in rows} for k in comparisons}
        content = {"format": _FORMAT, **comparisons, "models": models, "ged_of_nothing": nothing}
        content |= {_SECONDS[kind]: own for kind, own in seconds.items()}
        leakage = {run["name"]: run["leakage"] for c in comparisons.values() for run in c["runs"]}
        with output.writing(*_TABLES[REPRESENTATIVE]) as scratch:
            for kind, comparison in comparisons.items():
                for table in _TABLES[kind]:
                    write_table(
                        scratch / table, comparison, self._notes(comparison, models, nothing)
                    )
            (scratch / PLOT).write_bytes(ged_against_time(comparisons, seconds))
            figure = masks_figure(
                dataset, cases, self.fold_of, rows, saved, leakage, self._fold.seed
            )
            (scratch / FIGURE).write_bytes(figure)
            write_json(scratch / _RESULTS, content)
        return content

    def _compared(self, kind: str, nothing: Estimate) -> Comparison:
        scores, saved = self._scores[kind], [each.name for each in self._saved]
        measured = {name for paths in scores.values() for name in read_run(paths).values}
        wanted = [name for name in (*MEASURES[kind], *self._runner.metrics) if name in measured]
        trained_first = sorted(scores, key=saved.__contains__)
        comparison = compare_named({name: scores[name] for name in trained_first}, wanted)
        warnings = comparison["warnings"]
        warnings += self._warnings
        if saved:
            warnings.append(f"Saved masks, whose budget is not known: {', '.join(saved)}.")
        geds = {run["name"]: run["metrics"]["ged"]["mean"] for run in comparison["runs"]}
        if poor := [name for name, ged in geds.items() if ged > nothing["mean"] - 1e-6]:
            said = f"No better than predicting nothing: {', '.join(poor)}. Train for longer."
            warnings.append(said)
            log.warning(said if kind == INDEPENDENT else f"As {kind} sets: {said}")
        return comparison

    def _timed(self, row: Row, cases: Sequence[Case], kind: str) -> float:
        """Seconds per mask."""
        count, times = self._runner.num_samples, []
        # The first call sets up kernels and buffers, and is not counted.
        for case in (cases[0], *cases):
            started = time.perf_counter()
            row.models[0].sample_case(
                case, num_samples=count, steps=row.steps, representative=kind == REPRESENTATIVE
            )
            times.append(time.perf_counter() - started)
            if sum(times[1:]) > _TIMED_SECONDS:
                break
        return statistics.mean(times[1:]) / count

    def _notes(self, comparison: Comparison, models: dict[str, Any], nothing: Estimate) -> str:
        """Markdown, to follow the comparison's table."""
        folds = self._runner.folds
        seeds, scope = len({fold.seed for fold in folds}), f"on the {self._fold.split} split"
        if self._fold.settings:
            scope = f"of every case, from {len(folds) // seeds} folds by patient"
        scope += f", averaged over {seeds} seeds" * (seeds > 1)
        conditions = [["Run", "Preset", "Iterations", "Batch size", "Width", "Sampling steps"]]
        for name, own in models.items():
            conditions.append([name, *("n/a" if v is None else str(v) for v in own.values())])
        return (
            f"These are {comparison['sampling']} samples {scope}, with 95% intervals over "
            f"{counted(comparison['patients'], 'patient')}. A lower GED is better, and a higher "
            f"IoU or Dice. Predicting nothing has a GED of {shown(nothing)}.\n\n"
        ) + as_markdown(conditions)


def _conditions(row: Row) -> dict[str, Any]:
    """None where the network has no such thing. Iterations are a mean over folds and seeds."""
    model, network = row.models[0], row.models[0].network
    stages = [stage for each in row.models for stage in read_record(each.path).stages]
    has_encoder = issubclass(model.config.method, EncoderNetwork)
    return {
        "preset": model.config.preset,
        "iterations": round(sum(stage["iterations"] for stage in stages) / len(row.models)),
        "batch_size": model.config.train.batch_size,
        "width": network.options.width if has_encoder else None,
        "steps": model.steps_or_default(row.steps) if network.diffuses else None,
    }


def _ged_of_nothing(cases: Sequence[CaseFiles], labels: Sequence[int], convention: str) -> Estimate:
    def of(case: Case) -> tuple[float, int]:
        panels = [join(list(own.values())) for own in raters_masks(case, labels).values()]
        empty = (replace(panel, bits=0 * panel.bits[:, :1]) for panel in panels)
        pairs = zip(empty, panels, strict=True)
        return sum(MaskSets(*pair, convention).ged().mean() for pair in pairs), len(panels)

    totals, counts = np.array([of(case.load()) for case in cases]).T[..., None]
    return Bootstrap([case.patient for case in cases], totals, counts).estimate(0)
