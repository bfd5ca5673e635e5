"""What `evaluate` and `score` write: scores.json, cases.csv, and a report that pictures cases."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from diffoseg import __version__
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.listing import full_path
from diffoseg.evaluation.authorship import Leakage
from diffoseg.evaluation.masks import Prediction, raters_masks
from diffoseg.evaluation.measures import (
    FORMAT,
    GROUPED,
    LEAK_NOTES,
    MARKED_BY,
    MEASURES,
    SCORES_FILE,
    measure_named,
)
from diffoseg.evaluation.per_case import GED, ScoredCase, ScoringOptions, score_case, user_measures
from diffoseg.evaluation.statistics import few_patients
from diffoseg.evaluation.subgroups import split_scores, splittable
from diffoseg.evaluation.table import CaseScores, Key, ScoreTable, rounded, section_of
from diffoseg.metrics.features import is_feature
from diffoseg.outputs import Output, ResultKind, beside
from diffoseg.report.closeups import CloseUp, Gallery, close_ups
from diffoseg.report.pages import scores_page
from diffoseg.utils.console import log
from diffoseg.utils.defaults import TOLERANCE
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import write_json, write_text
from diffoseg.utils.problems import some
from diffoseg.utils.tables import as_csv

RESULTS = [SCORES_FILE, "cases.csv", "report.html"]
SCORES = ResultKind("scores", beside(*RESULTS))
_SECTIONS = ("references", "differences", "cross_rater", "reliability", "classes", "structures")

Draw = Callable[[], Sequence[CloseUp]]


@dataclass
class Results:
    """Cases go in one at a time. `warnings` starts with those that have been logged already."""

    cohort: Dataset
    scoring: ScoringOptions
    leakage: Leakage
    warnings: list[str]

    def __post_init__(self) -> None:
        self._table, self._cases = ScoreTable(), list[ScoredCase]()
        self._has_one_unit = True
        # A case that nobody marked is too easy to be a best case, so those are only a fallback.
        self._gallery, self._unmarked = Gallery(), Gallery()
        self.warn(*self.leakage.warnings)

    def warn(self, *messages: str) -> None:
        """Say it now, and keep it for the report."""
        for message in messages:
            log.warning(message)
        self.warnings += messages

    def score(
        self, entry: CaseFiles, case: Case, masks: Mapping[str, Prediction], as_read: Case
    ) -> tuple[ScoredCase, Draw]:
        """With what pictures its worst structure. It keeps nothing, so any process may call it."""
        raters = raters_masks(case, self.scoring.labels)
        drawn = raters if as_read is case else raters_masks(as_read, self.scoring.labels)
        scored = score_case(entry, case, raters, masks, self.scoring, drawn)
        name = max(scored.geds, key=scored.geds.__getitem__)
        title = ", ".join(filter(None, [entry.id, name, f"GED {scored.geds[name]:.3f}"]))
        shown = (case.image, raters[name], masks[name].samples, masks[name].prompted)
        return scored, partial(close_ups, title, *shown, labels=self.scoring.labels)

    def keep(self, case: ScoredCase, draw: Draw) -> None:
        """`draw` is called only if the gallery wants the case."""
        self._table.add(case.info, case.scores)
        self._cases.append(replace(case, scores=CaseScores()))  # The table holds them compactly.
        self._has_one_unit &= case.unit == self._cases[0].unit
        if not self._has_one_unit and self.scoring.tolerance != TOLERANCE:
            raise DiffosegError(
                f"with {case.info.id}, the cases mix millimetres with pixels, or slices with "
                "volumes, so no tolerance fits all.",
                "Leave --tolerance out, or score each kind of case alone.",
            )
        gallery = self._unmarked if case.info.groups[MARKED_BY] == "0" else self._gallery
        gallery.offer(case.info.id, case.scores.mean(GED), draw)

    def write(self, output: Output, scored: Path, split: str, **about: Any) -> dict[str, Any]:
        """`scored` is the model, or the folder of masks. Returns the content of scores.json."""
        table, keys, first = self._table, self._keys(), self._cases[0]
        estimates = table.estimates(keys)
        own = user_measures(self.scoring.metrics)
        measures = [name for name in (*MEASURES, *own) if name in estimates["metrics"]]
        if undefined := [name for name in own if all(key[-1] != name for key in keys)]:
            self.warn(f"These metrics were NaN in every case: {some(undefined)}.")
        self.warn(*few_patients(len(set(table.patients))))
        groups = self._groups([name for name in GROUPED if name in measures])
        if first.prompts and "rater_dice" not in measures:
            self.warn(
                f"The prompts ({some(first.prompts)}) are not among the data's raters "
                f"({some(self.cohort.raters)}), so there is no Dice by identity."
            )
        source = {"name": telling_name(scored), "data": full_path(self.cohort.path).name}
        unit, dims = first.unit if self._has_one_unit else (None, None)
        scores = {
            "format": FORMAT,
            "cases": len(table.cases),
            "patients": len(set(table.patients)),
            "samples": first.samples,
            "sampling": self.scoring.sampling,
            "convention": self.scoring.convention,
            "leakage": self.leakage.overall,
            "warnings": self.warnings,
            "metrics": {name: estimates["metrics"][name] for name in measures},
            "source": {**source, "split": split, **about, "diffoseg": __version__},
            "raters": list(self.cohort.raters),
            "prompts": list(first.prompts),
            "labels": [int(label) for label in self.scoring.labels],
            "unit": unit,
            "spatial_dims": dims,
            "tolerance": float(self.scoring.tolerance),
            **{name: estimates.get(name, {}) for name in _SECTIONS},
            "groups": groups,
            "per_case": self._per_case(measures, set(groups) - {MARKED_BY}),
        }
        page = scores_page(scores, (self._gallery or self._unmarked).thirds())
        with output.writing() as folder:
            write_text(folder / "cases.csv", self._csv(keys, scores))
            write_text(folder / "report.html", page)
            write_json(folder / SCORES_FILE, scores)
        return scores

    def _csv(self, keys: list[Key], scores: dict[str, Any]) -> str:
        columns: list[Key] = [("metrics", name) for name in scores["metrics"]]
        columns += [key for key in keys if key[0] != "metrics" and section_of(key) != "reliability"]
        constants = {name: scores[name] for name in ("convention", "samples", "sampling")}
        rows = self._table.table(columns, constants)
        notes = [LEAK_NOTES.get(self.leakage.of(case.id), "") for case in self._table.cases]
        noted = zip(rows, ["leakage", *notes], strict=True)
        return as_csv([[*row, note] for row, note in noted])

    def _keys(self) -> list[Key]:
        keys = list(self._table.columns)
        if len(self.scoring.labels) > 2 or len({k[1] for k in keys if k[0] == "structures"}) > 1:
            # A liver's density averaged with a lung's is that of nothing.
            metrics = (self.scoring.metrics or {}).items()
            features = user_measures({name: own for name, own in metrics if is_feature(own)})
            keys = [key for key in keys if not (key[0] == "metrics" and key[1] in features)]
        if self._has_one_unit:
            return keys
        self.warn(
            "The cases mix millimetres with pixels, or slices with volumes, "
            "so surface distances and volume CRPS are left out."
        )
        return [key for key in keys if "cross_rater" in key or not measure_named(key[-1]).unit]

    def _groups(self, measures: list[str]) -> dict[str, Any]:
        ways, scores = self._table.groupings, self._table.by_measure(measures)
        names, warnings = splittable(ways)
        self.warn(*warnings)
        patients = self._table.patients
        return {n: split_scores(patients, ways[n], scores, binned=n != MARKED_BY) for n in names}

    def _per_case(self, measures: list[str], attributes: set[str]) -> dict[str, Any]:
        """What `compare` needs, so that scores.json can travel alone."""
        compared = [name for name in measures if name not in MEASURES or MEASURES[name].better]
        totals, counts = self._table.values([("metrics", name) for name in compared])
        return {
            "case": [case.id for case in self._table.cases],
            "patient": self._table.patients,
            "fingerprint": [case.fingerprint for case in self._cases],
            "sizes": [case.sizes for case in self._cases],
            "attributes": {n: own for n, own in self._table.groupings.items() if n in attributes},
            "total": {n: [rounded(v) for v in t] for n, t in zip(compared, totals.T, strict=True)},
            "count": dict(zip(compared, counts.T.astype(int).tolist(), strict=True)),
        }


def telling_name(path: Path) -> str:
    """The folder's name, after its parents' where it only counts folds or seeds, as "0" does."""
    parts = list(full_path(path).parts[1:])
    name = parts[-1:]
    while len(name) < len(parts) and re.fullmatch(r"(?i)(fold|seed|run|[-_ \d])*\d", name[0]):
        name = parts[-len(name) - 1 :]
    return "/".join(name)
