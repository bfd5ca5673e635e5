"""A folder of NIfTI files per case, as `prepare`, `fill` and `augment` write it and resume it."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from diffoseg.data.case import Case, CaseFiles, files_of
from diffoseg.data.dataset import Dataset
from diffoseg.data.digests import case_digest, digest_of, files_digest
from diffoseg.data.layouts.folders import (
    RECORD_FILE,
    CaseRecord,
    FolderRecord,
    ScanRecord,
    read_record,
)
from diffoseg.data.layouts.folders.members import is_reserved
from diffoseg.data.layouts.lidc_dicom.readings import series_of
from diffoseg.data.listing import full_path
from diffoseg.data.opening import choose_raters
from diffoseg.data.options import DataOptions
from diffoseg.data.splits import SPLITS_FILE, write_splits
from diffoseg.io.model_made import header_mark, marked
from diffoseg.io.regions import Structures
from diffoseg.io.writing import write_volume
from diffoseg.outputs import Output, ResultKind, beside
from diffoseg.outputs.manifest import DATA_SET
from diffoseg.utils.console import log, progress
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, read_versioned_json, safe_name, write_json
from diffoseg.utils.names import case_id
from diffoseg.utils.problems import collect, raise_all, warn_of

Details = Mapping[str, Any] | None

# In each case's folder: digests of what it was made from.
_NOTE, _NOTE_FORMAT = ".diffoseg-source.json", 1
_REDO = "Pass --force to write the data set again, or choose another --out."


def _unlisted(folder: Path) -> Iterator[Path]:
    if (record := read_record(folder)) is None:
        return
    yield from (folder / RECORD_FILE, folder / SPLITS_FILE, *beside("summary.json")(folder))
    stems = {"image", *record.raters, *(r for s in record.scans.values() for r in s.raters)}
    names = [f"{name}.nii.gz" for stem in stems for name in (stem, marked(stem))]
    for case in _case_ids(record):
        yield from (folder / case / n for n in (*names, "characteristics.json", "model-made.json"))


class PreparedFolder:
    """A context that owns the output folder and its record.

    Args:
        recipe: The settings that decide the files. A run resumes only one with the same recipe.
        model: A digest of the model that draws masks, if one does.
    """

    def __init__(
        self,
        data: StrPath,
        out: StrPath,
        options: DataOptions,
        *,
        force: bool,
        recipe: str = "",
        model: str = "",
    ) -> None:
        _refuse_overlap(Path(data), Path(out))
        self.folder, self._options = Path(out), options
        self._data, self._model, self._force = Path(data), model, force
        self.output = Output(out, ResultKind(DATA_SET, _unlisted), force=force)
        request = f"{Path(data).resolve()!a} {options.model_dump_json(exclude_defaults=True)}"
        self._record = FolderRecord(source=hashlib.sha256((request + recipe).encode()).hexdigest())
        self._written: set[str] = set()
        self._recalled: set[str] = set()
        self.resuming = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            output, earlier = stack.enter_context(self.output), read_record(self.folder)
            if earlier and earlier.source == self._record.source and not self._force:
                self._record, self.resuming = earlier, True
            else:
                output.replace([RECORD_FILE, SPLITS_FILE])
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    @property
    def has_scans(self) -> bool:
        """Whether cases were written as their scans were opened. Those cannot be read again."""
        return bool(self._record.scans)

    def case_folder(self, name: str) -> Path | None:
        """Where a case of this data set lies for now, if it has been written."""
        folder = self.output.working_folder() / name
        return folder if folder.is_dir() else None

    def recall(self, scan: str) -> Dataset | None:
        record = self._record.scans.get(scan)
        if record is None or not all((self.folder / name).is_dir() for name in record.patients):
            return None
        notes = [self._note_of(name) for name in record.patients]
        files = self._scan_digest(scan, {each for note in notes for each in note.get("series", ())})
        if any(note.get("scan") != files for note in notes):
            return None
        self._recalled.update(record.patients)
        gone = (DiffosegError("lost a case meanwhile.", "Run again.", self.folder),)
        cases = [CaseFiles(n, patient=who, problems=gone) for n, who in record.patients.items()]
        return Dataset("", self.folder, cases, tuple(record.raters))

    def keep(self, scan: str, part: Dataset) -> None:
        patients = {entry.id: entry.patient for entry in part.entries}
        record = ScanRecord(patients=patients, raters=list(part.raters))
        part = replace(part, entries=[*part.entries], path=part.folder, options=self._options)
        part.lidc = self._options.lidc is not False
        choose_raters(part)
        series = sorted({(entry.details or {}).get("series", "") for entry in part.entries})
        about = {"series": series, "scan": self._scan_digest(scan, series)}
        pending = list(filter(self._is_due, part.entries))
        self._record.scans[scan] = record
        self._save()
        for entry in pending:
            # A case that fails is tried again, and reported, at the end.
            with collect([]):
                case = entry.load()
                warn_of(case.warnings)
                self.write(case, entry.details, None, **about)

    def write(
        self, case: Case, details: Details, more: Callable[[Path], None] | None = None, **about: Any
    ) -> None:
        """A case's folder, whole or not at all. `more` writes further files into it."""
        with self.output.writing(case.id) as scratch:
            folder = scratch / case.id
            # NIfTI has no 16-bit floats.
            dtype = np.float32 if case.image.dtype == np.float16 else case.image.dtype
            write_volume(folder / "image", case.image, case.geometry, dtype)
            if case.prior is not None and self._options.prior:
                name = folder / safe_name(self._options.prior)
                write_volume(name, case.prior, case.geometry, np.float32)
            for rater, mask in (case.structures or case.masks).items():
                write_rater(folder, rater, mask, case, model_made=rater in case.model_made)
            if details:
                write_json(folder / "characteristics.json", {"format": 1, **details})
            note = {"format": _NOTE_FORMAT, "case": self._digest(case, details), **about}
            write_json(folder / _NOTE, note)
            if more is not None:
                more(folder)
        self._written.add(case.id)

    def begin(self, dataset: Dataset) -> list[CaseFiles]:
        """Record the data set, and return the cases still to write."""
        self.output.update((), inputs=files_of(dataset.entries))
        if not self.resuming:  # Again, now that the inputs are known.
            self.output.update(self.output.earlier(), force=True)
        elif lost := sorted(_case_ids(self._record) - {entry.id for entry in dataset.entries}):
            for name in filter(self.case_folder, lost):
                raise_all(dataset.problems)
                raise DiffosegError("is no longer in the data.", _REDO, self.folder / name)
        done = self._written | self._recalled
        entries = progress(dataset.entries, "Looking for changes")
        pending = [entry for entry in entries if entry.id not in done and self._is_due(entry)]
        is_whole = all(self.case_folder(entry.id) for entry in pending) and not self._written
        if self._record.complete and is_whole and not dataset.problems:
            self.output.update([RECORD_FILE])
        if kept := len(dataset.entries) - len(pending) - len(self._written):
            log.info(f"Resuming: {kept} unchanged cases are kept.")
        several = len(dataset.structures) > 1
        self._record.rater_names = {_file_stem(rater, several): rater for rater in dataset.raters}
        self._record.raters = list(self._record.rater_names)
        self._record.structures = {_structure_stem(name): name for name in dataset.structures}
        self._record.lidc, self._record.ranked = dataset.lidc, dataset.ranked
        self._record.cases = {
            e.id: CaseRecord(patient=e.patient, attributes=dict(e.attributes), source=e.source)
            for e in dataset.entries
        }
        self._record.learnt_from = list(dataset.learnt_from)
        self._save()
        if self.output.may_write(SPLITS_FILE):
            with self.output.writing() as folder:
                write_splits(folder, {entry.patient: entry.split for entry in dataset.entries})
        else:
            log.info(f"{self.folder / SPLITS_FILE} has been edited, so it is kept as it is.")
        return pending

    def finish(self, problems: Sequence[DiffosegError]) -> None:
        """Raises `problems` at once if they would cost a case that the earlier data set has."""
        self._save(complete=True)
        self.output.commit(problems)

    def _is_due(self, entry: CaseFiles) -> bool:
        """Whether to write a case now. One that is there stays only if its source is the same."""
        if not self.resuming:
            self.output.update([entry.id])
            return True
        stored = self._note_of(entry.id).get("case")
        if stored is not None and stored != self._digest(entry.load(), entry.details):
            cause = "was made from an image, masks or a model that have changed since."
            raise DiffosegError(cause, _REDO, self.folder / entry.id)
        return stored is None

    def _note_of(self, name: str) -> dict[str, Any]:
        path = self.folder / name / _NOTE
        return read_versioned_json(path, newest=_NOTE_FORMAT) if path.is_file() else {}

    def _digest(self, case: Case, details: Details) -> str:
        return digest_of(case_digest(case), case.structure_names, details or None, self._model)

    def _scan_digest(self, scan: str, series: Collection[str]) -> str:
        """Of a LIDC scan's files and its readings, which is quicker than opening them."""
        files = sorted(path for path in (self._data / scan).iterdir() if path.is_file())
        return files_digest([*files, *(path for path, own in self._readings if own in series)])

    @cached_property
    def _readings(self) -> list[tuple[Path, str]]:
        readings = []
        for path in sorted(self._data.rglob("*.[xX][mM][lL]")):
            with collect([]):  # The layout reports a damaged one.
                readings.append((path, series_of(path)))
        return readings

    def _save(self, *, complete: bool = False) -> None:
        self._record.complete = complete
        with self.output.writing() as folder:
            write_json(folder / RECORD_FILE, self._record.model_dump())


def _case_ids(record: FolderRecord) -> set[str]:
    return set(record.cases).union(*(scan.patients for scan in record.scans.values()))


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


def _structure_stem(name: str) -> str:
    return case_id(f"structure_{name}" if is_reserved(name) else name)


def write_rater(
    folder: Path, rater: str, mask: np.ndarray | Structures, like: Case, *, model_made: bool
) -> Path:
    """A file, or for several named structures a folder of them."""
    several = len(like.structure_names) > 1
    stem = folder / (marked if model_made else str)(_file_stem(rater, several))

    def write(path: Path, values: np.ndarray) -> Path:
        mark = header_mark(values) if model_made else ""
        return write_volume(path, values[None], like.geometry, values.dtype, mark)

    if isinstance(mask, np.ndarray):
        return write(stem, mask)
    for name, region in mask.items():
        path = stem / _structure_stem(name) if several else stem
        path = write(path, region.whole(like.image.shape[1:]).view(np.uint8))
    return stem if several else path
