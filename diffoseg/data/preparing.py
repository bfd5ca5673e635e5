"""`diffoseg prepare`: any layout as a folder of NIfTI files per case."""

import hashlib
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.console import log, progress
from diffoseg.data.case import Case
from diffoseg.data.cohort import Cohort, open_data
from diffoseg.data.layouts.found import case_id
from diffoseg.data.manifest import MANIFEST, CaseRecord, Manifest, read_manifest, write_manifest
from diffoseg.data.options import data_options
from diffoseg.data.problems import collect, raise_all
from diffoseg.data.splits import SPLITS_FILE, write_splits
from diffoseg.data.writing import write_volume
from diffoseg.errors import DiffosegError
from diffoseg.files import StrPath, atomic, check_output, write_json
from diffoseg.settings import Overrides


def prepare(
    data: StrPath, *, out: StrPath, force: bool = False, overrides: Overrides | None = None
) -> Path:
    """Write `out/<case>/image.nii.gz` beside a `<rater>.nii.gz` each, and return `out`.

    The same call again writes only the cases that are missing, so it resumes after an
    interruption or a repair.

    Raises:
        DiffosegError: Listing what could not be read, after the rest is written.
    """
    options = data_options(overrides)
    folder = check_output(out, [], force=force)
    _refuse_overlap(Path(data), folder)
    request = f"{Path(data).resolve()!a} {options.model_dump_json(exclude_defaults=True)}"
    source = hashlib.sha256(request.encode()).hexdigest()
    earlier = read_manifest(folder)
    resuming = not force and earlier is not None and earlier.source == source
    if not resuming:
        check_output(folder, [MANIFEST, SPLITS_FILE], force=force)
    cohort = open_data(data, options)
    _refuse_leaks(cohort)
    ids = [entry.id for entry in cohort.entries]
    pending = [e for e in cohort.entries if not (resuming and (folder / e.id).is_dir())]
    if not resuming:
        check_output(folder, ids, force=force)
    elif earlier and earlier.complete and not pending and not cohort.problems:
        check_output(folder, [MANIFEST], force=False)
    else:
        log.info(f"Resuming: {len(ids) - len(pending)} cases are kept. --force writes them again.")
    _remove_earlier(folder, [*earlier.cases, *ids] if earlier and force else [])

    manifest = Manifest(
        source=source,
        complete=False,
        raters=[_file_stem(rater) for rater in cohort.raters],
        lidc=cohort.lidc,
        ranked=cohort.ranked,
        cases={
            entry.id: CaseRecord(patient=entry.patient, attributes=dict(entry.attributes))
            for entry in cohort.entries
        },
    )
    write_manifest(folder, manifest)
    write_splits(folder, {entry.patient: entry.split for entry in cohort.entries})
    problems = list(cohort.problems)
    for entry in progress(pending, "Preparing"):
        with collect(problems):
            _write_case(folder / entry.id, entry.load(), cohort.details.get(entry.id))
    write_manifest(folder, manifest.model_copy(update={"complete": True}))
    log.info(
        f"{sum((folder / name).is_dir() for name in ids)} of {len(ids)} cases are in {folder}."
    )
    raise_all(problems)
    return folder


def _refuse_overlap(data: Path, out: Path) -> None:
    source, target = data.resolve(), out.resolve()
    if target.is_relative_to(source) or (source.is_dir() and source.is_relative_to(target)):
        raise DiffosegError(
            f"overlaps the data, {data}, so each case would be found twice.",
            "Choose an --out beside the data.",
            out,
        )


def _refuse_leaks(cohort: Cohort) -> None:
    # Writing a guess at the splits would hide the fault from every later check.
    if cohort.doubtful:
        raise_all(cohort.problems)


def _remove_earlier(folder: Path, ids: list[str]) -> None:
    """Remove these cases, and what an interrupted run left half written."""
    names = set(ids)
    for child in folder.iterdir() if folder.is_dir() else ():
        if child.is_dir() and (child.name in names or child.name.startswith(".partial-")):
            shutil.rmtree(child)


def _file_stem(rater: str) -> str:
    return f"rater_{rater}" if rater.lower() in ("image", "img") else case_id(rater)


def _write_case(folder: Path, case: Case, details: Mapping[str, Any] | None) -> None:
    # NIfTI has no 16-bit floats.
    dtype = np.float32 if case.image.dtype == np.float16 else case.image.dtype
    with atomic(folder) as scratch:
        write_volume(scratch / "image", case.image, case.geometry, dtype)
        for rater, mask in case.masks.items():
            write_volume(scratch / _file_stem(rater), mask[None], case.geometry, mask.dtype)
        if details:
            write_json(scratch / "characteristics.json", {"format": 1, **details})
