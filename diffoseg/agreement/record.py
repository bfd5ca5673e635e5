"""What a study's report must say to be filed: when, how, on what, and without what."""

import hashlib
import json
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from diffoseg.data.case import CaseFiles, SeriesFiles
from diffoseg.data.listing import full_path, list_tree
from diffoseg.outputs.manifest import digest
from diffoseg.utils.threads import in_threads

INPUTS = "inputs.sha256"
# Some formats keep their header and their pixels in two files.
_DETACHED = {
    ".mhd": (".raw", ".zraw"),
    ".nhdr": (".raw", ".raw.gz"),
    ".hdr": (".img",),
    ".img": (".hdr",),
}


class LeftOut:
    """By reason. A reason names nobody, so that a blinded report can give it."""

    def __init__(self) -> None:
        self.by_reason: dict[str, list[str]] = {}

    def add(self, reason: str, *items: str) -> None:
        for item in items:
            self.by_reason.setdefault(reason, []).append(item)


def files_read(entries: Iterable[CaseFiles]) -> Iterator[Path]:
    for entry in entries:
        images = (each.files if isinstance(each, SeriesFiles) else [each] for each in entry.images)
        own = [*(path for each in images for path in each), *(e.path for e in entry.outlines)]
        yield from own or entry.files


def checksums(paths: Iterable[Path], data: Path) -> str:
    """As sha256sum writes and checks them, with paths from the data's folder."""
    root, files = full_path(data if data.is_dir() else data.parent), set[Path]()
    for path in map(full_path, paths):
        if path.is_dir():
            files.update(path / name for name in list_tree(path, deep=False)[()])
        else:
            files.update([path, *map(path.with_suffix, _DETACHED.get(path.suffix.lower(), ()))])
    names = {_from(root, file): file for file in files if file.is_file()}
    names = dict(sorted(names.items()))
    digests = in_threads(digest, list(names.values()))
    return "".join(f"{own}  {name}\n" for own, name in zip(digests, names, strict=True))


def _from(root: Path, file: Path) -> str:
    name = os.path.relpath(file, root) if file.drive == root.drive else str(file)
    return Path(name).as_posix().encode(errors="replace").decode()


def command_line(data: object, options: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """One that repeats the study, though it may have been run from Python.

    Args:
        options: By flag. A list is a flag that is repeated, and True one without a value.
    """
    words = ["diffoseg", "raters", str(data)]
    for flag, given in options.items():
        for value in given if isinstance(given, list) else [given]:
            if value is not None and value is not False:
                words += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
    for key, value in settings.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        words += ["--set", f"{key}={text}"]
    return shlex.join(words)


def made(command: str, settings: Mapping[str, Any], inputs: str) -> dict[str, Any]:
    """The "record" of raters.json. `inputs` is the text of the file INPUTS."""
    return {
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": command,
        "settings": dict(settings),
        "files": inputs.count("\n"),
        "checksum": hashlib.sha256(inputs.encode()).hexdigest(),
    }
