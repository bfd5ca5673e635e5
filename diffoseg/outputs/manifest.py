"""The hidden file in which an output folder lists what diffoseg wrote there."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, ValidationError

from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import write_text

MANIFEST = ".diffoseg-files.jsonl"
# The kinds of result that are themselves data, and that listing a folder must not hide.
DATA_SET, SYNTHETIC_DATA_SET, DEMO = DATA_KINDS = ("data set", "phantom data set", "demo")
_FORMAT = 1


class _Line(BaseModel):
    format: int
    kind: str
    files: dict[str, str]
    adopted: bool = False


@dataclass
class Written:
    """One file.

    Attributes:
        digests: Of each version written, the latest last. A kill may leave an earlier one in place.
        adopted: It was there before the manifest, so it may have been edited unnoticed.
    """

    kind: str
    digests: list[str] = field(default_factory=list)
    adopted: bool = False


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Manifest:
    """Lines are only added, so that a case costs the same however many came before it.

    Attributes:
        files: By path below the folder, with forward slashes.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / MANIFEST
        self.files: dict[str, Written] = {}
        for text in self._path.read_bytes().splitlines() if self._path.is_file() else ():
            with suppress(ValidationError):  # A full disk cuts a line short.
                self._note(_Line.model_validate_json(text))

    def add(self, kind: str, digests: Mapping[str, str], *, adopted: bool = False) -> None:
        line = _Line(format=_FORMAT, kind=kind, files=dict(digests), adopted=adopted)
        if digests:
            with self._path.open("a", encoding="ascii") as file:
                file.write("\n" + json.dumps(line.model_dump()))
            self._note(line)

    def is_unchanged(self, name: str) -> bool:
        path = self.folder / name
        is_plain = name in self.files and path.is_file() and not path.is_symlink()
        return is_plain and digest(path) in self.files[name].digests

    def compact(self) -> None:
        """Forget the files that are gone, and all but the last two versions of the others."""
        lines: dict[tuple[int, str, bool], dict[str, str]] = {}
        for name, written in self.files.items():
            for age in (-2, -1) if (self.folder / name).exists() else ():
                if len(written.digests) >= -age:
                    key = (age, written.kind, written.adopted)
                    lines.setdefault(key, {})[name] = written.digests[age]
        content = (
            json.dumps({"format": _FORMAT, "kind": kind, "files": files, "adopted": adopted})
            for (_, kind, adopted), files in sorted(lines.items())
        )
        write_text(self._path, "\n".join(content))

    def _note(self, line: _Line) -> None:
        if line.format > _FORMAT:
            raise DiffosegError("a newer diffoseg wrote this.", "Upgrade diffoseg.", self._path)
        for name, content in line.files.items():
            if is_below(name):
                written = self.files.setdefault(name, Written(line.kind))
                written.kind, written.adopted = line.kind, line.adopted
                written.digests.append(content)


def is_below(name: str) -> bool:
    """Whether a path that a stored file gives stays inside its folder."""
    return not Path(name).anchor and ".." not in (*Path(name).parts, *PurePosixPath(name).parts)
