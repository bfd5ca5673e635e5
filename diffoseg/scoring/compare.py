"""`compare`: paired differences between scored runs, and the table for a paper."""

from collections.abc import Sequence
from pathlib import Path

from diffoseg.evaluation.comparison import Comparison, paired_comparison
from diffoseg.evaluation.runs import Run, RunPaths, read_run
from diffoseg.outputs import Output, ResultKind
from diffoseg.report.comparison import (
    GROUPS_FILE,
    check_table_path,
    groups_csv,
    is_table,
    write_table,
)
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, write_text


def compare(
    *runs: RunPaths,
    out: StrPath | None = None,
    measures: Sequence[str] | None = None,
    force: bool = False,
) -> Comparison:
    """Tabulate scored runs, and set each later one against the first, case by case.

    Args:
        runs: Each is a scores.json, its folder, or several of them to pool: a list, or a folder
            above them. Pooled folds add their cases, and pooled seeds are averaged by case.
        out: A file for the table, ending in .md, .csv or .tex. If the cases have attributes,
            groups.csv is written beside it.
        measures: Keys of `metrics` in scores.json. The headline ones by default.

    Returns:
        `cases`, `patients`, `convention`, `sampling`, `warnings` and `runs`. Each run has its
        `name`, `files`, `samples`, `leakage`, `metrics` and `groups`. Each later run has
        `differences` from the first, with a `verdict`.

    Example:
        >>> data = diffoseg.data.write_phantoms("few", cases=3, shape=(32, 32))
        >>> for seed in (0, 1):
        ...     _ = diffoseg.evaluate("diffoseg-demo/run", data, out=f"seed{seed}", seed=seed)
        >>> "verdict" in diffoseg.compare("seed0", "seed1")["runs"][1]["differences"]["ged"]
        True
    """
    if not runs:
        raise DiffosegError("there is nothing to compare.", "Pass one or more scored runs.")
    if out is not None:
        check_table_path(Path(out))
    scored = [read_run(paths) for paths in runs]
    if len(scored) == 1 and len(scored[0].files) > 1:
        count = len(scored[0].files)
        log.info(f"Pooling {count} runs as one. To compare them, give each as its own argument.")
    comparison = paired_comparison(dict(zip(_names(scored), scored, strict=True)), measures)
    if out is not None:
        path = Path(out)
        with Output(path.parent, ResultKind("table", _tables), force=force) as output:
            output.update([path.name])
            if groups := groups_csv(comparison):
                output.update([name := _groups_file(path, groups, output)], force=True)
                log.info(f"Each group's scores are in {path.with_name(name)}.")
            with output.writing() as folder:
                write_table(folder / path.name, comparison)
                if groups:
                    write_text(folder / name, groups)
    return comparison


def _groups_file(table: Path, content: str, output: Output) -> str:
    """groups.csv, unless that may belong to another table in the folder."""
    usual, own = table.with_name(GROUPS_FILE), table.with_name(f"{table.stem}-{GROUPS_FILE}")
    others = {Path(name).stem for name in output.earlier()} - {table.stem, usual.stem}
    is_free = not usual.exists() or (
        output.may_write(GROUPS_FILE) and (not others or usual.read_bytes() == content.encode())
    )
    return GROUPS_FILE if is_free and usual != table and not own.exists() else own.name


def _tables(folder: Path) -> list[Path]:
    return [f for suffix in ("md", "csv", "tex") for f in folder.glob(f"*.{suffix}") if is_table(f)]


def _names(runs: list[Run]) -> list[str]:
    """The shortest ends of the runs' paths that tell them apart."""
    paths = []
    for run in runs:
        first, *rest = (file.resolve() for file in run.files)
        folder = next(p for p in first.parents if all(p in file.parents for file in rest))
        paths.append(folder if rest or first.stem == "scores" else first)
    for length in range(1, max(len(path.parts) for path in paths) + 1):
        names = ["/".join(path.parts[-length:]) for path in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{path.name} #{number}" for number, path in enumerate(paths, start=1)]
