"""`diffoseg reports`: score candidate reports against their references."""

from contextlib import ExitStack, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

from diffoseg import __version__
from diffoseg.io.raster import about
from diffoseg.outputs import Output, ResultKind
from diffoseg.report_scoring import tables
from diffoseg.report_scoring.criteria import criteria_named
from diffoseg.report_scoring.findings import Reader
from diffoseg.report_scoring.pairs import Source, read_pairs
from diffoseg.report_scoring.scoring import Scorer
from diffoseg.report_scoring.statistics import COMPARED, agreement, systems_compared
from diffoseg.report_scoring.vocabulary import additions_in, vocabulary_with
from diffoseg.utils.console import counted, log, progress
from diffoseg.utils.defaults import CRITERIA
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, write_json, write_text
from diffoseg.utils.problems import some
from diffoseg.utils.tables import as_csv

SCORES, SUMMARY, TABLE, PAGE = FILES = ("scores.csv", "summary.json", "table.tex", "report.html")
_KIND = ResultKind("report scores", lambda _: ())
_FORMAT = 1


def reports(
    pairs: Source,
    out: StrPath | None = None,
    *,
    criteria: StrPath | None = None,
    vocabulary: StrPath | None = None,
    model: StrPath | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Score chest X-ray reports, and say what is wrong with each. No text leaves the machine.

    Args:
        pairs: A table with the columns `reference` and `candidate`, or its rows as mappings, or
            (reference, candidate) pairs. `id`, `system`, `patient`, `rating_NAME` and
            `errors_NAME` are optional.
        out: A folder for scores.csv, summary.json, table.tex and report.html.
        criteria: "radcliq", which is the default, "mrscore", or a file.
        vocabulary: A file of further findings and phrases.
        model: What `scorer` has trained. It brings its own criteria and vocabulary.

    Returns:
        The content of summary.json, with `systems` and `agreement`, and the rows of scores.csv
        under `scores`. A pair that cannot be judged has None for its score.

    Example:
        >>> (row,) = diffoseg.reports([("No pleural effusion.", "Pleural effusion.")])["scores"]
        >>> row["score"], row["false_finding"]
        (50.0, 1.0)
    """
    with ExitStack() as stack:
        if out is not None:
            output = stack.enter_context(Output(out, _KIND, force=force))
            given = (pairs, criteria, vocabulary)
            output.replace(
                FILES, inputs=[path for path in given if isinstance(path, str | PathLike)]
            )
        read, rated = read_pairs(pairs), set[str]()
        if model is None:
            reader = Reader(vocabulary_with(additions_in(vocabulary), vocabulary))
            scorer = Scorer(reader, criteria_named(criteria or CRITERIA[0], reader.vocabulary))
        else:
            from diffoseg.report_scoring.learnt import load_scorer, rated_key  # Imports PyTorch.

            scorer, seen = load_scorer(Path(model))
            rated = {pair.patient for pair in read if rated_key(pair) in seen}
            own = scorer.reader.vocabulary
            if vocabulary or (criteria and criteria_named(criteria, own) != scorer.criteria):
                cause = "has its own criteria and vocabulary."
                raise DiffosegError(cause, "Leave those out, or train a scorer with them.", model)
        with about(Path(pairs)) if isinstance(pairs, str | PathLike) else nullcontext():
            rows = [scorer.row(pair) for pair in progress(read, "Scoring")]
            systems, warnings = systems_compared(read, rows, [*COMPARED, *scorer.criteria.names])
        if unscored := [row["id"] for row in rows if row["score"] is None]:
            warnings.append(
                f"Not scored: {counted(len(unscored), 'pair')} whose reference could not be read "
                f"as a chest report in English ({some(unscored, 4)})."
            )
        if rated:
            warnings.append(
                f"The agreement leaves out {counted(len(rated), 'patient')} whose ratings the "
                "scorer was fitted to."
            )
        fair = [
            n
            for n, row in enumerate(rows)
            if row["score"] is not None and read[n].patient not in rated
        ]
        scores = {name: [sign * rows[n][name] for n in fair] for name, sign in COMPARED.items()}
        summary = {
            "format": _FORMAT,
            "diffoseg": __version__,
            "criteria": scorer.criteria.model_dump(mode="json"),
            "checks": scorer.criteria.are_checks,
            "model": model and Path(model).resolve().name,
            "systems": systems,
            "agreement": agreement([read[n] for n in fair], scores),
            "warnings": warnings,
        }
        for warning in warnings:
            log.warning(warning)
        if out is not None:
            with output.writing() as folder:
                write_text(
                    folder / SCORES, as_csv([[*rows[0]], *([*row.values()] for row in rows)])
                )
                write_json(folder / SUMMARY, summary)
                write_text(folder / TABLE, tables.latex(summary))
                write_text(folder / PAGE, tables.page(summary, read, rows))
    return summary | {"scores": rows}
