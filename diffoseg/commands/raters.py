"""`raters`: how the raters agree, with no model."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg import __version__
from diffoseg.data.case import Case, files_of
from diffoseg.data.cohort import open_data
from diffoseg.data.io.writing import write_map, write_mask
from diffoseg.data.listing import full_path
from diffoseg.data.options import data_options
from diffoseg.evaluation.agreement import (
    DICE,
    agreement_scores,
    dispute,
    most_disputed,
    outlier,
    personal_style,
)
from diffoseg.evaluation.report.agreement import agreement_page
from diffoseg.evaluation.report.gallery import Gallery, close_ups
from diffoseg.evaluation.score_table import ScoreTable
from diffoseg.evaluation.scored_case import case_info, packed_raters
from diffoseg.evaluation.selection import check_cases, select_cases
from diffoseg.metrics.fusion import Staple, majority, staple
from diffoseg.metrics.packing import PackedMasks, join
from diffoseg.utils.console import progress
from diffoseg.utils.defaults import FUSIONS
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath, write_json, write_text
from diffoseg.utils.outputs import Output, ResultKind, beside
from diffoseg.utils.settings import Overrides
from diffoseg.utils.tables import as_csv

_FORMAT = 1
_RESULTS = ["raters.json", "cases.csv", "report.html"]
_AGREEMENT = ResultKind("agreement report", beside(*_RESULTS, *(f"{name}/*" for name in FUSIONS)))
_DISPUTED_DRAWN = 6


def raters(
    data: StrPath,
    *,
    out: StrPath,
    split: str = "all",
    write: Sequence[str] = (),
    force: bool = False,
    overrides: Overrides | None = None,
) -> dict[str, Any]:
    """Measure the raters' agreement. Writes report.html, cases.csv and raters.json into `out`.

    Args:
        write: Any of "majority", "staple" and "mean". Each gives `out/<name>/<case>` files.
        overrides: `data.` settings.

    Returns:
        The content of raters.json.
    """
    fusions = list(dict.fromkeys([write] if isinstance(write, str) else write))
    for name in fusions:
        if name not in FUSIONS:
            raise DiffosegError(f"{name!r} is not a kind of fused mask.", suggest(name, FUSIONS))
    with Output(out, _AGREEMENT, force=force) as output:
        cohort = open_data(data, data_options(overrides), real_only=True)
        output.protect(files_of(cohort.entries))
        output.claim([*_RESULTS, *fusions])
        output.retire(fusions)
        output.holding = True  # Fused masks of only some cases are no result.
        entries = select_cases(cohort, split)
        labels, warnings = check_cases(cohort, entries)
        score_table, gallery = ScoreTable(), Gallery(_DISPUTED_DRAWN)
        for entry in progress(entries, "Comparing raters"):
            case = entry.load()
            masks = packed_raters(case, cohort.raters, labels)
            panel = join(list(masks.values()))
            estimate = staple(panel)
            scores = agreement_scores(panel, list(masks), estimate, labels)
            score_table.add(case_info(entry, masks), scores)
            with output.writing() as folder:
                targets = {name: folder / name for name in fusions}
                _write_fused(targets, case, panel, estimate, labels)
            if DICE in scores.values:
                title = f"{entry.id}, Dice {scores.mean(DICE):.3f}"
                draw = partial(close_ups, title, case.image, masks)
                gallery.offer(entry.id, dispute(scores.mean(DICE), panel), draw)
        if DICE not in score_table.columns:
            raise DiffosegError(
                "no case has masks by two raters, so there is no agreement to measure.",
                "Add a second rater's masks.",
                cohort.path,
            )
        keys = list(score_table.columns)
        source = {"data": full_path(cohort.path).name, "split": split, "diffoseg": __version__}
        content = {
            "format": _FORMAT,
            "cases": len(entries),
            "patients": len(set(score_table.patients)),
            "warnings": list(warnings),
            "source": source,
            "raters": list(cohort.raters),
            "ranked": cohort.ranked,
            "labels": list(labels),
            "classes": {},
            **score_table.estimates(keys),
            "outlier": outlier(score_table, cohort.raters),
            "personal_style": personal_style(score_table, cohort.raters),
            "most_disputed": most_disputed(score_table, gallery),
        }
        page = agreement_page(content, gallery.highest())
        with output.writing() as folder:
            write_text(folder / "cases.csv", as_csv(score_table.table(keys, {})))
            write_text(folder / "report.html", page)
            write_json(folder / "raters.json", content)
    return content


def _write_fused(
    targets: Mapping[str, Path],
    case: Case,
    panel: PackedMasks,
    estimate: Staple,
    labels: Sequence[int],
) -> None:
    values = np.array(labels, dtype=np.min_scalar_type(max(labels)))
    if "majority" in targets:
        write_mask(targets["majority"] / case.id, values[majority(panel).labels(0)], case.geometry)
    if "staple" in targets:
        write_mask(targets["staple"] / case.id, values[estimate.mask], case.geometry)
    if "mean" in targets:
        shown = labels[1:] if len(labels) == 2 else labels
        shares = np.zeros((len(shown), *panel.shape), np.float32)
        for share, label in zip(shares, shown, strict=True):
            for mask in case.masks.values():
                share += mask == label
        shares /= len(case.masks)
        write_map(targets["mean"] / case.id, shares, case.geometry)
