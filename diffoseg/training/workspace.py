"""A run's working folder: its lock and its checkpoints."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from diffoseg.bundle.checkpoint import load_tensors, save_tensors
from diffoseg.bundle.writing import BUNDLE_FILES
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError

CURVE, PICTURE = "curve.csv", "samples.png"

_FORMAT = 1


class Workspace:
    """Holds RUN/training while a run is unfinished. A finished run has no such folder."""

    def __init__(self, run: Path) -> None:
        self.run = run
        self._folder = run / "training"
        self.cache = self._folder / "cache"
        self._latest = self._folder / "checkpoint.pt"
        self._previous = self._folder / "checkpoint-previous.pt"
        self._replacing = self._folder / "replacing"

    @contextmanager
    def locked(self, *, replacing: bool = False) -> Iterator[None]:
        """Keep other runs out. `replacing` notes, until a checkpoint, that old results must go."""
        is_new = not self.run.exists()
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._folder / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise DiffosegError(
                "another run is training in this folder.",
                "Wait for it, or choose another --out.",
                self.run,
            ) from None
        try:
            self._remove_leftovers()
            if replacing:
                self._replacing.touch()
            yield
        except (KeyboardInterrupt, SystemExit):
            replacing = False  # The note stays, as it would after a kill.
            raise
        finally:
            if replacing:
                self._replacing.unlink(missing_ok=True)
            self._remove_leftovers()
            # Before the release, after which the file may be the lock of the next run.
            with suppress(OSError):
                Path(lock.lock_file).unlink()
            lock.release()
            with suppress(OSError):  # A folder that still holds something stays.
                self._folder.rmdir()
                if is_new:
                    self.run.rmdir()

    def _remove_leftovers(self) -> None:
        """The cache, and the half-written files of a run that was killed."""
        shutil.rmtree(self.cache, ignore_errors=True)
        results = [self.run / name for name in (*BUNDLE_FILES, CURVE, PICTURE)]
        for result in (*results, self._latest):
            for partial in result.parent.glob(f".partial-*{result.name}"):
                partial.unlink(missing_ok=True)

    def has_checkpoint(self) -> bool:
        return self._latest.exists() or self._previous.exists()

    def refuse_stale_model(self) -> None:
        """Resuming must not pass off the model that a stopped run was about to replace."""
        if self._replacing.exists():
            raise DiffosegError(
                "holds the earlier model: the run that was to replace it stopped before its "
                "first checkpoint.",
                "Start that run again with --force.",
                self.run,
            )

    def save(self, content: dict[str, Any]) -> bool:
        """Write a checkpoint. If the disk refuses, say so and keep the last good one."""
        incoming = self._folder / ".partial-checkpoint.pt"
        try:
            save_tensors(incoming, {"format": _FORMAT, **content})
        except OSError as error:
            log.warning(
                "%s: no new checkpoint could be written (%s). %s",
                self._latest,
                error.strerror,
                "The last good one is kept." if self.has_checkpoint() else "There is none yet.",
            )
            return False
        if self._latest.exists():
            self._latest.replace(self._previous)
        incoming.replace(self._latest)
        self._replacing.unlink(missing_ok=True)
        return True

    def load(self) -> dict[str, Any]:
        fix = "Start the run again with --force in place of --resume."
        try:
            content = load_tensors(self._latest, fix)
        except DiffosegError as error:
            if not self._previous.exists():
                raise
            log.warning("%s: %s Resuming from the one before.", self._latest, error.cause)
            content = load_tensors(self._previous, fix)
            self._latest.unlink(missing_ok=True)
        if content.get("format") != _FORMAT:
            raise DiffosegError("a newer diffoseg wrote this.", "Upgrade diffoseg.", self._latest)
        return content

    def discard_checkpoints(self) -> None:
        for path in (self._previous, self._latest):
            path.unlink(missing_ok=True)


@contextmanager
def warning_if_unwritten(path: Path) -> Iterator[None]:
    """A curve or a picture is not worth stopping a run for."""
    try:
        yield
    except OSError as error:
        log.warning("%s could not be written (%s).", path, error.strerror or error)
