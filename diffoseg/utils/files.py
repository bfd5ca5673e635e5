"""Writing outputs so that a failure never leaves half a result or loses an earlier one."""

import json
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.installed import shipped_bundles

StrPath = str | PathLike[str]


def _hidden_sibling(path: Path) -> Path:
    # The name stays last, because writers choose the format by its suffix.
    return path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path. The file or folder made there replaces `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _hidden_sibling(path)
    try:
        yield scratch
        if path.is_dir():
            earlier = path.rename(_hidden_sibling(path))
            scratch.rename(path)
            _remove(earlier)
        else:
            scratch.replace(path)
    finally:
        _remove(scratch)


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


def check_output(out: StrPath, results: list[str], *, force: bool) -> Path:
    """Refuse `out` if it cannot be written, or holds any of `results` and `force` is off."""
    refuse_shipped(out)
    folder = Path(out)
    existing = next(p for p in (folder, *folder.absolute().parents) if p.exists())
    if not existing.is_dir():
        raise DiffosegError("this is a file, not a folder.", "Choose another --out.", existing)
    probe = _hidden_sibling(existing / "probe")
    try:
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise DiffosegError(
            f"cannot write here ({error.strerror}).", "Choose another --out.", existing
        ) from error
    earlier = [name for name in results if (folder / name).exists()]
    if earlier and not force:
        raise DiffosegError(
            "is there already, from earlier results.",
            "Choose another --out, or pass --force to replace them.",
            folder / earlier[0],
        )
    return folder


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_versioned_json(path: Path, *, newest: int) -> dict[str, Any]:
    """Read one of diffoseg's own files, whose `format` field must be at most `newest`."""
    restore = "Restore it from a copy, or run the command that wrote it again."
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise DiffosegError(f"cannot be read ({error.strerror}).", restore, path) from error
    except ValueError as error:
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
