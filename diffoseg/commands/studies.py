"""The folder of a study that trains and scores several models, and can be resumed."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, check_output, read_versioned_json, write_json
from diffoseg.utils.problems import some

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
        if differing := list(dict.fromkeys(_differences(stored, record, name))):
            raise DiffosegError(
                f"was started with other data or settings: {some(differing, 3)}.",
                "Resume it as it was, or start again with --force.",
                Path(out) / name,
            )
        return check_output(out, [], force=False)
    if (Path(out) / name).exists() and not force:
        raise DiffosegError(
            "is there already, from an earlier study.",
            "Pass --resume to continue it, or --force to replace it, or choose another --out.",
            Path(out) / name,
        )
    folder = check_output(out, [name, *results], force=force)
    for result in (folder / part for part in results):
        if result.is_dir():
            shutil.rmtree(result)
        else:
            result.unlink(missing_ok=True)
    write_json(folder / name, record)
    return folder


def _differences(stored: Any, wanted: Any, name: str) -> list[str]:
    """The keys whose values differ. A setting that is newer than the stored record is none."""
    if not (isinstance(stored, dict) and isinstance(wanted, dict)):
        return [] if stored == wanted else [name]
    return [
        found
        for key in stored
        for found in (_differences(stored[key], wanted[key], key) if key in wanted else [key])
    ]
