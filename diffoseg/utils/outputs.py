"""The owner of a command's output folder. Every result reaches the disk through it.

It replaces only files that the same kind of command wrote and nobody has changed, never an input,
and only once the new results are whole.
"""

import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

from diffoseg.utils.console import counted, log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, read_versioned_json, refuse_shipped
from diffoseg.utils.ledger import LEDGER, Ledger, Written, digest, is_below
from diffoseg.utils.problems import raise_all
from diffoseg.utils.publishing import files_under, finish_publishing, locked, merge, publish

_SCRATCH = ".partial-writing"
_ELSEWHERE = "Choose another --out."


@dataclass(frozen=True)
class ResultKind:
    """What a command writes. Commands of one kind may replace each other's results.

    Attributes:
        unlisted: Finds such results in a folder that has no ledger, as releases before it left.
        parts: The kinds of the output folders inside it, which other commands write for it.
    """

    name: str
    unlisted: Callable[[Path], Iterable[Path]]
    parts: Sequence["ResultKind"] = ()


def beside(record: str, *patterns: str) -> Callable[[Path], list[Path]]:
    """Finds `record` and the files that match `patterns`, if diffoseg wrote that JSON file."""

    def find(folder: Path) -> list[Path]:
        try:
            read_versioned_json(folder / record, newest=2**31)
        except DiffosegError:
            return []
        return [path for pattern in (record, *patterns) for path in folder.glob(pattern)]

    return find


class Output:
    """A context that holds the folder's lock. Held-back results are published when it ends well.

    Args:
        resume: Keep what an interrupted command has held back.

    Attributes:
        holding: Earlier results are being replaced, so new ones wait in `pending` until the end.
        resumable: Leave `pending` on disk after a failure.
    """

    def __init__(
        self, out: StrPath, kind: ResultKind, *, force: bool = False, resume: bool = False
    ) -> None:
        self.folder, self.force, self.holding, self.resumable = Path(out), force, False, False
        self.pending = self.folder / f".partial-{kind.name.replace(' ', '-')}"
        self._kind, self._resume = kind, resume
        self._inputs: list[Iterable[StrPath]] = []
        self._protected: set[str] = set()
        self._retired: set[str] = set()
        self._by_result: dict[str, list[str]] = {}
        self._changed = False

    def __enter__(self) -> Self:
        refuse_shipped(self.folder)
        places = (self.folder, *self.folder.absolute().parents)
        existing = next(place for place in places if place.exists())
        if not existing.is_dir():
            raise DiffosegError("this is a file, not a folder.", _ELSEWHERE, existing)
        with ExitStack() as stack:
            stack.callback(_remove_if_empty, places[: places.index(existing)])
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(self.folder))
            except OSError as error:
                cause = f"cannot write here ({error.strerror})."
                raise DiffosegError(cause, _ELSEWHERE, existing) from error
            finish_publishing(self.folder)
            shutil.rmtree(self.folder / _SCRATCH, ignore_errors=True)
            self._ledger = Ledger(self.folder)
            self._adopted = self._find_earlier()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        with self._stack:
            try:
                if failure is None:
                    self.publish()
            finally:
                if self._changed:
                    if not self.resumable:
                        self.discard()
                    with suppress(OSError):
                        if self._ledger.files:
                            self._ledger.compact()

    def protect(self, *inputs: Iterable[StrPath]) -> None:
        """Never replace these files. They are only looked at if something is to be replaced."""
        self._inputs += inputs

    def claim(self, results: Iterable[str], *, force: bool | None = None) -> None:
        """Refuse now, and not after the work, unless these files or folders may be written."""
        results = list(results)
        taken = [name for name in results if self._is_taken(name)]
        for name in taken:
            own = self.earlier(name)
            for file in own or [name]:
                self._check_replaceable(file)
        if taken and not (self.force if force is None else force):
            raise DiffosegError(
                "is there already, from earlier results.",
                "Choose another --out, or pass --force to replace them.",
                self.folder / taken[0],
            )
        self.holding |= bool(taken)

    def replace_whole(self, results: Iterable[str]) -> None:
        """As `claim`, for results that belong together: no earlier file outlasts the new ones."""
        earlier = self.earlier()
        self.claim([*results, *earlier])
        self.retire(earlier)

    def raise_if_losing(self, problems: Sequence[DiffosegError]) -> None:
        """Raise `problems` now if an earlier result would go without a new one in its place."""
        earlier = {name.partition("/")[0] for name in self._retired}
        if problems and not all((self.pending / name).exists() for name in earlier):
            log.info(f"The earlier results in {self.folder} are kept as they were.")
            raise_all(problems)

    def earlier(self, result: str = "") -> list[str]:
        """The files that this kind of command left at or under `result`, or in all the folder."""
        top = result.partition("/")[0]
        names = self._by_result.get(top, []) if result else chain(*self._by_result.values())
        inside = (n for n in names if not result or f"{n}/".startswith(f"{result}/"))
        return [name for name in dict.fromkeys(inside) if (self.folder / name).exists()]

    def may_write(self, name: str) -> bool:
        return not os.path.lexists(self.folder / name) or self._is_own(name)

    def retire(self, results: Iterable[str]) -> None:
        """At the next publishing, remove the earlier files under `results` that get no new one."""
        self._retired.update(file for name in results for file in self.earlier(name))

    @contextmanager
    def writing(self, *replaced: str) -> Iterator[Path]:
        """Yield an empty folder to write into, as if it were the output folder."""
        self._begin()
        scratch = self.folder / _SCRATCH
        try:
            scratch.mkdir()
            yield scratch
            merge(scratch, self.pending)
            self.retire(replaced)
            if not self.holding:
                self.publish()
        except OSError as error:
            if error.filename is None or ".partial-" in str(error.filename):
                error.filename, error.filename2 = str(self.folder), None
            raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            if not self.holding:
                self.discard()

    def working_folder(self) -> Path:
        """Where the commands that write this one's `parts` are to put their output folders."""
        self._begin()
        if self.holding:
            self.pending.mkdir(exist_ok=True)
        return self.pending if self.holding else self.folder

    def discard(self) -> None:
        """Give up what is held back."""
        shutil.rmtree(self.pending, ignore_errors=True)
        self._retired.clear()

    def publish(self) -> None:
        if not (self._changed and self.pending.is_dir()):
            return
        new = {name: digest(self.pending / name) for name in files_under(self.pending)}
        replaced = [name for name in new if os.path.lexists(self.folder / name)]
        replaced = [name for name in replaced if Path(name).name != LEDGER]
        removed = sorted(name for name in self._retired - set(new) if self._is_own(name))
        for name in replaced + removed:
            self._check_replaceable(name)
        for name in new:
            self._check_place(name)
        self._ledger.add(self._kind.name, self._adopted, adopted=True)
        self._adopted = {}
        lost = [n for n in replaced + removed if new.get(n) not in self._ledger.files[n].digests]
        self._keep_copies([name for name in lost if self._ledger.files[name].adopted])
        if self._kind.parts:  # Their earlier files are only in their own ledgers so far.
            earlier = {name: digest(self.folder / name) for name in replaced + removed}
            self._ledger.add(self._kind.name, earlier)
        self._ledger.add(self._kind.name, new)
        publish(self.pending, self.folder, removed)
        self._retired.clear()
        self._index(new)

    def _begin(self) -> None:
        if not (self._changed or self._resume):
            shutil.rmtree(self.pending, ignore_errors=True)
        self._changed = True

    def _find_earlier(self) -> dict[str, str]:
        """Index this kind's files. Returns the digests of those that no ledger lists."""
        files, name = self._ledger.files, self._kind.name
        unlisted = self._unlisted(self._kind, self._ledger)
        for part in self._kind.parts:
            depths = ("*", "*/*", "*/*/*")
            folders = (p for depth in depths for p in self.folder.glob(depth) if p.is_dir())
            for folder in folders:
                prefix, inner = folder.relative_to(self.folder).as_posix(), Ledger(folder)
                if not prefix.startswith("."):
                    unlisted += self._unlisted(part, inner)
                    files |= {
                        f"{prefix}/{file}": Written(name, written.digests, written.adopted)
                        for file, written in inner.files.items()
                        if written.kind == part.name
                    }
                    if {written.kind for written in inner.files.values()} == {part.name}:
                        files[f"{prefix}/{LEDGER}"] = Written(name)
        names = [path.relative_to(self.folder).as_posix() for path in unlisted]
        adopted = {file: digest(self.folder / file) for file in names if file not in files}
        files |= {file: Written(name, [content], True) for file, content in adopted.items()}
        self._index(file for file, written in files.items() if written.kind == name)
        return adopted

    @staticmethod
    def _unlisted(kind: ResultKind, ledger: Ledger) -> list[Path]:
        if any(written.kind == kind.name for written in ledger.files.values()):
            return []
        paths = (path for path in kind.unlisted(ledger.folder) if path.is_file())
        return [path for path in paths if is_below(os.path.relpath(path, ledger.folder))]

    def _index(self, names: Iterable[str]) -> None:
        for name in names:
            self._by_result.setdefault(name.partition("/")[0], []).append(name)

    def _is_taken(self, name: str) -> bool:
        path = self.folder / name
        if not path.is_dir():
            return os.path.lexists(path)
        return any(not file.is_dir() for file in path.rglob("[!.]*"))

    def _is_own(self, name: str) -> bool:
        written = self._ledger.files.get(name)
        if written is None or written.kind != self._kind.name:
            return False
        return Path(name).name == LEDGER or self._ledger.is_unchanged(name)

    def _check_replaceable(self, name: str) -> None:
        path, written = self.folder / name, self._ledger.files.get(name)
        while self._inputs:
            self._protected.update(map(os.path.realpath, self._inputs.pop()))
        if os.path.realpath(path) in self._protected:
            raise DiffosegError("is an input of this command, so it stays.", _ELSEWHERE, path)
        if self._is_own(name):
            return
        if written is None or path.is_dir():
            cause = f"is there already, and is not a part of any {self._kind.name} written here"
        elif written.kind != self._kind.name:
            cause = f"is there already, as a part of the {written.kind} written here"
        else:
            cause = "has been changed since diffoseg wrote it"
        fix = "Choose another --out, or move it away."
        raise DiffosegError(f"{cause}, so not even --force replaces it.", fix, path)

    def _check_place(self, name: str) -> None:
        for parent in Path(name).parents[:-1]:
            if os.path.lexists(self.folder / parent) and not (self.folder / parent).is_dir():
                cause = "this is a file, not a folder."
                raise DiffosegError(cause, _ELSEWHERE, self.folder / parent)

    def _keep_copies(self, names: Sequence[str]) -> None:
        """Nothing shows whether someone edited these, so replacing them must not lose them."""
        kept = self.folder / f".diffoseg-earlier-{uuid.uuid4().hex[:8]}"
        for name in names:
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(self.folder / name, kept / name)
        if names:
            log.info(
                f"Kept a copy of {counted(len(names), 'replaced file')} in {kept}, because no "
                "record shows whether you had changed any. Delete it if you had not."
            )


def _remove_if_empty(folders: Sequence[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
