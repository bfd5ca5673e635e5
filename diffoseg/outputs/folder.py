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

from diffoseg.outputs.manifest import MANIFEST, Manifest, Written, digest, is_below
from diffoseg.outputs.staging import commit, files_under, locked, merge, recover
from diffoseg.utils.console import counted, log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, read_versioned_json, refuse_shipped
from diffoseg.utils.problems import raise_all

_SCRATCH = ".partial-writing"
_ELSEWHERE = "Choose another --out."


@dataclass(frozen=True)
class ResultKind:
    """What a command writes. Commands of one kind may replace each other's results.

    Attributes:
        unlisted: Finds such results in a folder that has no manifest, as releases before it left.
        parts: The kinds of the output folders inside it, which other commands write for it.
        editable: How the names begin that users may edit. Those stay, and stop no replacement.
    """

    name: str
    unlisted: Callable[[Path], Iterable[Path]]
    parts: Sequence["ResultKind"] = ()
    editable: tuple[str, ...] = ()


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
    """A context that holds the folder's lock, and commits what is staged when it ends well.

    A command first says what it will write: `replace` for one whole result, or `update` for some
    cases among others. Either refuses at once, and not after the work, if something is in the way.
    The command then writes each part inside `writing`. Where earlier results are in the way, the
    parts wait in `staging` until the end. Otherwise each appears as soon as it is written.

    Args:
        resumable: Leave `staging` on disk after a failure.
        resume: Keep what an interrupted command has left there.
    """

    def __init__(
        self,
        out: StrPath,
        kind: ResultKind,
        *,
        force: bool = False,
        resumable: bool = False,
        resume: bool = False,
    ) -> None:
        self.folder = Path(out)
        self.staging = self.folder / f".partial-{kind.name.replace(' ', '-')}"
        self._kind, self._force, self._resumable, self._resume = kind, force, resumable, resume
        self._staged = self._changed = False
        self._inputs: list[Iterable[StrPath]] = []
        self._protected: set[str] = set()
        self._obsolete: set[str] = set()
        self._by_result: dict[str, list[str]] = {}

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
            recover(self.folder)
            shutil.rmtree(self.folder / _SCRATCH, ignore_errors=True)
            self._manifest = Manifest(self.folder)
            self._adopted = self._find_earlier()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        with self._stack:
            try:
                if failure is None:
                    self.commit()
            finally:
                if self._changed:
                    if not (self._resumable and self._staged):
                        self._discard()
                    with suppress(OSError):
                        if self._manifest.files:
                            self._manifest.compact()

    def replace(
        self,
        results: Iterable[str],
        *,
        inputs: Iterable[StrPath] = (),
        keep: tuple[str, ...] = (),
        force: bool | None = None,
        staged: bool | None = None,
    ) -> None:
        """As `update`, for one whole result: no earlier file outlasts the new ones.

        Args:
            keep: How the names begin that do stay.
        """
        results = list(results)
        # Parts that are not among the results are the user's own runs and scores.
        tops = results if self._kind.parts else [""]
        earlier = [name for top in tops for name in self.earlier(top) if not name.startswith(keep)]
        fixed = (name for name in earlier if not name.startswith(self._kind.editable))
        self.update([*results, *fixed], inputs=inputs, force=force, staged=staged)
        self._obsolete.update(earlier)

    def update(
        self,
        results: Iterable[str],
        *,
        inputs: Iterable[StrPath] = (),
        force: bool | None = None,
        staged: bool | None = None,
    ) -> None:
        """Get ready to write these files or folders, and leave all others alone.

        Args:
            inputs: Files never to replace. They are only looked at if something is in the way.
            force: In place of the command's own.
            staged: Whether parts wait until the end, whatever is in the way.
        """
        self._inputs.append(inputs)
        taken = [name for name in results if self._is_taken(name)]
        for name in taken:
            for file in self.earlier(name) or [name]:
                self._check_replaceable(file)
        if taken and not (self._force if force is None else force):
            raise DiffosegError(
                "is there already, from earlier results.",
                "Choose another --out, or pass --force to replace them.",
                self.folder / taken[0],
            )
        self._staged = (self._staged or bool(taken)) if staged is None else staged

    def earlier(self, result: str = "") -> list[str]:
        """The files that this kind of command left at or under `result`, or in all the folder."""
        top = result.partition("/")[0]
        names = self._by_result.get(top, []) if result else chain(*self._by_result.values())
        inside = (n for n in names if not result or f"{n}/".startswith(f"{result}/"))
        return [name for name in dict.fromkeys(inside) if (self.folder / name).exists()]

    def may_write(self, name: str) -> bool:
        return not os.path.lexists(self.folder / name) or self._is_own(name)

    @contextmanager
    def writing(self, *replaced: str) -> Iterator[Path]:
        """Yield an empty folder to write into, as if it were the output folder.

        Args:
            replaced: Files or folders whose earlier files go, even if they get no new one.
        """
        self._begin()
        scratch = self.folder / _SCRATCH
        try:
            scratch.mkdir()
            yield scratch
            merge(scratch, self.staging)
            self._obsolete.update(file for name in replaced for file in self.earlier(name))
            if not self._staged:
                self.commit()
        except OSError as error:
            if error.filename is None or ".partial-" in str(error.filename):
                error.filename, error.filename2 = str(self.folder), None
            raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            if not self._staged:
                self._discard()

    def working_folder(self) -> Path:
        """Where what is written lies for now, and where the commands for `parts` are to write."""
        self._begin()
        if self._staged:
            self.staging.mkdir(exist_ok=True)
        return self.staging if self._staged else self.folder

    def commit(self, problems: Sequence[DiffosegError] = ()) -> None:
        """Move in what is staged. Raises `problems` instead, if they cost an earlier result."""
        earlier = {name.partition("/")[0] for name in self._obsolete}
        if problems and not all((self.staging / name).exists() for name in earlier):
            log.info(f"The earlier results in {self.folder} are kept as they were.")
            raise_all(problems)
        if not (self._changed and self.staging.is_dir()):
            return
        new = {name: digest(self.staging / name) for name in files_under(self.staging)}
        replaced = [name for name in new if os.path.lexists(self.folder / name)]
        replaced = [name for name in replaced if Path(name).name != MANIFEST]
        removed = sorted(name for name in self._obsolete - set(new) if self._is_own(name))
        for name in replaced + removed:
            self._check_replaceable(name)
        for name in new:
            self._check_place(name)
        self._manifest.add(self._kind.name, self._adopted, adopted=True)
        self._adopted = {}
        lost = [n for n in replaced + removed if new.get(n) not in self._manifest.files[n].digests]
        self._keep_copies([name for name in lost if self._manifest.files[name].adopted])
        if self._kind.parts:  # Their earlier files are only in their own manifests so far.
            theirs = {name: digest(self.folder / name) for name in replaced + removed}
            self._manifest.add(self._kind.name, theirs)
        self._manifest.add(self._kind.name, new)
        commit(self.staging, self.folder, removed)
        self._obsolete.clear()
        self._index(new)

    def _discard(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        self._obsolete.clear()

    def _begin(self) -> None:
        if not (self._changed or self._resume):
            shutil.rmtree(self.staging, ignore_errors=True)
        self._changed = True

    def _find_earlier(self) -> dict[str, str]:
        """Index this kind's files. Returns the digests of those that no manifest lists."""
        files, name = self._manifest.files, self._kind.name
        unlisted = self._unlisted(self._kind, self._manifest)
        for part in self._kind.parts:
            depths = ("*", "*/*", "*/*/*")
            folders = (p for depth in depths for p in self.folder.glob(depth) if p.is_dir())
            for folder in folders:
                prefix, inner = folder.relative_to(self.folder).as_posix(), Manifest(folder)
                if not prefix.startswith("."):
                    unlisted += self._unlisted(part, inner)
                    files |= {
                        f"{prefix}/{file}": Written(name, written.digests, written.adopted)
                        for file, written in inner.files.items()
                        if written.kind == part.name
                    }
                    if {written.kind for written in inner.files.values()} == {part.name}:
                        files[f"{prefix}/{MANIFEST}"] = Written(name)
        names = [path.relative_to(self.folder).as_posix() for path in unlisted]
        adopted = {file: digest(self.folder / file) for file in names if file not in files}
        files |= {file: Written(name, [content], True) for file, content in adopted.items()}
        self._index(file for file, written in files.items() if written.kind == name)
        return adopted

    @staticmethod
    def _unlisted(kind: ResultKind, manifest: Manifest) -> list[Path]:
        if any(written.kind == kind.name for written in manifest.files.values()):
            return []
        paths = (path for path in kind.unlisted(manifest.folder) if path.is_file())
        return [path for path in paths if is_below(os.path.relpath(path, manifest.folder))]

    def _index(self, names: Iterable[str]) -> None:
        for name in names:
            self._by_result.setdefault(name.partition("/")[0], []).append(name)

    def _is_taken(self, name: str) -> bool:
        path = self.folder / name
        if not path.is_dir():
            return os.path.lexists(path)
        return any(not file.is_dir() for file in path.rglob("[!.]*"))

    def _is_own(self, name: str) -> bool:
        written = self._manifest.files.get(name)
        if written is None or written.kind != self._kind.name:
            return False
        return Path(name).name == MANIFEST or self._manifest.is_unchanged(name)

    def _check_replaceable(self, name: str) -> None:
        path, written = self.folder / name, self._manifest.files.get(name)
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
