"""Whose each case is, and dividing patients into train, val and test."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.data.case import CaseFiles, SeriesFiles
from diffoseg.data.dataset import Dataset, split_named
from diffoseg.data.options import DataOptions
from diffoseg.data.tables import read_table
from diffoseg.io import dicom_files
from diffoseg.io.raster import about
from diffoseg.io.structures import dicom_kind, identify_dicom
from diffoseg.utils.console import counted
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import write_text
from diffoseg.utils.names import Spellings, case_id, identity, is_placeholder
from diffoseg.utils.problems import collect, some
from diffoseg.utils.tables import inert

_SHARED = "If cases share a patient, find it in their ids, as with --set 'data.patient=^[^_]+'."
_APART = "If each case is a patient, pass --set 'data.patient=.+'."
SPLITS_FILE = "splits.csv"
_HELD_OUT_SHARE = 0.1
_FEWEST_WITH_TEST = 5
_DPERSONA_SEED = 1337
_DPERSONA_FOLDS = 4


def name_patients(dataset: Dataset, pattern: str | None) -> None:
    """As the `pattern` says, else as the layout did, else as the DICOM headers do."""
    if pattern is not None:
        _by_pattern(dataset, pattern)
        return
    named: dict[str, list[CaseFiles]] = {}
    blank = []
    for case in (case for case in dataset.entries if case.own_patient):
        ids = _patient_ids(case)
        if patient := next((each for each in ids if not is_placeholder(each)), None):
            case.patient, case.own_patient = patient, False
            named.setdefault(identity(patient), []).append(case)
        elif ids:
            blank.append(f"{case.id} ({ids[0]!r})")
    if len(dataset.entries) < 2:
        return
    if blank:
        dataset.warnings.append(
            f"The PatientID is blank or a placeholder in {counted(len(blank), 'case')}, so each "
            f"counts as a patient: {some(blank, 3)}. {_SHARED} {_APART}"
        )
    elif [len(cases) for cases in named.values()] == [len(dataset.entries)]:
        dataset.warnings.append(
            f"All {len(dataset.entries)} cases have the PatientID {dataset.entries[0].patient!r}, "
            f"so they count as one patient. An anonymiser may have given it to everyone. {_APART}"
        )
    elif dataset.nested and any(
        case.own_patient and case.patient == case.id for case in dataset.entries
    ):
        dataset.notes.append(f"Each case folder counts as one patient. {_SHARED}")


def _patient_ids(case: CaseFiles) -> list[str]:
    """The outlines' come first, because a table may name a folder of many patients' scans."""
    files: list[Path] = []
    with collect([]):  # A file that cannot be opened is reported when it is read.
        files += [file.path for file in case.mask_files if dicom_kind(file.path)]
        for image in case.images:
            own = image.files if isinstance(image, SeriesFiles) else dicom_files(image)
            files += islice(own, 1)
    return [each.patient for each in map(identify_dicom, files) if each.series or each.outlines]


def join_spellings(dataset: Dataset) -> None:
    patients, groups = Spellings("patient"), Spellings("group")
    for case in dataset.entries:
        case.patient = patients.first(case.patient)
        case.attributes = {k: groups.first(v, within=k) for k, v in case.attributes.items()}
    dataset.warnings += patients.warnings() + groups.warnings()


def _by_pattern(dataset: Dataset, pattern: str) -> None:
    fix = "Give data.patient a regular expression such as '^[^_]+'."
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise DiffosegError(f"data.patient cannot be {pattern!r} ({error}).", fix) from None
    for case in dataset.entries:
        match = expression.search(case.id)
        if not match or not (patient := match[1 if expression.groups else 0]):
            raise DiffosegError(f"data.patient finds no patient in the case id {case.id!r}.", fix)
        case.patient = patient


def parse_split(name: str, line: int) -> str:
    if not (split := split_named(name)):
        raise DiffosegError(f"line {line} has the split {name!r}.", "Use train, val or test.")
    return split


def write_splits(folder: Path, splits: Mapping[str, str]) -> None:
    rows = [("patient", "split"), *((inert(name), split) for name, split in splits.items())]
    # Some spreadsheets would start a new cell, and so perhaps a formula, at a bare semicolon.
    odd = set("".join(splits)) & set(";\t\r")
    text = io.StringIO()
    quoting: Any = csv.QUOTE_ALL if odd else csv.QUOTE_MINIMAL
    csv.writer(text, quoting=quoting, lineterminator="\n").writerows(rows)
    write_text(folder / SPLITS_FILE, text.getvalue())


def assign_splits(dataset: Dataset) -> None:
    """Give each case its patient's split. Faults are added to the data set's problems."""
    cases, options, unreadable = dataset.entries, dataset.options, len(dataset.problems)
    counts = Counter(case.id.casefold() for case in cases)
    for name in dict.fromkeys(case.id for case in cases if counts[case.id.casefold()] > 1):
        cause = f"holds a duplicate of the case {name}."
        dataset.problems.append(DiffosegError(cause, "Remove or rename one.", dataset.path))
    patients = list(dict.fromkeys(case.patient for case in cases))
    # By digest, so that the order is the same everywhere and a new patient moves few others.
    seed = options.split_seed
    shuffled = sorted(patients, key=lambda name: sha256(f"{seed}:{name!a}".encode()).digest())
    splits = dict.fromkeys(patients, "train")
    if options.fold is not None:
        test, origin = _fold(patients, shuffled, options)
        splits |= dict.fromkeys(test, "test")
    elif (listed := _listed_splits(dataset, patients)) is not None:
        splits, origin = splits | listed, SPLITS_FILE
    elif pairs := [(case.patient, case.split) for case in cases if case.split]:
        splits |= _one_split_each(pairs, patients, dataset.problems, dataset.path)
        origin = "the data's own split"
    else:
        test = _held_out(shuffled) if len(patients) >= _FEWEST_WITH_TEST else []
        splits |= dict.fromkeys(test, "test")
        origin = f"drawn by patient with seed {seed}"
    training = [patient for patient in shuffled if splits[patient] == "train"]
    if "val" not in splits.values() and len(training) > 1:
        # Beside synthetic cases, they are those whom their generator held out.
        unseen = set(training) - set(dataset.learnt_from)
        splits |= dict.fromkeys(unseen if dataset.learnt_from else _held_out(training), "val")
        if not origin.startswith("drawn"):
            origin += ", with validation patients drawn from training"
    for case in cases:
        case.split = splits[case.patient]
    _check_synthetic(dataset)
    dataset.split_origin, dataset.has_split_problems = origin, len(dataset.problems) > unreadable


def _held_out(shuffled: Sequence[str]) -> list[str]:
    return list(shuffled[: max(1, round(_HELD_OUT_SHARE * len(shuffled)))])


def _fold(patients: list[str], shuffled: list[str], options: DataOptions) -> tuple[list[str], str]:
    if isinstance(options.fold, str):
        fold, folds = int(options.fold[-1]), _DPERSONA_FOLDS
        order = list(patients)
        np.random.RandomState(_DPERSONA_SEED).shuffle(order)
        origin = f"D-Persona's fold {fold}"
    else:
        fold, folds, order = options.fold or 0, options.folds, shuffled
        origin = f"fold {fold} of {folds} by patient"
    if fold >= folds:
        raise DiffosegError(
            f"there is no fold {fold} among {folds} folds.",
            f"Set data.fold from 0 to {folds - 1}, or raise data.folds.",
        )
    if folds > len(patients):
        raise DiffosegError(
            f"{len(patients)} patients cannot fill {folds} folds.", "Lower data.folds."
        )
    return [order[i] for i in np.array_split(np.arange(len(order)), folds)[fold]], origin


def _listed_splits(dataset: Dataset, patients: list[str]) -> dict[str, str] | None:
    folders = [dataset.folder] if dataset.path.is_file() else [dataset.path, dataset.folder]
    files = (file for folder in folders for file in sorted(folder.iterdir()))
    if (file := next((file for file in files if file.name.lower() == SPLITS_FILE), None)) is None:
        return None
    # A case's folder stands for its patient, whose DICOM id few users know.
    names = {case.id: case.patient for case in dataset.entries} | {name: name for name in patients}
    spelled = {inert(name): who for name, who in names.items()} | names
    known = {identity(name): who for name, who in spelled.items()}
    try:
        rows = read_table(file, ("patient", "split"))
    except DiffosegError as error:
        dataset.problems.append(error)
        return {}
    pairs = []
    for row in rows:
        # A folder's name is escaped in its case's id, but people type it as they see it.
        typed, split = row.cells["patient"], "train"
        if name := known.get(identity(typed)) or known.get(identity(case_id(typed))):
            with collect(dataset.problems), about(file):
                split = parse_split(row.cells["split"], row.line)
            pairs.append((name, split))
    if not pairs and dataset.path.is_file():
        dataset.notes.append(f"{file} names none of these patients, so it is not used.")
        return None
    return _one_split_each(pairs, patients, dataset.problems, file)


def _one_split_each(
    pairs: Iterable[tuple[str, str]], patients: list[str], problems: list[DiffosegError], path: Path
) -> dict[str, str]:
    splits: dict[str, str] = {}
    for patient, split in dict.fromkeys(pairs):
        if splits.setdefault(patient, split) != split:
            cause = f"the patient {patient} is in two splits, {splits[patient]} and {split}."
            fix = (
                "Put all of a patient's cases in one split, or scores will flatter the model. "
                "Letter case, spaces and leading zeros do not tell patients apart."
            )
            problems.append(DiffosegError(cause, fix, path))
    if missing := [patient for patient in patients if patient not in splits]:
        fix = "Put every patient in train, val or test."
        problems.append(DiffosegError(f"gives no split for {some(missing)}.", fix, path))
    return splits


def _check_synthetic(dataset: Dataset) -> None:
    """A synthetic case tells of every patient whom its generator learnt from."""
    if not any(case.source for case in dataset.entries):
        return
    learnt = set(dataset.learnt_from)
    if moved := {
        e.patient: None for e in dataset.entries if e.patient in learnt and e.split != "train"
    }:
        cause = (
            f"holds out {some(list(moved), 3)}, whom the generator of its synthetic cases learnt "
            "from, so scores would flatter the model."
        )
        fix = "Keep its own splits. To cross-validate, run `generator` and `augment` for each fold."
        dataset.problems.append(DiffosegError(cause, fix, dataset.path))
