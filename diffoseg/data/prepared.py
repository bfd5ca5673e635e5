"""A folder of NIfTI files per case, as `prepare` and `fill` write it and resume it."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from diffoseg.data.case import Case, Entry, files_of
from diffoseg.data.cohort import Cohort
from diffoseg.data.io.writing import write_volume
from diffoseg.data.layouts.case_folder import is_reserved
from diffoseg.data.layouts.found import Found, Item, case_id, refuse
from diffoseg.data.listing import full_path
from diffoseg.data.loader import Loader
from diffoseg.data.manifest import (
    MANIFEST,
    CaseRecord,
    Manifest,
    ScanRecord,
    read_manifest,
    write_manifest,
)
from diffoseg.data.model_made import marked
from diffoseg.data.options import DataOptions
from diffoseg.data.splits import SPLITS_FILE, write_splits
from diffoseg.data.structures.regions import Structures
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, write_json
from diffoseg.utils.ledger import DATA_SET
from diffoseg.utils.outputs import Output, ResultKind, beside
from diffoseg.utils.problems import collect, raise_all, warn_of


def _unlisted(folder: Path) -> Iterator[Path]:
    if (manifest := read_manifest(folder)) is None:
        return
    yield from (folder / MANIFEST, folder / SPLITS_FILE, *beside("summary.json")(folder))
    stems = {"image", *manifest.raters, *(r for s in manifest.scans.values() for r in s.raters)}
    names = [f"{name}.nii.gz" for stem in stems for name in (stem, marked(stem))]
    for case in _case_ids(manifest):
        yield from (folder / case / n for n in (*names, "characteristics.json", "model-made.json"))


class PreparedFolder:
    """A context that owns the output folder and its manifest.

    Args:
        recipe: All else that decides the files. A run resumes only one with the same recipe.
    """

    def __init__(
        self, data: StrPath, out: StrPath, options: DataOptions, *, force: bool, recipe: str = ""
    ) -> None:
        _refuse_overlap(Path(data), Path(out))
        self.folder, self._options = Path(out), options
        self.output = Output(out, ResultKind(DATA_SET, _unlisted), force=force)
        request = f"{Path(data).resolve()!a} {options.model_dump_json(exclude_defaults=True)}"
        self._manifest = Manifest(source=hashlib.sha256((request + recipe).encode()).hexdigest())
        self._written: set[str] = set()
        self._replaced: list[str] = []
        self.resuming = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            output, earlier = stack.enter_context(self.output), read_manifest(self.folder)
            if earlier and earlier.source == self._manifest.source and not output.force:
                self._manifest, self.resuming = earlier, True
            else:
                self._replaced = output.earlier()
                output.claim([MANIFEST, SPLITS_FILE, *self._replaced])
                output.retire(self._replaced)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    @property
    def has_scans(self) -> bool:
        """Whether cases were written as their scans were opened. Those cannot be read again."""
        return bool(self._manifest.scans)

    def case_folder(self, name: str) -> Path | None:
        """Where a case of this data set lies for now, if it has been written."""
        folder = (self.output.pending if self.output.holding else self.folder) / name
        return folder if folder.is_dir() else None

    def recall(self, scan: str) -> Found | None:
        record = self._manifest.scans.get(scan)
        if record is None or not all((self.folder / name).is_dir() for name in record.patients):
            return None
        gone = partial(refuse, DiffosegError("lost a case meanwhile.", "Run again.", self.folder))
        items = [Item(name, patient, gone) for name, patient in record.patients.items()]
        return Found("", self.folder, items, record.raters)

    def keep(self, scan: str, part: Found) -> None:
        load = Loader.of(part, self._options, part.folder)
        patients = {item.id: item.patient for item in part.items}
        pending = self._claim(list(patients))
        self._manifest.scans[scan] = ScanRecord(patients=patients, raters=list(part.raters))
        self._save()
        for item in part.items:
            if item.id in pending:
                # A case that fails is tried again, and reported, at the end.
                with collect([]), self.output.writing() as folder:
                    case = load(item)
                    warn_of(case.warnings)
                    write_case(folder / item.id, case, item.details)
                    self._written.add(item.id)

    def begin(self, cohort: Cohort) -> list[Entry]:
        """Record the cohort, and return the cases still to write."""
        self.output.protect(files_of(cohort.entries))
        self.output.claim(self._replaced, force=True)
        pending = self._claim([e.id for e in cohort.entries if e.id not in self._written])
        if self._manifest.complete and not pending and not cohort.problems:
            self.output.claim([MANIFEST])
        if kept := len(cohort.entries) - len(pending) - len(self._written):
            log.info(f"Resuming: {kept} cases are kept. --force writes them again.")
        self._manifest.rater_names = {
            _file_stem(r, len(cohort.structures) > 1): r for r in cohort.raters
        }
        self._manifest.raters = list(self._manifest.rater_names)
        self._manifest.structures = {structure_stem(name): name for name in cohort.structures}
        self._manifest.lidc, self._manifest.ranked = cohort.lidc, cohort.ranked
        self._manifest.cases = {
            entry.id: CaseRecord(patient=entry.patient, attributes=dict(entry.attributes))
            for entry in cohort.entries
        }
        self._save()
        if self.output.may_write(SPLITS_FILE):
            with self.output.writing() as folder:
                write_splits(folder, {entry.patient: entry.split for entry in cohort.entries})
        else:
            log.info(f"{self.folder / SPLITS_FILE} has been edited, so it is kept as it is.")
        return [entry for entry in cohort.entries if entry.id in pending]

    def finish(self, problems: Sequence[DiffosegError]) -> None:
        """Raises `problems` at once if they would cost a case that the earlier data set has."""
        if problems and self.output.holding:
            earlier = {name.partition("/")[0] for name in self._replaced if "/" in name}
            if not all(map(self.case_folder, earlier)):
                log.info(f"The earlier data set in {self.folder} is kept as it was.")
                raise_all(problems)
        self._save(complete=True)

    def _claim(self, ids: list[str]) -> set[str]:
        """Those of `ids` to write now."""
        if self.resuming:
            return {name for name in ids if not (self.folder / name).is_dir()}
        self.output.claim(ids)
        return set(ids)

    def _save(self, *, complete: bool = False) -> None:
        self._manifest.complete = complete
        with self.output.writing() as folder:
            write_manifest(folder, self._manifest)


def _case_ids(manifest: Manifest) -> set[str]:
    return set(manifest.cases).union(*(scan.patients for scan in manifest.scans.values()))


def _refuse_overlap(data: Path, out: Path) -> None:
    source, target = data.resolve(), out.resolve()
    if target.is_relative_to(source) or (source.is_dir() and source.is_relative_to(target)):
        raise DiffosegError(
            f"overlaps the data, {data}, so each case would be found twice.",
            "Choose an --out beside the data.",
            out,
        )
    if target in (source.parent, full_path(data).parent.resolve()):
        cause = f"holds the data, {data.name}, whose splits a new {SPLITS_FILE} would change."
        raise DiffosegError(cause, "Choose a new folder for --out.", out)


def _file_stem(rater: str, as_folder: bool) -> str:
    taken = is_reserved(rater) if as_folder else rater.lower() in ("image", "img")
    return case_id(f"rater_{rater}" if taken else rater)


def structure_stem(name: str) -> str:
    return case_id(f"structure_{name}" if is_reserved(name) else name)


def write_case(folder: Path, case: Case, details: Mapping[str, Any] | None) -> None:
    # NIfTI has no 16-bit floats.
    dtype = np.float32 if case.image.dtype == np.float16 else case.image.dtype
    write_volume(folder / "image", case.image, case.geometry, dtype)
    for rater in case.raters:
        mask = case.structures[rater] if case.structures else case.masks[rater]
        write_rater(folder, rater, mask, case, model_made=rater in case.model_made)
    if details:
        write_json(folder / "characteristics.json", {"format": 1, **details})


def write_rater(
    folder: Path, rater: str, mask: np.ndarray | Structures, like: Case, *, model_made: bool
) -> Path:
    """A file, or for several named structures a folder of them."""
    several = len(like.structure_names) > 1
    stem = folder / (marked if model_made else str)(_file_stem(rater, several))
    if isinstance(mask, np.ndarray):
        return write_volume(stem, mask[None], like.geometry, mask.dtype)
    for name, region in mask.items():
        whole = region.whole(like.image.shape[1:])[None]
        path = stem / structure_stem(name) if several else stem
        path = write_volume(path, whole, like.geometry, np.uint8)
    return stem if several else path
