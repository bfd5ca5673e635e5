"""A benchmark's results: each row's scores, conditions, speed and masks, beside the first's."""

import statistics
import textwrap
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from diffoseg.benchmarking.folder import as_published
from diffoseg.benchmarking.folds import FoldRunner, every_setting
from diffoseg.benchmarking.methods import LEVEL_SETS, SavedMasks
from diffoseg.bundle.record import read_record
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.opening import open_data
from diffoseg.evaluation.comparison import Comparison, paired_comparison
from diffoseg.evaluation.masks import LABEL_MAP, Prediction, raters_masks
from diffoseg.evaluation.measures import INDEPENDENT, REPRESENTATIVE, Estimate, marked_name, shown
from diffoseg.evaluation.runs import read_run
from diffoseg.evaluation.saved import SavedPredictions
from diffoseg.evaluation.selection import check_cases
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.io.regions import members
from diffoseg.metrics.mask_sets import MaskSets
from diffoseg.metrics.packing import join, pack
from diffoseg.model import Model
from diffoseg.outputs import Output
from diffoseg.report.closeups import close_ups
from diffoseg.report.comparison import GROUPS_FILE, TABLE_SUFFIXES, groups_csv, write_table
from diffoseg.report.pictures import as_file, as_png, side_by_side
from diffoseg.scoring.score import score
from diffoseg.utils.console import counted, log
from diffoseg.utils.files import write_json, write_text
from diffoseg.utils.names import case_id
from diffoseg.utils.tables import as_markdown

MEASURES = {
    INDEPENDENT: ("ged", "ged_unbiased", "hm_iou", "soft_dice", "rater_dice"),
    REPRESENTATIVE: ("ged", "hm_iou", "soft_dice"),
}
PLOT, FIGURE, _RESULTS = "ged-time.png", "masks.pdf", "results.json"
_TABLES = {kind: [kind + suffix for suffix in TABLE_SUFFIXES] for kind in MEASURES}
FILES = [*_TABLES[INDEPENDENT], *_TABLES[REPRESENTATIVE], GROUPS_FILE, PLOT, FIGURE, _RESULTS]

_FORMAT = 1
_SECONDS = {INDEPENDENT: "seconds_per_mask", REPRESENTATIVE: "seconds_per_representative_mask"}
_TIMED_CASES, _TIMED_SECONDS = 100, 20
_PICTURED_CASES, _PICTURED_SAMPLES = 5, 6
_ZOOMED = (
    "Zoomed to the raters' outlines. What a sample marks farther away is not shown or counted."
)


class Results:
    """Rows go in one at a time, and a table for each kind of sampling comes out."""

    def __init__(
        self, runner: FoldRunner, output: Output, kinds: Sequence[str], steps: int | None
    ) -> None:
        self._runner, self._fold, self._output, self._steps = runner, runner.folds[0], output, steps
        self._models: dict[str, Sequence[Model]] = {}
        self._saved: dict[str, Path] = {}
        self._scores: dict[str, dict[str, list[Path]]] = {kind: {} for kind in kinds}
        self._warnings: list[str] = []

    def warn(self, message: str) -> None:
        """Say it now, and keep it for the tables."""
        log.warning(message)
        self._warnings.append(message)

    def add(self, name: str, models: Sequence[Model]) -> None:
        """`models` has one for each fold."""
        self._models[name], steps = models, self._steps_of(models[0])
        for kind, scores in self._scores.items():
            out = self._output.working_folder() / kind / case_id(name)
            scores[name] = self._runner.score(name, models, out, steps, kind)
        if len(self._models) == 1:  # The first row's own level sets show what diffusion adds.
            level_sets = [
                Model(network, model.spec, model.path, model.training_patients)
                for model in models
                if (network := model.network.without_diffusion()) is not None
            ]
            if level_sets:
                self.add(name + LEVEL_SETS, level_sets)

    def add_saved(self, saved: SavedMasks) -> None:
        """These are always scored anew, because the files may have changed."""
        out = self._output.working_folder() / saved.sampling / case_id(saved.name)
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
        self._saved[saved.name] = saved.folder
        self._scores[saved.sampling][saved.name] = [out]

    def write(self) -> dict[str, Any]:
        """Write the tables and the figures, and return the content of results.json."""
        dataset = open_data(self._fold.data, self._fold.shared, real_only=True)
        by_id = {case.id: case for case in dataset.entries}
        cases = [by_id[name] for name in self._runner.fold_of]
        labels = next(iter(self._models.values()))[0].labels
        nothing = _ged_of_nothing(cases, labels, self._runner.convention)
        comparisons = {kind: self._compared(kind, nothing) for kind in self._scores}
        models = {name: self._conditions(own) for name, own in self._models.items()}
        # As many cases as fit in little memory.
        count = max(min(_TIMED_CASES, 2**27 // cases[0].load().image.size), 1)
        timed = [case.load() for case in cases[:: -(-len(cases) // count)]]
        seconds = {
            kind: {row: self._timed(row, timed, kind) for row in models} for kind in comparisons
        }
        content = {"format": _FORMAT, **comparisons, "models": models, "ged_of_nothing": nothing}
        content |= {_SECONDS[kind]: own for kind, own in seconds.items()}
        leakage = {run["name"]: run["leakage"] for c in comparisons.values() for run in c["runs"]}
        with self._output.writing(*_TABLES[REPRESENTATIVE], GROUPS_FILE) as scratch:
            if groups := groups_csv(comparisons[INDEPENDENT]):
                write_text(scratch / GROUPS_FILE, groups)
            for kind, comparison in comparisons.items():
                notes = self._notes(comparison, models, nothing)
                for table in _TABLES[kind]:
                    write_table(scratch / table, comparison, notes)
            (scratch / PLOT).write_bytes(as_png(lambda: ged_against_time(comparisons, seconds)))
            (scratch / FIGURE).write_bytes(self._masks(dataset, cases, labels, leakage))
            write_json(scratch / _RESULTS, content)
        return content

    def _steps_of(self, model: Model) -> int | None:
        return self._steps if model.config.network.kind == "paper" else None

    def _compared(self, kind: str, nothing: Estimate) -> Comparison:
        scores = self._scores[kind]
        runs = {
            row: read_run(scores[row]) for row in (*self._models, *self._saved) if row in scores
        }
        measured = {name for run in runs.values() for name in run.values}
        wanted = [name for name in (*MEASURES[kind], *self._runner.metrics) if name in measured]
        comparison = as_published(paired_comparison(runs, wanted), self._output)
        warnings = comparison["warnings"]
        warnings += self._warnings
        if self._saved:
            warnings.append(f"Saved masks, whose budget is not known: {', '.join(self._saved)}.")
        geds = {run["name"]: run["metrics"]["ged"]["mean"] for run in comparison["runs"]}
        if poor := [name for name, ged in geds.items() if ged > nothing["mean"] - 1e-6]:
            said = f"No better than predicting nothing: {', '.join(poor)}. Train for longer."
            warnings.append(said)
            log.warning(said if kind == INDEPENDENT else f"As {kind} sets: {said}")
        return comparison

    def _timed(self, row: str, cases: Sequence[Case], kind: str) -> float:
        """Seconds per mask."""
        model, count, times = self._models[row][0], self._runner.num_samples, []
        steps, evenly = self._steps_of(model), kind == REPRESENTATIVE
        # The first call sets up kernels and buffers, and is not counted.
        for case in (cases[0], *cases):
            started = time.perf_counter()
            model.sample_case(case, num_samples=count, steps=steps, representative=evenly)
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

    def _conditions(self, models: Sequence[Model]) -> dict[str, Any]:
        """None where the network has no such thing. Iterations are a mean over folds and seeds."""
        model, network = models[0], models[0].network
        stages = [stage for each in models for stage in read_record(each.path).stages]
        return {
            "preset": model.config.preset,
            "iterations": round(sum(stage["iterations"] for stage in stages) / len(models)),
            "batch_size": model.config.train.batch_size,
            "width": model.config.flat().get("network.width"),
            "steps": model.steps_or_default(self._steps_of(model)) if network.diffuses else None,
        }

    def _masks(
        self,
        dataset: Dataset,
        cases: list[CaseFiles],
        labels: Sequence[int],
        leakage: dict[str, str],
    ) -> bytes:
        """A PDF of cases that are evenly spaced in the data's order, so that none is picked."""
        fold_of, files, pictured = self._runner.fold_of, {}, []
        for row, folder in self._saved.items():
            found = SavedPredictions.find(folder, dataset).only(fold_of)
            files[row] = found.listed(labels, check_cases(dataset, cases).legend)
        for number in range(count := min(_PICTURED_CASES, len(cases))):
            case = cases[(2 * number + 1) * len(cases) // (2 * count)].load()
            panels = list(raters_masks(case, labels).items())
            # Several structures would be too many for one tile, so they take turns.
            structure, raters = panels[number % len(panels)]
            samples = {}
            for row, models in self._models.items():
                model = models[fold_of[case.id]]
                steps, seed = self._steps_of(model), self._fold.seed
                drawn = model.sample_case(
                    case, num_samples=_PICTURED_SAMPLES, steps=steps, seed=seed
                )
                own = Prediction(pack(drawn.numpy(), len(labels)), {})
                if structure != LABEL_MAP:
                    own = own.of_classes(members(labels, case.structure_names)[structure])
                samples[row] = own.samples
            for row, listed in files.items():
                own = listed[case.id].read(case, labels, dataset.options)[structure]
                samples[row] = own.samples[:_PICTURED_SAMPLES]
            title, masks = ", ".join(filter(None, [case.id, structure])), join([*samples.values()])
            rows = close_ups(
                title, case.image, raters, masks, slices=1, of_methods=True, labels=labels
            )
            pictured.append(rows[-1])
        methods = {marked_name(row, leakage[row]): len(own) for row, own in samples.items()}
        figure = partial(side_by_side, pictured, methods, dataset.raters, note=_ZOOMED, ink="black")
        return as_file(figure, format="pdf", dpi=300, metadata={"CreationDate": None})


def ged_against_time(
    comparisons: Mapping[str, Any], seconds: Mapping[str, Mapping[str, float]]
) -> Figure:
    """A panel for each kind of sampling, so that the two are not read against each other."""

    style.use("dark_background")  # For this figure alone, as `as_png` restores the settings.
    figure = Figure((9, 3.8), layout="constrained")
    panels = figure.subplots(1, len(comparisons), sharey=True, squeeze=False)[0]
    for axes, (sampling, comparison) in zip(panels, comparisons.items(), strict=True):
        times = seconds[sampling]
        narrow = max(times.values()) < 100 * min(times.values())
        for run, marker in zip(comparison["runs"], cycle("osD^vPX*h")):
            if run["name"] not in times:
                continue
            ged, name = run["metrics"]["ged"], run["name"]
            label = textwrap.fill(marked_name(name, run["leakage"]), 24)
            reach = None
            if ged["low"] is not None:
                reach = [[ged["mean"] - ged["low"]], [ged["high"] - ged["mean"]]]
            axes.errorbar(1000 * times[name], ged["mean"], reach, fmt=marker, label=label)
        samples = comparison["runs"][0]["samples"]
        axes.set(xscale="log", xlabel="Milliseconds per mask")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if narrow else (1,)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_title(f"{samples} {sampling} samples")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("GED with its 95% interval (lower is better)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def _ged_of_nothing(cases: Sequence[CaseFiles], labels: Sequence[int], convention: str) -> Estimate:
    def of(case: Case) -> tuple[float, int]:
        panels = [join(list(own.values())) for own in raters_masks(case, labels).values()]
        empty = (replace(panel, bits=0 * panel.bits[:, :1]) for panel in panels)
        pairs = zip(empty, panels, strict=True)
        return sum(MaskSets(*pair, convention).ged().mean() for pair in pairs), len(panels)

    totals, counts = np.array([of(case.load()) for case in cases]).T[..., None]
    return Bootstrap([case.patient for case in cases], totals, counts).estimate(0)
