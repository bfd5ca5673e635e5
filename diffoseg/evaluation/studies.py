"""The folder of a study that trains and scores several models, and can be resumed."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffoseg.errors import DiffosegError
from diffoseg.files import StrPath, check_output, read_versioned_json, write_json

_FORMAT = 1


def claim(
    out: StrPath,
    name: str,
    record: dict[str, Any],
    results: Sequence[str],
    *,
    resume: bool,
    force: bool,
) -> Path:
    """Make sure that all `results` in `out` come from the settings in `record`, saved as `name`."""
    if resume and force:
        raise DiffosegError("both resume and force are given.", "Continue the run, or replace it.")
    record = json.loads(json.dumps({"format": _FORMAT, **record}))
    if resume and (Path(out) / name).exists():
        stored = read_versioned_json(Path(out) / name, newest=_FORMAT)
        if not _agrees(stored, record):
            raise DiffosegError(
                "was started with other data or settings.",
                "Resume it as it was, or start again with --force.",
                Path(out) / name,
            )
        return check_output(out, [], force=False)
    folder = check_output(out, [name, *results], force=force)
    for result in (folder / part for part in results):
        if result.is_dir():
            shutil.rmtree(result)
        else:
            result.unlink(missing_ok=True)
    write_json(folder / name, record)
    return folder


def _agrees(stored: Any, wanted: Any) -> bool:
    """A setting that is newer than the stored record is no difference."""
    if isinstance(stored, dict) and isinstance(wanted, dict):
        return all(key in wanted and _agrees(stored[key], wanted[key]) for key in stored)
    return bool(stored == wanted)
