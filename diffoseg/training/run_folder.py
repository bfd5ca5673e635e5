"""A run's folder: its lock, its checkpoints, and when an earlier model is replaced."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from diffoseg.bundle.configs import CONFIGS
from diffoseg.bundle.record import RECORD, WEIGHTS, save_tensors
from diffoseg.bundle.writing import CURVE, METADATA, MODEL, MODEL_FILES
from diffoseg.outputs import Output, ResultKind
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, refuse_shipped
from diffoseg.utils.tensors import load_tensors

_FORMAT = 1


class RunKind(NamedTuple):
    """What a run stores. A new one replaces all `files`, and a resumed one the `rewritten`."""

    result: ResultKind
    record: str
    rewritten: tuple[str, ...]
    files: tuple[str, ...]


_MODEL = RunKind(MODEL, RECORD, (WEIGHTS, RECORD, *CONFIGS.values(), METADATA), MODEL_FILES)


class RunFolder:
    """Holds RUN/training while a run is unfinished. A finished run has no such folder.

    Attributes:
        output: Owns the run folder. While an earlier model is being replaced, it holds back all.
    """

    def __init__(
        self, path: StrPath, kind: RunKind = _MODEL, *, force: bool = False, resume: bool = False
    ) -> None:
        if resume and force:
            cause = "both resume and force are given."
            raise DiffosegError(cause, "Continue the run, or replace it.")
        self.path, self.force, self.resume = Path(path), force, resume
        self.kind = kind
        self.output = Output(path, kind.result, force=force, resumable=True, resume=resume)
        self._folder = self.path / "training"
        self._latest = self._folder / "checkpoint.pt"
        self._previous = self._folder / "checkpoint-previous.pt"
        self._own = self._folder / ".diffoseg-checkpoints"
        self._replacing = self._folder / "replacing"
        self._has_begun = False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands out, and note whether an earlier model is to be replaced."""
        with self.output:
            self._refuse_other_checkpoints()
            self._remove_leftovers()
            is_noted = self.force and self.has_model() and not self._replacing.exists()
            if is_noted:
                self._folder.mkdir(exist_ok=True)
                self._replacing.touch()
            try:
                yield
            except DiffosegError:
                if is_noted and not self._has_begun:  # A refused command has started nothing.
                    self._replacing.unlink(missing_ok=True)
                raise
            finally:
                self._remove_leftovers()

    def claim(self, inputs: Sequence[StrPath], *, continues: bool) -> None:
        """Refuse now, and not after training, unless a new run may write its model."""
        self.output.update(
            [WEIGHTS, self.kind.record], inputs=inputs, force=self.force or continues
        )
        # A run killed before its first checkpoint has left only a curve.
        self.output.update(self.kind.files, force=self.force or self.resume or continues)

    def claim_to_resume(self) -> None:
        self.output.update(self.kind.rewritten, force=True)

    def begin(self, stages: Sequence[int], *, resumed: bool) -> None:
        output, self._has_begun = self.output, True
        if not resumed:
            self.discard_checkpoints()
        if self._replacing.exists():
            kept = () if 1 in stages else ("tensorboard/stage1/", CURVE)
            output.replace((), keep=kept, force=True, staged=True)
        else:
            output.update((), staged=False)

    @contextmanager
    def writing(self, *replaced: str) -> Iterator[Path]:
        try:
            with self.output.writing(*replaced) as folder:
                yield folder
        except OSError as error:
            raise DiffosegError(
                f"the model could not be written ({error.strerror}). Any earlier one is kept.",
                "Free some space, then run the same command with --resume.",
                self.path,
            ) from None

    def finish(self) -> None:
        """In this order, so that a kill leaves a run that resumes."""
        self.output.commit()
        self._replacing.unlink(missing_ok=True)
        self.discard_checkpoints()

    def curve(self, *, before_stage: int) -> list[list[Any]]:
        """The rows of curve.csv that earlier stages left."""
        path = self.path / CURVE
        lines = path.read_text(errors="replace").splitlines() if path.is_file() else []
        earlier = tuple(f"{stage}," for stage in range(1, before_stage))
        return [line.split(",") for line in lines if line.startswith(earlier)]

    def _remove_leftovers(self) -> None:
        """The half-written checkpoint of a killed run, and the cache of an earlier release's."""
        shutil.rmtree(self.path / ".partial-cache", ignore_errors=True)
        for partial in self._folder.glob(f".partial-*{self._latest.name}"):
            partial.unlink(missing_ok=True)
        with suppress(OSError):  # A folder that still holds something stays.
            if not self.has_checkpoint():
                self._own.unlink(missing_ok=True)
            self._folder.rmdir()

    def _refuse_other_checkpoints(self) -> None:
        for path in () if self._own.exists() else (self._latest, self._previous):
            with suppress(DiffosegError):
                if not path.exists() or "plan" in load_tensors(path, ""):
                    continue
            cause = "is not a checkpoint of diffoseg's, and training would replace it."
            raise DiffosegError(cause, "Choose another --out, or move it away.", path)

    def has_model(self) -> bool:
        return (self.path / self.kind.record).is_file()

    def has_checkpoint(self) -> bool:
        return self._latest.exists() or self._previous.exists()

    def is_unfinished(self) -> bool:
        return self.has_checkpoint() or self._replacing.exists()

    def refuse_stale_model(self) -> None:
        """Resuming must not pass off the model that a stopped run was about to replace."""
        if self._replacing.exists():
            raise DiffosegError(
                "holds the earlier model: the run that was to replace it stopped before its "
                "first checkpoint.",
                "Start that run again with --force.",
                self.path,
            )

    def save(self, content: dict[str, Any]) -> bool:
        """Write a checkpoint. If the disk refuses, say so and keep the last good one."""
        incoming = self._folder / ".partial-checkpoint.pt"
        try:
            self._folder.mkdir(exist_ok=True)
            self._own.touch()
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
        self._refuse_other_checkpoints()
        for path in (self._previous, self._latest):
            path.unlink(missing_ok=True)

    def abandon(self) -> None:
        """Leave nothing that a later run could resume."""
        self.discard_checkpoints()
        self._replacing.unlink(missing_ok=True)
        self._remove_leftovers()


def check_place_for_copy(out: Path, model: Path) -> None:
    refuse_shipped(out)
    if out.resolve().is_relative_to(model.resolve()):
        cause = "is the model that this starts from, or lies in it. That is never changed."
        raise DiffosegError(cause, "Choose another --out.", out)
    if RunFolder(out).is_unfinished():
        raise DiffosegError("holds an unfinished training run.", "Choose another --out.", out)
