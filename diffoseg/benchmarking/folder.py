"""The output folder of a benchmark or a protocol, which is resumed only as it was started."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from diffoseg.bundle.writing import MODEL
from diffoseg.evaluation.comparison import Comparison
from diffoseg.outputs import Output, ResultKind, beside
from diffoseg.scoring.results import SCORES
from diffoseg.training.run_folder import RunFolder
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, read_versioned_json, write_json
from diffoseg.utils.problems import some

_FORMAT = 1


def started_with(out: StrPath, name: str, *, resume: bool) -> dict[str, Any] | None:
    """The record in `out`. When resuming, that of an unfinished replacement comes first."""
    places = [Output(out, _kind(name, ())).staging] * resume + [Path(out)]
    path = next((place / name for place in places if (place / name).is_file()), None)
    return read_versioned_json(path, newest=_FORMAT) if path else None


@contextmanager
def resumable(
    out: StrPath,
    name: str,
    record: dict[str, Any],
    files: Sequence[str],
    folders: Sequence[str],
    *,
    resume: bool,
    force: bool,
    inputs: Iterable[Path] = (),
    may_grow: Sequence[str] = (),
    assumed: Mapping[str, Any] | None = None,
) -> Iterator[Output]:
    """Own `out`, where all results come from the settings in `record`, which is saved as `name`.

    Args:
        files: What the command writes itself.
        folders: The runs and scores, which go into the output's `working_folder()`.
        may_grow: The keys of `record` that list rows, to which a resume may add.
        assumed: The values of the keys that an older record lacks.
    """
    if resume and force:
        raise DiffosegError("both resume and force are given.", "Continue the run, or replace it.")
    record = json.loads(json.dumps({"format": _FORMAT, **record}))
    with Output(out, _kind(name, files), force=force, resumable=True, resume=resume) as output:
        stored = started_with(out, name, resume=resume)
        if resume and stored:
            fixed = {k: v for k, v in {**(assumed or {}), **stored}.items() if k not in may_grow}
            if differing := list(dict.fromkeys(_differences(fixed, record))):
                raise DiffosegError(
                    f"was started with other data or settings: {some(differing, 3)}.",
                    "Resume it as it was, or start again with --force.",
                    Path(out) / name,
                )
            if (output.staging / name).is_file():
                results = [*files, *filter(output.earlier, folders)]
                output.replace(results, inputs=inputs, force=True, staged=True)
            else:
                output.update((), inputs=inputs)
            if any(record[key] != stored.get(key, []) for key in may_grow):
                with output.writing() as scratch:
                    write_json(scratch / name, record)
        elif stored and not force:
            raise DiffosegError(
                "is there already, from earlier results.",
                "Pass --resume to continue it, or --force to replace it, or choose another --out.",
                Path(out) / name,
            )
        else:
            output.replace([name, *files, *filter(output.earlier, folders)], inputs=inputs)
            with output.writing() as scratch:
                write_json(scratch / name, record)
        yield output
        # Only now, since a replacement that fails must leave them.
        if output.working_folder() != output.folder:
            for folder in folders:
                for run in (output.folder / folder, *(output.folder / folder).glob("seed*/")):
                    RunFolder(run).abandon()


def as_published(comparison: Comparison, output: Output) -> Comparison:
    """The comparison with the paths that its files have once the folder is whole."""
    for run in comparison["runs"]:
        run["files"] = [f.replace(str(output.staging), str(output.folder), 1) for f in run["files"]]
    return comparison


def _kind(name: str, files: Sequence[str]) -> ResultKind:
    # Folders on disk know this kind as "study".
    return ResultKind("study", beside(name, *files), parts=(MODEL, SCORES))


def _differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    """The keys whose values differ. A setting that only one of two releases has is none."""
    for key in filter(wanted.__contains__, stored):
        if isinstance(stored[key], dict) and not key.startswith("network."):
            yield from _differences(stored[key], wanted[key])
        elif stored[key] != wanted[key]:
            yield key
