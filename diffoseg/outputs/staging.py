"""Moving finished files into an output folder, so that a kill half-way can be made good."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from diffoseg.outputs.manifest import MANIFEST, Manifest, is_below
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import read_versioned_json

_LOCK, _READY, _PLAN = ".diffoseg-lock", ".partial-ready", ".diffoseg-plan.json"
_FORMAT = 1
_READERS_PATIENCE_SECONDS = 5


@contextmanager
def locked(folder: Path, seconds: float = 0) -> Iterator[None]:
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=seconds)
    except Timeout:
        cause = "another diffoseg command is writing in this folder."
        raise DiffosegError(cause, "Wait for it, or choose another --out.", folder) from None
    try:
        yield
    finally:
        # Before the release, after which the file may be the lock of the next command.
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()


def files_under(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def merge(source: Path, target: Path) -> None:
    """Move a tree into another. A folder that is new there arrives in one step."""
    if not (source.is_dir() and target.is_dir()):
        source.replace(target)
        return
    for child in sorted(source.iterdir()):
        if child.name != _PLAN:
            merge(child, target / child.name)


def commit(finished: Path, folder: Path, removed: Sequence[str]) -> None:
    """Move the files in `finished` into `folder`, and delete those in `removed`."""
    (finished / _PLAN).write_text(json.dumps({"format": _FORMAT, "removed": list(removed)}))
    # From here on the new results count, and whoever next opens the folder can finish the job.
    finished.rename(folder / _READY)
    _carry_out(folder, removed)


def recover(folder: Path) -> None:
    """For a command that holds the lock. A file that has been changed since the kill stays."""
    ready = folder / _READY
    if not (ready / _PLAN).is_file():
        shutil.rmtree(ready, ignore_errors=True)
        return
    manifest = Manifest(folder)
    for name in files_under(ready):
        is_own = Path(name).name in (MANIFEST, _PLAN) or manifest.is_unchanged(name)
        if (folder / name).exists() and not is_own:
            (ready / name).unlink()
    removed = read_versioned_json(ready / _PLAN, newest=_FORMAT)["removed"]
    _carry_out(folder, [name for name in removed if is_below(name) and manifest.is_unchanged(name)])


def finish_commit(folder: Path) -> None:
    """Before reading results: never let a killed command's files mix with the earlier ones."""
    if (folder / _READY).is_dir():
        try:
            with locked(folder, _READERS_PATIENCE_SECONDS):
                recover(folder)
        except DiffosegError:
            if (folder / _READY).is_dir():
                raise


def _carry_out(folder: Path, removed: Sequence[str]) -> None:
    merge(folder / _READY, folder)
    for name in removed:
        (folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # A folder that still holds something stays.
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()
    shutil.rmtree(folder / _READY)
