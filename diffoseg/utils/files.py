"""Writing one file whole or not at all, and reading diffoseg's own JSON files."""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.installed import shipped_bundles

StrPath = str | PathLike[str]
MAX_JSON_BYTES = 2**29


def _hidden_sibling(path: Path) -> Path:
    # The name stays last, because writers choose the format by its suffix.
    return path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path. The file made there replaces `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _hidden_sibling(path)
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def refuse_shipped(out: StrPath) -> None:
    """Raise if `out` is a shipped bundle, or lies in one."""
    target = Path(out).resolve()
    for folder in shipped_bundles().values():
        if target.is_relative_to(folder.resolve()):
            raise DiffosegError(
                f"is in the shipped bundle {folder.name}, which is never written to.",
                "Write to a folder outside it. To train on from it, name it with --init.",
                out,
            )


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_at_most(path: Path, limit: int, fix: str) -> bytes:
    if path.stat().st_size <= limit:
        # Pipes and devices state no size.
        with path.open("rb") as file:
            if len(content := file.read(limit + 1)) <= limit:
                return content
    raise DiffosegError(f"is over the limit of {limit // 2**20} MiB.", fix, path)


def read_versioned_json(path: Path, *, newest: int) -> dict[str, Any]:
    """Read one of diffoseg's own files, whose `format` field must be at most `newest`."""
    restore = "Restore it from a copy, or run the command that wrote it again."
    try:
        content = json.loads(read_at_most(path, MAX_JSON_BYTES, restore))
    except OSError as error:
        raise DiffosegError(f"cannot be read ({error.strerror}).", restore, path) from error
    except (ValueError, RecursionError) as error:
        raise DiffosegError(f"is not valid JSON ({error}).", restore, path) from error
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise DiffosegError("has no format number, so diffoseg did not write it.", restore, path)
    if content["format"] > newest:
        raise DiffosegError(
            f"has format {content['format']}, but this diffoseg reads up to {newest}.",
            "Upgrade diffoseg.",
            path,
        )
    return content


def safe_name(name: str) -> str:
    """`name` as part of a file name on any system. Different names stay different."""
    return re.sub(r'[<>:"/\\|?*%\x00-\x1f]', lambda found: f"%{ord(found[0]):02X}", name)
