"""The results of `evaluate` and `score`: cases go in one at a time, and three files come out."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffoseg import __version__
from diffoseg.data.listing import full_path
from diffoseg.evaluation.authorship import Leakage
from diffoseg.evaluation.groups import MARKED_BY, MOST_GROUPS, split_scores
from diffoseg.evaluation.measures import DISTANCES, FORMAT, LEAK_NOTES, MEASURES, SCORES_FILE
from diffoseg.evaluation.per_case import ScoringOptions
from diffoseg.evaluation.scored_case import GED, ScoredCase
from diffoseg.evaluation.statistics import few_patients
from diffoseg.evaluation.table import Key, ScoreTable, rounded
from diffoseg.metrics.overlap import check_convention
from diffoseg.report.closeups import Gallery
from diffoseg.report.pages import scores_page
from diffoseg.utils.console import log
from diffoseg.utils.defaults import TOLERANCE
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import write_json, write_text
from diffoseg.utils.outputs import Output, ResultKind, beside
from diffoseg.utils.problems import some
from diffoseg.utils.tables import as_csv

RESULTS = [SCORES_FILE, "cases.csv", "report.html"]
SCORES = ResultKind("scores", beside(*RESULTS))


def check_options(convention: str, tolerance: float) -> None:
    check_convention(convention)
    if not 0 <= tolerance < math.inf:
        raise DiffosegError(f"the tolerance is {tolerance}.", "Pass a distance of 0 or more.")


class Results:
    def __init__(
        self,
        raters: Sequence[str],
        scoring: ScoringOptions,
        leakage: Leakage,
        warnings: Sequence[str] = (),
    ) -> None:
        self.raters, self.scoring, self.leakage = raters, scoring, leakage
        self.warnings = list(warnings)
        for warning in leakage.warnings:
            self.warn(warning)
        self._table = ScoreTable()
        self._samples = 0
        self._prompts: dict[str, None] = {}
        self._units: set[tuple[str, int]] = set()
        self._fingerprints: list[str] = []
        self._sizes: list[str] = []
        # A case that nobody marked is too easy to be a best case, so those are only a fallback.
        self._gallery, self._unmarked = Gallery(), Gallery()

    def warn(self, message: str) -> None:
        """Say it now, and keep it for the report."""
        log.warning(message)
        self.warnings.append(message)

    def add(self, case: ScoredCase) -> None:
        self._table.add(case.info, case.scores)
        self._samples = case.samples
        self._prompts |= dict.fromkeys(case.prompts)
        self._units.add(case.unit)
        if len(self._units) > 1 and self.scoring.tolerance != TOLERANCE:
            raise DiffosegError(
                f"with {case.info.id}, the cases mix millimetres with pixels, or slices with "
                "volumes, so no tolerance fits all.",
                "Leave --tolerance out, or score each kind of case alone.",
            )
        self._fingerprints.append(case.fingerprint)
        self._sizes.append(case.sizes)
        gallery = self._unmarked if case.info.groups[MARKED_BY] == "0" else self._gallery
        gallery.offer(case.info.id, case.scores.mean(GED), case.draw)

    def finish(self, output: Output, source: dict[str, Any]) -> dict[str, Any]:
        """Write the results, and return the content of scores.json."""
        score_table = self._table
        keys = self._keys()
        estimates = score_table.estimates(keys)
        own = list(self.scoring.user_metrics)
        measures = [name for name in (*MEASURES, *own) if name in estimates["metrics"]]
        if undefined := [name for name in own if name not in measures]:
            self.warn(f"These metrics were NaN in every case: {some(undefined)}.")
        groups, skipped = split_scores(score_table, measures)
        self._warn_of_limits(skipped, "rater_dice" in measures)
        unit, dims = next(iter(self._units)) if len(self._units) == 1 else (None, None)
        scores = {
            "format": FORMAT,
            "cases": len(score_table.cases),
            "patients": len(set(score_table.patients)),
            "samples": self._samples,
            "sampling": self.scoring.sampling,
            "convention": self.scoring.convention,
            "leakage": self.leakage.overall,
            "warnings": self.warnings,
            "metrics": {name: estimates["metrics"][name] for name in measures},
            "source": {**source, "diffoseg": __version__},
            "raters": list(self.raters),
            "prompts": list(self._prompts),
            "labels": [int(label) for label in self.scoring.labels],
            "unit": unit,
            "spatial_dims": dims,
            "tolerance": self.scoring.tolerance,
            **{name: estimates[name] for name in ("references", "cross_rater", "reliability")},
            "classes": estimates.get("classes", {}),
            "structures": estimates.get("structures", {}),
            "groups": groups,
            "per_case": self._per_case(measures),
        }
        columns: list[Key] = [("metrics", name) for name in measures]
        columns += [key for key in keys if key[0] != "metrics" and not _is_reliability(key)]
        constants = {name: scores[name] for name in ("convention", "samples", "sampling")}
        rows = score_table.table(columns, constants)
        notes = [LEAK_NOTES.get(self.leakage.of(case.id), "") for case in score_table.cases]
        table = as_csv([[*row, note] for row, note in zip(rows, ["leakage", *notes], strict=True)])
        page = scores_page(scores, (self._gallery or self._unmarked).thirds())
        with output.writing() as folder:
            write_text(folder / "cases.csv", table)
            write_text(folder / "report.html", page)
            write_json(folder / SCORES_FILE, scores)
        return scores

    def _keys(self) -> list[Key]:
        if len(self._units) == 1:
            return list(self._table.columns)
        self.warn(
            "The cases mix millimetres with pixels, or slices with volumes, "
            "so surface distances and volume CRPS are left out."
        )
        return [k for k in self._table.columns if "cross_rater" in k or k[-1] not in DISTANCES]

    def _warn_of_limits(self, skipped: list[str], has_rater_dice: bool) -> None:
        patients = len(set(self._table.patients))
        for warning in few_patients(patients):
            self.warn(warning)
        if skipped:
            self.warn(
                f"Scores are not split by {some(skipped)}: there are over {MOST_GROUPS} values. "
                "Put them into bands."
            )
        if self._prompts and not has_rater_dice:
            self.warn(
                f"The prompts ({some(list(self._prompts))}) are not among the data's raters "
                f"({some(list(self.raters))}), so there is no Dice by identity."
            )

    def _per_case(self, measures: list[str]) -> dict[str, Any]:
        """What `compare` needs, so that scores.json can travel alone."""
        compared = [name for name in measures if name not in MEASURES or MEASURES[name].better]
        totals, counts = self._table.values([("metrics", name) for name in compared])
        return {
            "case": [case.id for case in self._table.cases],
            "patient": self._table.patients,
            "fingerprint": self._fingerprints,
            "sizes": self._sizes,
            "total": {n: [rounded(v) for v in t] for n, t in zip(compared, totals.T, strict=True)},
            "count": dict(zip(compared, counts.T.astype(int).tolist(), strict=True)),
        }


def _is_reliability(key: Key) -> bool:
    return key[2 if key[0] in ("classes", "structures") else 0] == "reliability"


def telling_name(path: Path) -> str:
    """The folder's name, after its parents' where it only counts folds or seeds, as "0" does."""
    parts = list(full_path(path).parts[1:])
    name = parts[-1:]
    while len(name) < len(parts) and re.fullmatch(r"(?i)(fold|seed|run|[-_ \d])*\d", name[0]):
        name = parts[-len(name) - 1 :]
    return "/".join(name)
