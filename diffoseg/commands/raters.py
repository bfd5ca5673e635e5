"""`raters`: how the raters agree, with no model."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg import __version__
from diffoseg.data.case import Case
from diffoseg.data.cohort import open_data
from diffoseg.data.io.writing import write_map, write_mask
from diffoseg.data.listing import full_path
from diffoseg.data.options import data_options
from diffoseg.evaluation.measures import FUSIONS
from diffoseg.evaluation.report.agreement import agreement_page
from diffoseg.evaluation.report.gallery import Gallery, close_ups
from diffoseg.evaluation.score_table import CaseScores, ScoreTable
from diffoseg.evaluation.scored_case import case_info, packed_raters
from diffoseg.evaluation.selection import labels_of, select_cases
from diffoseg.evaluation.statistics import Bootstrap
from diffoseg.metrics.agreement import Staple, fleiss_kappa, staple
from diffoseg.metrics.overlap import Overlap
from diffoseg.metrics.packing import PackedMasks, join, majority
from diffoseg.utils.console import progress
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath, atomic, check_output, write_json, write_text
from diffoseg.utils.settings import Overrides
from diffoseg.utils.tables import as_csv

_FORMAT = 1
_RESULTS = ["raters.json", "cases.csv", "report.html"]
_DISPUTED_LISTED, _DISPUTED_DRAWN = 20, 6
_DICE = ("metrics", "dice")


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
    folder = check_output(out, [*_RESULTS, *fusions], force=force)
    cohort = open_data(data, data_options(overrides), real_only=True)
    entries = select_cases(cohort, split)
    labels = labels_of(cohort)
    score_table, gallery = ScoreTable(), Gallery(_DISPUTED_DRAWN)
    with ExitStack() as stack:
        targets = {name: stack.enter_context(atomic(folder / name)) for name in fusions}
        for entry in progress(entries, "Comparing raters"):
            case = entry.load()
            masks = packed_raters(case, cohort.raters, labels)
            panel = join(list(masks.values()))
            estimate = staple(panel)
            record = _measure(panel, list(masks), estimate, labels)
            score_table.add(case_info(entry, masks), record)
            _write_fused(targets, case, panel, estimate, labels)
            if _DICE in record.scores:
                title = f"{entry.id}, Dice {record.mean(_DICE):.3f}"
                draw = partial(close_ups, title, case.image, masks)
                gallery.offer(entry.id, _dispute(record.mean(_DICE), panel), draw)
        if _DICE not in score_table.columns:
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
            "warnings": list(cohort.warnings),
            "source": source,
            "raters": list(cohort.raters),
            "ranked": cohort.ranked,
            "labels": list(labels),
            "classes": {},
            **score_table.estimates(keys),
            "outlier": _outlier(score_table, cohort.raters),
            "most_disputed": _most_disputed(score_table, gallery),
        }
        page = agreement_page(content, gallery.highest())
    write_text(folder / "cases.csv", as_csv(score_table.table(keys, {})))
    write_text(folder / "report.html", page)
    write_json(folder / "raters.json", content)
    return content


def _measure(
    panel: PackedMasks, names: Sequence[str], estimate: Staple, labels: Sequence[int]
) -> CaseScores:
    record = CaseScores(labels)
    if len(panel) < 2:
        return record
    overlap, volumes = Overlap.of(panel, panel), panel.volumes()
    dice = overlap.dice()
    marked_dice = np.where(overlap.total > 0, dice, np.nan)
    others = ~np.eye(len(panel), dtype=bool)
    record.put(_DICE, dice[:, others].mean(1))
    record.put(("metrics", "dice_marked"), marked_dice[:, others])
    record.put(("metrics", "fleiss_kappa"), *fleiss_kappa(panel))
    for own, name in enumerate(names):
        usual = volumes[:, others[own]].mean(1)
        record.put(("by_rater", name, "dice"), dice[:, own, others[own]].mean(1))
        record.put_ratio(("by_rater", name, "volume_bias"), volumes[:, own] - usual, usual)
        record.put(("by_rater", name, "sensitivity"), estimate.sensitivity[:, own])
        record.put(("by_rater", name, "specificity"), estimate.specificity[:, own])
        for other in np.flatnonzero(others[own]).tolist():
            record.put(("pairwise_dice", name, names[other]), dice[:, own, other])
    return record


def _dispute(dice: float, panel: PackedMasks) -> float:
    # Many cases tie, as when one rater alone marks something. Then the larger lesion comes first.
    return 1 - dice - 1e-9 / (1 + panel.volumes().sum())


def _most_disputed(score_table: ScoreTable, gallery: Gallery) -> list[dict[str, Any]]:
    totals, counts = score_table.values([_DICE])
    row = {case.id: index for index, case in enumerate(score_table.cases)}
    return [
        {"case": case, "dice": float(totals[row[case], 0] / counts[row[case], 0])}
        for case in gallery.ranking()[:_DISPUTED_LISTED]
    ]


def _outlier(score_table: ScoreTable, raters: Sequence[str]) -> dict[str, Any] | None:
    """Who agrees least with the others, and how far below the next. Two raters have no outlier."""
    names = [name for name in raters if ("by_rater", name, "dice") in score_table.columns]
    if len(names) < 3:
        return None
    bootstrap = Bootstrap(
        score_table.patients, *score_table.values([("by_rater", n, "dice") for n in names])
    )
    lowest, following, *_ = np.argsort(bootstrap.means, kind="stable")
    gap = bootstrap.difference(following, lowest)
    return {"rater": names[lowest], "next": names[following], "gap": gap}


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
