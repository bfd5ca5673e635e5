"""A folder of NIfTI files per case, as `prepare` and `fill` write it and resume it."""

import hashlib
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.data.case import Case, Entry
from diffoseg.data.cohort import Cohort
from diffoseg.data.geometry import Geometry
from diffoseg.data.io.writing import write_volume
from diffoseg.data.layouts.found import Found, Item, case_id, refuse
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
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, atomic, check_output, write_json
from diffoseg.utils.problems import collect


class PreparedFolder:
    """The output folder and its manifest. Nothing is touched until there is a case to write.

    Args:
        recipe: All else that decides the files. A run resumes only one with the same recipe.
    """

    def __init__(
        self, data: StrPath, out: StrPath, options: DataOptions, *, force: bool, recipe: str = ""
    ) -> None:
        folder = check_output(out, [], force=force)
        _refuse_overlap(Path(data), folder)
        request = f"{Path(data).resolve()!a} {options.model_dump_json(exclude_defaults=True)}"
        source = hashlib.sha256((request + recipe).encode()).hexdigest()
        earlier = read_manifest(folder)
        self.folder, self._options, self._force = folder, options, force
        self.resuming = not force and earlier is not None and earlier.source == source
        if not self.resuming:
            check_output(folder, [MANIFEST, SPLITS_FILE], force=force)
        self._manifest = earlier if earlier and self.resuming else Manifest(source=source)
        self._stale = _case_ids(earlier) if earlier and force else set()
        self._written: set[str] = set()
        self._started = False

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
                with collect([]):  # A case that fails is tried again, and reported, at the end.
                    write_case(self.folder / item.id, load(item), item.details)
                    self._written.add(item.id)

    def begin(self, cohort: Cohort) -> list[Entry]:
        """Record the cohort, and return the cases still to write."""
        pending = self._claim([e.id for e in cohort.entries if e.id not in self._written])
        if self._manifest.complete and not pending and not cohort.problems:
            check_output(self.folder, [MANIFEST], force=False)
        if kept := len(cohort.entries) - len(pending) - len(self._written):
            log.info(f"Resuming: {kept} cases are kept. --force writes them again.")
        self._manifest.raters = [_file_stem(rater) for rater in cohort.raters]
        self._manifest.lidc, self._manifest.ranked = cohort.lidc, cohort.ranked
        self._manifest.cases = {
            entry.id: CaseRecord(patient=entry.patient, attributes=dict(entry.attributes))
            for entry in cohort.entries
        }
        self._save()
        write_splits(self.folder, {entry.patient: entry.split for entry in cohort.entries})
        return [entry for entry in cohort.entries if entry.id in pending]

    def finish(self) -> None:
        self._manifest.complete = True
        write_manifest(self.folder, self._manifest)

    def _claim(self, ids: list[str]) -> set[str]:
        """Those of `ids` to write now."""
        if self.resuming:
            return {name for name in ids if not (self.folder / name).is_dir()}
        check_output(self.folder, ids, force=self._force)
        return set(ids)

    def _save(self) -> None:
        if not self._started and self.folder.is_dir():
            for child in self.folder.iterdir():
                half_written = child.name.startswith(".partial-")
                if child.is_dir() and (half_written or child.name in self._stale):
                    shutil.rmtree(child)
        self._started, self._manifest.complete = True, False
        write_manifest(self.folder, self._manifest)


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


def _file_stem(rater: str) -> str:
    return f"rater_{rater}" if rater.lower() in ("image", "img") else case_id(rater)


def write_case(folder: Path, case: Case, details: Mapping[str, Any] | None) -> None:
    with atomic(folder) as scratch:
        write_case_files(scratch, case, details)


def write_case_files(folder: Path, case: Case, details: Mapping[str, Any] | None) -> None:
    # NIfTI has no 16-bit floats.
    dtype = np.float32 if case.image.dtype == np.float16 else case.image.dtype
    write_volume(folder / "image", case.image, case.geometry, dtype)
    for rater, mask in case.masks.items():
        write_rater(folder, rater, mask, case.geometry, model_made=rater in case.model_made)
    if details:
        write_json(folder / "characteristics.json", {"format": 1, **details})


def write_rater(
    folder: Path, rater: str, mask: np.ndarray, geometry: Geometry, *, model_made: bool
) -> Path:
    stem = marked(_file_stem(rater)) if model_made else _file_stem(rater)
    return write_volume(folder / stem, mask[None], geometry, mask.dtype)
